"""Run the panels of the committed dashboards: turn each one's JSON into the search that Grafana or Kibana would make.

The answer is {panel's title: {(the keys of its groups..., the number of the measure): value}}. A chart over time must
have all its data in one interval.
"""

import json
import operator
import re

from support import servers
from support.paths import ROOT

GENERATED = ROOT / "dashboards/generated"
INTERVAL_S = 10


def _search(url, query, buckets, metrics, **more):
    """Yield the keys, and the metrics, of each innermost bucket."""
    aggregations = metrics
    for bucket in reversed(buckets):
        # Terms can be ordered only by a metric directly below them, so both products repeat it at each level.
        order = [name.partition(".")[0] for name in bucket.get("terms", {}).get("order", ())]
        ordering = {name: metrics[name] for name in order if name in metrics}
        aggregations = {"by": bucket | {"aggs": ordering | aggregations}}
    body = {"size": 0, "query": query, "aggs": aggregations} | more
    answer = servers.call("POST", f"{url}/traces-gputrace-*/_search", body)
    assert not answer["_shards"]["failed"], answer["_shards"]

    def walk(node, keys, levels):
        if not levels:
            yield keys, {name: _value(node.get(name)) for name in metrics}
            return
        for bucket in node["by"]["buckets"]:
            if bucket["doc_count"]:
                yield from walk(bucket, (*keys, bucket["key"]) if "terms" in levels[0] else keys, levels[1:])

    return walk(answer["aggregations"], (), buckets)


def _value(metric):
    return metric and (next(iter(metric["values"].values())) if "values" in metric else metric["value"])


def _lucene(text):
    return {"query_string": {"query": text, "analyze_wildcard": True}}


def _over_time(field):
    return {"date_histogram": {"field": field, "fixed_interval": f"{INTERVAL_S}s"}}


def _put(figures, key, value):
    assert key not in figures, f"{key} is in more than one interval"
    if value is not None:
        figures[key] = value


def grafana_dashboard(kind, format_choice, chosen):
    """Its panels, with the variables filled in: those in `chosen` by `format_choice`, and the others as All."""
    dashboard = json.loads((GENERATED / f"grafana-{kind}.json").read_text())
    values = {variable["name"]: variable.get("allValue") for variable in dashboard["templating"]["list"]}
    values |= {name: format_choice(choice) for name, choice in chosen.items()}
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            key = "expr" if kind == "prometheus" else "query"
            target[key] = re.sub(r"\$([a-z]+)", lambda match: values[match[1]], target[key])
    return dashboard["panels"]


def _grafana_bucket(bucket):
    if bucket["type"] == "date_histogram":
        return _over_time(bucket["field"])
    settings = bucket["settings"]
    terms = {"size": int(settings["size"]), "missing": settings["missing"]}
    return {"terms": terms | {"field": bucket["field"], "order": {settings["orderBy"]: settings["order"]}}}


def _grafana_metric(metric):
    body = json.loads(json.dumps(metric.get("settings", {})).replace("$__interval_ms", str(INTERVAL_S * 1000)))
    if metric["type"] == "bucket_script":
        body["buckets_path"] = {variable["name"]: variable["pipelineAgg"] for variable in metric["pipelineVariables"]}
    else:
        body["field"] = metric["field"]
    return {metric["type"]: body}


def grafana(url, **chosen):
    found = {}
    for panel in grafana_dashboard("elasticsearch", json.dumps, chosen):
        figures, measures = found.setdefault(panel["title"], {}), 0
        for target in panel["targets"]:
            buckets = [_grafana_bucket(bucket) for bucket in target["bucketAggs"]]
            metrics = {metric["id"]: _grafana_metric(metric) for metric in target["metrics"]}
            shown = [metric["id"] for metric in target["metrics"] if not metric.get("hide")]
            for keys, values in _search(url, _lucene(target["query"]), buckets, metrics):
                for number, name in enumerate(shown, measures):
                    _put(figures, (*keys, number), values[name])
            measures += len(shown)
    return found


def _lens_bucket(column, columns):
    if column["operationType"] == "date_histogram":
        return _over_time(column["sourceField"])
    params = column["params"]
    order = params["orderBy"].get("columnId", "_key")
    if order in columns and columns[order]["operationType"] == "percentile":
        order += f".{columns[order]['params']['percentile']}"
    terms = {"field": column["sourceField"], "size": params["size"], "order": {order: params["orderDirection"]}}
    return {"terms": terms | ({"missing": "(none)"} if params["missingBucket"] else {})}


def _lens_metric(column):
    if column["operationType"] == "percentile":
        return {"percentiles": {"field": column["sourceField"], "percents": [column["params"]["percentile"]]}}
    return {column["operationType"]: {"field": column["sourceField"]}}


def _lens_value(node, columns, values):
    if isinstance(node, dict):
        return {"divide": operator.truediv}[node["name"]](*(_lens_value(n, columns, values) for n in node["args"]))
    if node not in columns:
        return node
    column = columns[node]
    if node in values:
        return values[node] / INTERVAL_S if column.get("timeScale") == "s" else values[node]
    return _lens_value(column["params"].get("tinymathAst") or column["references"][0], columns, values)


def kibana(url, **chosen):
    """Means are in milliseconds here, and other times in nanoseconds."""
    view, dashboard = (
        json.loads(line)["attributes"] for line in (GENERATED / "kibana.ndjson").read_text().splitlines()
    )
    is_opensearch = servers.call("GET", url)["version"].get("distribution") == "opensearch"
    computed = {"derived" if is_opensearch else "runtime_mappings": json.loads(view["runtimeFieldMap"])}
    controls = [
        control["explicitInput"] for control in json.loads(dashboard["controlGroupInput"]["panelsJSON"]).values()
    ]
    fields = {control["title"].lower(): control["fieldName"] for control in controls}
    filters = [{"match_phrase": {fields[name]: value}} for name, value in chosen.items()]
    found = {}
    for panel in json.loads(dashboard["panelsJSON"]):
        lens = panel["embeddableConfig"]["attributes"]
        [layer] = lens["state"]["datasourceStates"]["formBased"]["layers"].values()
        columns = {name: layer["columns"][name] for name in layer["columnOrder"]}
        buckets = [_lens_bucket(column, columns) for column in columns.values() if column["isBucketed"]]
        measured = {name: column for name, column in columns.items() if not column["isBucketed"]}
        metrics = {name: _lens_metric(column) for name, column in measured.items() if "sourceField" in column}
        shown = [name for name, column in measured.items() if not column["label"].startswith("Part of")]
        assert lens["state"]["query"]["language"] == "lucene"
        query = {"bool": {"filter": [_lucene(lens["state"]["query"]["query"]), *filters]}}
        figures = found[lens["title"]] = {}
        for keys, values in _search(url, query, buckets, metrics, **computed):
            for number, name in enumerate(shown):
                _put(figures, (*keys, number), _lens_value(name, columns, values))
    return found
