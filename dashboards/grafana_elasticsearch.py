"""Grafana's dashboard on Elasticsearch, from the shared table of panels."""

import json
from typing import Any, NamedTuple
from urllib.parse import quote

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.builders import elasticsearch as es
from grafana_foundation_sdk.models.elasticsearch import TermsOrder

from gputrace.schema.metrics import NONE
from gputrace.schema.record import HOST_PHASES, STREAM_PHASES

from . import filters, grafana
from .grafana import PanelRow, TableColumn
from .panels import END_MS, TIME, Breakdown, Measure, Panel, Section, Unit, path
from .span_sections import SECTIONS

_UNITS: dict[Unit, str] = {
    "ns": "ns",
    "ns/s": "ns",
    "number": "locale",
    "tasks/s": "reqps",
    "tokens/s": "suffix:tokens/s",
    "percent": "percent",
    "share": "percentunit",
    "bytes": "bytes",
    "mW": "mwatt",
    "MHz": "suffix:MHz",
    "date": "dateTimeFromNow",
}
_EVERYTHING = "*:*"  # a plain * would leave out the spans that lack the field
_BUSIEST = "4"  # the id of the metric by which a chart picks its series
_TRACE_PANEL = 1000


class _Plain(NamedTuple):
    """Settings that Grafana passes on to the cluster, and for which the SDK has no builder."""

    value: object

    def build(self) -> object:
        return self.value


def _sum(number: int | str, field: str, *, weighted: bool = False) -> Any:
    metric = es.Sum().id(str(number)).field(path(field))
    return metric.settings(_Plain({"script": f"_value * doc['{path('weight')}'].value"})) if weighted else metric


def _formula(source: str, **inputs: Any) -> list[Any]:
    variables = [es.PipelineVariable().name(name).pipeline_agg(value.build().id_val) for name, value in inputs.items()]
    # By default an interval with no spans gets no value, and Grafana then draws a line straight across an outage.
    settings = _Plain({"script": source, "gap_policy": "insert_zeros"})
    formula = es.BucketScript().id("3").pipeline_variables(variables).settings(settings)
    return [*(value.hide(True) for value in inputs.values()), formula]


def _metrics(measure: Measure, number: int = 1) -> list[Any]:
    operation = measure.operation
    if measure.field == "end":
        return [es.Max().id(str(number)).field(TIME).settings(_Plain({"script": END_MS}))]
    if operation in ("max", "plain_mean"):
        return [(es.Max() if operation == "max" else es.Average()).id(str(number)).field(path(measure.field))]
    if operation == "percentile":
        ranks = es.ElasticsearchPercentilesSettings().percents([str(measure.percentile)])
        return [es.Percentiles().id(str(number)).field(path(measure.field)).settings(ranks)]
    total = _sum(number, measure.field, weighted=operation in ("sum", "mean"))
    if operation in ("mean", "share"):
        whole = _sum(2, "weight" if operation == "mean" else "total_ns")
        return _formula("params.total / params.whole", total=total, whole=whole)
    if measure.unit.endswith("/s"):
        return _formula("params.total * 1000 / $__interval_ms", total=total)
    return [total]


def _terms(number: int, group: Breakdown, order_by: str) -> Any:
    settings = es.ElasticsearchTermsSettings().size(str(group.size)).min_doc_count("1").missing(NONE)
    settings.order(TermsOrder.DESC).order_by(order_by)
    return es.Terms().id(str(number)).field(path(group.field)).settings(settings)


def _filtered(query: str, names: tuple[str, ...]) -> str:
    return " AND ".join([query, *(f"{path(name)}:(${name})" for name in names)])


def _query(panel: Panel, metrics: list[Any], order_by: str, *more_buckets: Any) -> Any:
    buckets = [_terms(number, group, order_by) for number, group in enumerate(panel.by, 11)]
    query = es.Dataquery().query(_filtered(panel.query, panel.filters)).time_field(TIME)
    return query.metrics(metrics).bucket_aggs([*buckets, *more_buckets])


def _chart(panel: Panel) -> Any:
    queries = []
    for measure in panel.measures:
        # The first and the last interval are only partly in the range, and would dip.
        interval = es.ElasticsearchDateHistogramSettings().interval("auto").min_doc_count("0").trim_edges("1")
        over_time = es.DateHistogram().id("10").field(TIME).settings(interval)
        words = [f"{{{{term {path(group.field)}}}}}" for group in panel.by]
        words += [measure.label] if len(panel.measures) > 1 else []
        metrics, order_by = _metrics(measure), "_count"
        if panel.by and panel.is_sampled:  # a metric that orders terms loses its script, so this one has none
            metrics, order_by = [*metrics, _sum(_BUSIEST, "weight").hide(True)], _BUSIEST
        queries.append(_query(panel, metrics, order_by, over_time).alias(" ".join(words)))
    unit = _UNITS[panel.measures[0].unit]
    chart = grafana.chart(panel.title, panel.description, unit, queries, stacked=panel.shape == "stacked")
    return chart.interval("5s").max_data_points(300)  # well within the cluster's limit on buckets


def _trace_links(section: Section) -> list[dict[str, Any]]:
    trace_id = "${__value.raw}"
    period = f"from=now-{section.since}&to=now" if section.since else "${__url_time_range}"
    spans = (
        f"/d/gputrace-elasticsearch?viewPanel={_TRACE_PANEL}&var-trace={trace_id}&${{datasource:queryparam}}&{period}"
    )
    pane = {
        "datasource": "${trace_store}",
        "queries": [{"refId": "A", "query": trace_id}],
        "range": {"from": "${__from}", "to": "${__to}"},
    }
    # Grafana encodes the values that it puts in a link's variables, whose own braces must stay as they are.
    panes = quote(json.dumps({"trace": pane}, separators=(",", ":")), safe="$")
    for variable in ("trace_store", "__value.raw", "__from", "__to"):
        panes = panes.replace(f"$%7B{variable}%7D", f"${{{variable}}}")
    return [
        {"title": "Its spans", "url": spans},
        {"title": "Open it in Tempo or Jaeger", "url": f"/explore?schemaVersion=1&panes={panes}"},
    ]


def _table(section: Section, panel: Panel) -> Any:
    links = {"trace_id": _trace_links(section)}
    shown = [group for group in panel.by if group.field != "span_id"]
    columns = [TableColumn(path(group.field), group.label, links=links.get(group.field, ())) for group in shown]
    metrics = [_metrics(measure, number)[0] for number, measure in enumerate(panel.measures, 1)]
    names = ["Max" if measure.operation == "max" else "Sum" for measure in panel.measures]
    for name, measure, metric in zip(names, panel.measures, metrics, strict=True):
        # Grafana names a column for its aggregation, and adds the field if that aggregation is used twice.
        source = f"{name} {metric.build().field}" if names.count(name) > 1 else name
        columns.append(TableColumn(source, measure.label, _UNITS[measure.unit]))
    query = _query(panel, metrics, "1")
    table = grafana.listing(panel.title, panel.description, query, columns, panel.measures[0].label)
    return table.span(24 if panel.is_wide else 12)


def _row(section: Section) -> PanelRow:
    panels = [_table(section, panel) if panel.shape == "table" else _chart(panel) for panel in section.panels]
    for panel in panels if section.since else ():
        panel.time_from(section.since)
    return PanelRow(section.title, panels, section.optional)


def _spans_of_a_trace() -> Any:
    texts = {"name": "Span", "kind": "Kind", "result": "Result", "host": "Host", "cause_kind": "Cause"}
    texts |= {"cause_name": "Of", "cause_where": "Where"}
    columns = [
        TableColumn(TIME, "Start", "time:HH:mm:ss.SSS"),
        *(TableColumn(path(field), texts[field]) for field in texts),
    ]
    columns += [TableColumn(path(f"{phase}_ns"), phase, "ns") for phase in ("total", *HOST_PHASES, *STREAM_PHASES)]
    documents = es.RawData().id("1").settings(es.ElasticsearchRawDataSettings().size("500"))
    query = es.Dataquery().query(f'{path("trace_id")}:"$trace"').time_field(TIME).metrics([documents]).bucket_aggs([])
    description = "Click a trace id in any table, or paste one into Trace. It shows the last 500 spans in the range."
    table = grafana.listing("Spans of the trace", description, query, columns, "Start", desc=False)
    return table.id(_TRACE_PANEL).span(24)


def _values_of(name: str) -> str:
    kinds = f"{path('kind')}:task" if name in ("model", "action") else f"_exists_:{path('kind')}"
    return json.dumps({"find": "terms", "field": path(name), "query": _filtered(kinds, filters.before(name))})


def build() -> str:
    description = "Where the time went, from gputrace's spans. Counts and means are weighted under sampling."
    board = grafana.frame("elasticsearch", description, _values_of, _EVERYTHING)
    board.with_variable(dashboard.TextBoxVariable("trace").label("Trace").default_value(""))
    store = dashboard.TextBoxVariable("trace_store").label("Trace store").default_value("Jaeger")
    board.with_variable(store.description("The name of the Tempo or Jaeger data source in which trace ids open"))
    rows = [*map(_row, SECTIONS), PanelRow("One trace", [_spans_of_a_trace()])]
    return grafana.to_json("elasticsearch", board, rows)
