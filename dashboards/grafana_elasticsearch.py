"""Grafana's dashboard on Elasticsearch, from the shared table of panels."""

import json
from typing import Any, NamedTuple

from grafana_foundation_sdk.builders import elasticsearch as es
from grafana_foundation_sdk.models.elasticsearch import TermsOrder

from gputrace.schema.metrics import NONE

from . import grafana
from .panels import FILTERS, PANELS, TIME, Breakdown, Measure, Panel, path

_UNITS = {"ns": "ns", "ns/s": "ns", "tasks": "short", "tasks/s": "reqps"}
_EVERYTHING = "*:*"  # a plain * would leave out the tasks that have no model


class _Script(NamedTuple):
    """A script as plain text. Of the two forms that Grafana takes, the SDK has a builder only for the older."""

    source: str

    def build(self) -> str:
        return self.source


def _sum(number: int, field: str, *, weighted: bool) -> Any:
    metric = es.Sum().id(str(number)).field(path(field))
    if weighted:
        metric.settings(es.ElasticsearchSumSettings().script(_Script(f"_value * doc['{path('weight')}'].value")))
    return metric


def _formula(source: str, **inputs: Any) -> list[Any]:
    variables = [es.PipelineVariable().name(name).pipeline_agg(value.build().id_val) for name, value in inputs.items()]
    settings = es.ElasticsearchBucketScriptSettings().script(_Script(source))
    formula = es.BucketScript().id("3").pipeline_variables(variables).settings(settings)
    return [*(value.hide(True) for value in inputs.values()), formula]


def _metrics(panel: Panel, measure: Measure, number: int = 1) -> list[Any]:
    if measure.operation == "max":
        return [es.Max().id(str(number)).field(path(measure.field))]
    if measure.operation == "percentile":
        ranks = es.ElasticsearchPercentilesSettings().percents([str(measure.percentile)])
        return [es.Percentiles().id(str(number)).field(path(measure.field)).settings(ranks)]
    total = _sum(number, measure.field, weighted=measure.operation in ("sum", "mean"))
    if measure.operation == "mean":
        tasks = _sum(2, "weight", weighted=False)
        return _formula("params.tasks > 0 ? params.total / params.tasks : null", total=total, tasks=tasks)
    if panel.unit.endswith("/s"):
        return _formula("params.total * 1000 / $__interval_ms", total=total)
    return [total]


def _terms(number: int, group: Breakdown, order_by: str) -> Any:
    settings = es.ElasticsearchTermsSettings().size(str(group.size)).min_doc_count("1").missing(NONE)
    settings.order(TermsOrder.DESC).order_by(order_by)
    return es.Terms().id(str(number)).field(path(group.field)).settings(settings)


def _filtered(query: str, filters: tuple[str, ...]) -> str:
    return " AND ".join([query, *(f"{path(name)}:(${name})" for name in filters)])


def _query(panel: Panel, metrics: list[Any], order_by: str, *more_buckets: Any) -> Any:
    buckets = [_terms(number, group, order_by) for number, group in enumerate(panel.by, 11)]
    query = es.Dataquery().query(_filtered(panel.query, panel.filters)).time_field(TIME)
    return query.metrics(metrics).bucket_aggs([*buckets, *more_buckets])


def _chart(panel: Panel) -> Any:
    queries = []
    for measure in panel.measures:
        interval = es.ElasticsearchDateHistogramSettings().interval("auto").min_doc_count("0")
        over_time = es.DateHistogram().id("10").field(TIME).settings(interval)
        words = [f"{{{{term {path(group.field)}}}}}" for group in panel.by]
        words += [measure.label] if len(panel.measures) > 1 else []
        queries.append(_query(panel, _metrics(panel, measure), "_count", over_time).alias(" ".join(words)))
    chart = grafana.chart(panel.title, panel.description, _UNITS[panel.unit], queries, stacked=panel.shape == "stacked")
    return chart.interval("5s").max_data_points(300)  # well within the cluster's limit on buckets


def _table(panel: Panel) -> Any:
    metrics = [_metrics(panel, measure, number)[0] for number, measure in enumerate(panel.measures, 1)]
    columns = {path(group.field): group.label for group in panel.by}
    for measure in panel.measures:
        # Grafana names a column for its aggregation, and adds the field if that aggregation is used twice.
        name = "Max" if measure.operation == "max" else "Sum"
        columns[f"{name} {path(measure.field)}" if len(metrics) > 1 else name] = measure.label
    query = _query(panel, metrics, "1")
    table = grafana.ranking(panel.title, panel.description, _UNITS[panel.unit], query, columns, panel.measures[0].label)
    return table.span(24 if len(columns) > 5 else 12)


def _values_of(name: str) -> str:
    query = _filtered(f"{path('kind')}:task", FILTERS[: FILTERS.index(name)])
    return json.dumps({"find": "terms", "field": path(name), "query": query})


def build() -> str:
    panels = [_table(panel) if panel.shape == "table" else _chart(panel) for panel in PANELS]
    description = "Where each task's time went, from gputrace's spans. Counts and means are weighted under sampling."
    return grafana.build("elasticsearch", description, _values_of, _EVERYTHING, panels)
