"""Run the panels that read spans: make the searches that Grafana or Kibana would, and read the answers as they would.

The answer has, for each chart's title, {series: a value for each interval}, with None where the chart has a gap; and
for each table's, its rows as they are sorted, each {column: value} in the order shown. Times are in nanoseconds.
"""

import json
import re
from typing import NamedTuple

from support import servers
from support.paths import ROOT

GENERATED = ROOT / "dashboards/generated"
ACROSS = "a line drawn across"  # the value of an interval for which Grafana got no point at all


class Period(NamedTuple):
    """Whole intervals. The dashboard's range begins and ends half way through the two beside them."""

    start_s: int
    intervals: int
    interval_s: int

    @property
    def bounds(self):
        first, last = (self.start_s + self.interval_s * at for at in (-0.5, self.intervals + 0.5))
        return {"min": round(first * 1000), "max": round(last * 1000)}

    def histogram(self, field, min_doc_count):
        settings = {"fixed_interval": f"{self.interval_s}s", "extended_bounds": self.bounds, "format": "epoch_millis"}
        return {"date_histogram": {"field": field, "min_doc_count": min_doc_count} | settings}


def search(url, period, text, filters=(), **body):
    in_range = {"gte": period.bounds["min"], "lte": period.bounds["max"], "format": "epoch_millis"}
    clauses = [{"range": {"@timestamp": in_range}}, {"query_string": {"query": text, "analyze_wildcard": True}}]
    body = {"size": 0, "query": {"bool": {"filter": [*clauses, *filters]}}} | body
    answer = servers.call("POST", f"{url}/traces-gputrace-*/_search", body)
    assert not answer["_shards"]["failed"], answer["_shards"]
    return answer


def _nested(levels, metrics):
    """Aggregations from each level's bucket and the metrics by which it is ordered, outermost first."""
    for bucket, ordering in reversed(levels):
        metrics = {"by": bucket | {"aggs": ordering | metrics}}
    return metrics


def _innermost(node, levels, keys=()):
    """Yield the keys of the outer buckets, and each list of innermost ones."""
    if levels == 1:
        yield keys, node["by"]["buckets"]
        return
    for bucket in node["by"]["buckets"]:
        yield from _innermost(bucket, levels - 1, (*keys, bucket["key"]))


def _value(metric):
    value = next(iter(metric["values"].values())) if "values" in metric else metric["value"]
    return None if value == "NaN" else value


def grafana_panels(kind, format_choice, chosen):
    """Its panels, with the variables filled in: those in `chosen` by `format_choice`, and the others as All."""
    dashboard = json.loads((GENERATED / f"grafana-{kind}.json").read_text())
    panels = [each for panel in dashboard["panels"] for each in panel.get("panels") or [panel] if "targets" in each]
    for panel in panels:
        for target in panel["targets"]:
            key = "expr" if kind == "prometheus" else "query"
            target[key] = with_variables(dashboard, target[key], format_choice, chosen)
    return panels


def with_variables(dashboard, text, format_choice, chosen):
    values = {variable["name"]: variable.get("allValue", "") for variable in dashboard["templating"]["list"]}
    values |= {name: format_choice(choice) for name, choice in chosen.items()}
    return re.sub(r"\$([a-z]+)", lambda match: values[match[1]], text)


def grafana_table(panel, rows):
    """Apply the panel's transformations and its sorting."""
    chosen, arranged = (step["options"] for step in panel["transformations"])
    names = sorted(chosen["include"]["names"], key=arranged["indexByName"].get)
    shown = [{arranged["renameByName"][name]: row.get(name) for name in names} for row in rows]
    [order] = panel["options"]["sortBy"]
    return sorted(shown, key=lambda row: row[order["displayName"]], reverse=order["desc"])


def in_lucene(choice):
    return re.sub(r"([^\w.])", r"\\\1", choice)


def _grafana_level(bucket, metrics, period):
    settings = bucket["settings"]
    if bucket["type"] == "date_histogram":
        return period.histogram(bucket["field"], int(settings["min_doc_count"])), {}
    terms = {"size": int(settings["size"]), "missing": settings["missing"], "field": bucket["field"]}
    # Grafana repeats the ordering metric without its settings, so without a script that weights it.
    ordering = {m["id"]: {m["type"]: {"field": m["field"]}} for m in metrics if m["id"] == settings["orderBy"]}
    return {"terms": terms | {"order": {settings["orderBy"]: settings["order"]}}}, ordering


def _grafana_metric(metric, period):
    body = json.loads(json.dumps(metric.get("settings", {})).replace("$__interval_ms", f"{period.interval_s}000"))
    if metric["type"] == "bucket_script":
        body["buckets_path"] = {variable["name"]: variable["pipelineAgg"] for variable in metric["pipelineVariables"]}
    else:
        body["field"] = metric["field"]
    return {metric["type"]: body}


def _grafana_buckets(url, period, target):
    levels = [_grafana_level(bucket, target["metrics"], period) for bucket in target["bucketAggs"]]
    metrics = {metric["id"]: _grafana_metric(metric, period) for metric in target["metrics"]}
    answer = search(url, period, target["query"], aggs=_nested(levels, metrics))
    return _innermost(answer["aggregations"], len(levels))


def _grafana_series(url, period, target):
    [shown] = [metric["id"] for metric in target["metrics"] if not metric.get("hide")]
    edges = int(target["bucketAggs"][-1]["settings"].get("trimEdges", 0))
    for keys, buckets in _grafana_buckets(url, period, target):
        terms = {bucket["field"]: key for bucket, key in zip(target["bucketAggs"], keys, strict=False)}
        name = re.sub(r"{{term (.*?)}}", lambda match: terms[match[1]], target["alias"])  # noqa: B023
        values = [_value(bucket[shown]) if shown in bucket else ACROSS for bucket in buckets]
        yield name, values[edges : len(values) - edges]


def _flat(document, prefix=""):
    for key, value in document.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _grafana_rows(url, period, target):
    metrics = target["metrics"]
    if metrics[0]["type"] == "raw_data":
        hits = search(url, period, target["query"], size=int(metrics[0]["settings"]["size"]))["hits"]["hits"]
        yield from (dict(_flat(hit["_source"])) for hit in hits)
        return
    types, fields = [metric["type"] for metric in metrics], [bucket["field"] for bucket in target["bucketAggs"]]
    names = {m["type"].capitalize() + f" {m['field']}" * (types.count(m["type"]) > 1): m["id"] for m in metrics}
    for keys, buckets in _grafana_buckets(url, period, target):
        for bucket in buckets:
            row = dict(zip(fields, (*keys, bucket["key"]), strict=True))
            yield row | {name: _value(bucket[number]) for name, number in names.items()}


def grafana(url, period, titles=None, **chosen):
    found = {}
    for panel in grafana_panels("elasticsearch", in_lucene, chosen):
        if titles and panel["title"] not in titles:
            continue
        if panel["type"] == "table":
            found[panel["title"]] = grafana_table(panel, _grafana_rows(url, period, *panel["targets"]))
        else:
            found[panel["title"]] = dict(each for t in panel["targets"] for each in _grafana_series(url, period, t))
    return found


def _lens_metric(column):
    field, operation = column["sourceField"], column["operationType"]
    if operation == "percentile":
        return {"percentiles": {"field": field, "percents": [column["params"]["percentile"]]}}
    return {{"average": "avg"}.get(operation, operation): {"field": field}}


def _lens_level(column, columns, period):
    params = column["params"]
    if column["operationType"] == "date_histogram":
        return period.histogram(column["sourceField"], 0 if params["includeEmptyRows"] else 1), {}
    ranked_by = params["orderAgg"] if params["orderBy"]["type"] == "custom" else columns[params["orderBy"]["columnId"]]
    ordering = {} if ranked_by["operationType"] == "count" else {"order": _lens_metric(ranked_by)}
    order = {"order" if ordering else "_count": params["orderDirection"]}
    terms = {"field": column["sourceField"], "size": params["size"], "order": order}
    return {"terms": terms | ({"missing": "(none)"} if params["missingBucket"] else {})}, ordering


def _lens_value(node, columns, bucket, period):
    if isinstance(node, dict):
        assert node["name"] == "divide"
        above, below = (_lens_value(each, columns, bucket, period) for each in node["args"])
        return above / below if above is not None and below else None
    if node not in columns:
        return node
    column = columns[node]
    if node in bucket:
        return _value(bucket[node]) / period.interval_s if column.get("timeScale") == "s" else _value(bucket[node])
    value = _lens_value(column["params"].get("tinymathAst") or column["references"][0], columns, bucket, period)
    suffix = column["params"].get("format", {}).get("params", {}).get("suffix")
    return value and value * {" ms": 10**6, " W": 1000}.get(suffix, 1)


def _lens(url, period, state, filters, computed):
    [layer] = state["datasourceStates"]["formBased"]["layers"].values()
    columns, view = {name: layer["columns"][name] for name in layer["columnOrder"]}, state["visualization"]
    bucketed = {name: column for name, column in columns.items() if column["isBucketed"]}
    levels = [_lens_level(column, columns, period) for column in bucketed.values()]
    metrics = {name: _lens_metric(c) for name, c in columns.items() if name not in bucketed and "sourceField" in c}
    assert state["query"]["language"] == "lucene"
    answer = search(url, period, state["query"]["query"], filters, aggs=_nested(levels, metrics), **computed)
    found = list(_innermost(answer["aggregations"], len(levels)))
    if "columns" in view:
        rows = [
            dict(zip(bucketed, (*keys, bucket["key"]), strict=True)) | {name: _value(bucket[name]) for name in metrics}
            for keys, buckets in found
            for bucket in buckets
        ]
        rows.sort(key=lambda row: row[view["sorting"]["columnId"]], reverse=view["sorting"]["direction"] == "desc")
        shown = [column["columnId"] for column in view["columns"] if not column["hidden"]]
        return [{columns[name]["label"]: row[name] for name in shown} for row in rows]
    *_, over_time = bucketed.values()
    assert over_time["operationType"] == "date_histogram", "or its series are picked afresh in each interval"
    edges, shown, series = int(over_time["params"]["dropPartials"]), view["layers"][0]["accessors"], {}
    for keys, buckets in found:
        for name in shown:
            values = [_lens_value(name, columns, bucket, period) for bucket in buckets[edges : len(buckets) - edges]]
            words = [*keys, columns[name]["label"]] if len(shown) > 1 else keys
            series[" ".join(words)] = [ACROSS if v is None and view["fittingFunction"] != "None" else v for v in values]
    return series


def kibana(url, period, titles=None, **chosen):
    view, *dashboards = (
        json.loads(line)["attributes"] for line in (GENERATED / "kibana.ndjson").read_text().splitlines()
    )
    is_opensearch = servers.call("GET", url)["version"].get("distribution") == "opensearch"
    computed = {"derived" if is_opensearch else "runtime_mappings": json.loads(view["runtimeFieldMap"])}
    found = {}
    for dashboard in dashboards:
        controls = [each["explicitInput"] for each in json.loads(dashboard["controlGroupInput"]["panelsJSON"]).values()]
        fields = {control["title"].lower(): control["fieldName"] for control in controls}
        filters = [{"match_phrase": {fields[name]: value}} for name, value in chosen.items() if name in fields]
        for panel in json.loads(dashboard["panelsJSON"]):
            lens = panel["embeddableConfig"]["attributes"]
            if panel["type"] == "lens" and (not titles or lens["title"] in titles):
                found[lens["title"]] = _lens(url, period, lens["state"], filters, computed)
    return found
