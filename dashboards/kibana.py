"""Kibana's saved objects, from the shared table of panels: a data view, and dashboards of Lens panels."""

import json
import subprocess
from collections.abc import Sequence
from typing import Any

from . import filters
from .panels import END_MS, INDEX_PATTERN, TIME, Breakdown, Measure, Panel, Section, Unit, path
from .span_sections import PANELS, SECTIONS

_DATA_VIEW = "gputrace-spans"
_MAIN = "Requests and tasks"
_ALWAYS_THERE = ("name", "trace_id", "span_id", "gpu")
# A formula does not inherit its field's format, so it is divided into the unit that its suffix names.
_DIVISORS: dict[Unit, int] = {"ns": 1_000_000, "mW": 1000}
_FORMATS: dict[Unit, dict[str, Any]] = {
    "ns": {"type": "number", "decimals": 3, "suffix": " ms"},
    "number": {"type": "number", "decimals": 1},
    "percent": {"type": "number", "decimals": 0, "suffix": "%"},
    "share": {"type": "percent", "decimals": 0},
    "mW": {"type": "number", "decimals": 0, "suffix": " W"},
    "MHz": {"type": "number", "decimals": 0, "suffix": " MHz"},
}
# Kibana resolves it below /app/ of the present space.
_TRACE_URL = (
    "discover#/?_g=(time:(from:now-30d,to:now))"
    f"&_a=(index:{_DATA_VIEW},columns:!(name,{path('kind')},{path('total_ns')},{path('cause_kind')}),"
    f"sort:!(!('{TIME}',asc)),query:(language:kuery,query:'{path('trace_id')}:{{{{value}}}}'))"
)

# kb-dashboard-core needs Python 3.12, so it runs in an interpreter of its own.
COMPILER = ("kb-dashboard-core==0.4.1", "tatsu<5.17")  # with TatSu 5.24 it never finishes parsing a formula
_COMPILE = """
import json, sys
from kb_dashboard_core.dashboard.config import Dashboard
from kb_dashboard_core.dashboard_compiler import render
for source in json.load(sys.stdin):
    print(render(Dashboard.model_validate(source)).model_dump_json(by_alias=True))
"""


def _weighted(field: str) -> str:
    """Lens cannot multiply two fields of a document, so the data view does."""
    return f"weighted.{field}"


def _metric(measure: Measure) -> dict[str, Any]:
    metric: dict[str, Any] = {"label": measure.label}
    formulas = {
        "mean": f"sum({_weighted(measure.field)}) / sum({path('weight')})",
        "share": f"sum({path(measure.field)}) / sum({path('total_ns')})",
        "plain_mean": f"average({path(measure.field)})",
    }
    if formula := formulas.get(measure.operation):
        formula += f" / {_DIVISORS[measure.unit]}" if measure.unit in _DIVISORS else ""
        return metric | {"formula": formula, "format": _FORMATS[measure.unit]}
    if measure.operation == "percentile":
        return metric | {"aggregation": "percentile", "field": path(measure.field), "percentile": measure.percentile}
    field = _weighted(measure.field) if measure.operation == "sum" else path(measure.field)
    return metric | {"aggregation": "max" if measure.operation == "max" else "sum", "field": field}


def _terms(group: Breakdown, *, others: bool) -> dict[str, Any]:
    values = {"type": "values", "field": path(group.field), "label": group.label, "size": group.size}
    # Lens shows the documents that lack a field only together with its other values.
    optional = group.field not in _ALWAYS_THERE
    return values | {"include_missing_values": optional, "show_other_bucket": others or optional}


def _panel(panel: Panel) -> dict[str, Any]:
    lens: dict[str, Any] = {
        "data_view": _DATA_VIEW,
        "query": {"lucene": panel.query},
        "metrics": [_metric(measure) for measure in panel.measures],
    }
    if panel.shape == "table":
        lens |= {"type": "datatable", "breakdowns": [_terms(group, others=False) for group in panel.by]}
    else:
        lens |= {"type": "bar", "mode": "stacked"} if panel.shape == "stacked" else {"type": "line"}
        lens["dimension"] = {"type": "date_histogram", "field": TIME, "partial_intervals": False}
        lens["appearance"] = {"x_axis": {"title": False}, "y_left_axis": {"title": False}}
        if panel.by:
            lens["breakdown"] = _terms(panel.by[0], others=panel.shape == "stacked")
    return {"title": panel.title, "size": {"w": 48, "h": 16} if panel.is_wide else {"w": 24, "h": 13}, "lens": lens}


def _finish(config: dict[str, Any], panel: Panel) -> None:
    """Set in a compiled panel what the compiler has no word for."""
    lens = config["attributes"]
    config["description"] = lens["description"] = panel.description
    view = lens["state"]["visualization"]
    [layer] = lens["state"]["datasourceStates"]["formBased"]["layers"].values()
    columns, order = layer["columns"], layer["columnOrder"]
    by_label = {column["label"]: name for name, column in columns.items() if not column["isBucketed"]}
    for measure in panel.measures:
        if measure.unit.endswith("/s"):
            columns[by_label[measure.label]]["timeScale"] = "s"
        elif measure.unit == "date":
            columns[by_label[measure.label]]["dataType"] = "date"
    if panel.shape == "table":
        view["sorting"] = {"columnId": by_label[panel.measures[0].label], "direction": "desc"}
        for shown in view["columns"]:
            shown["hidden"] = columns[shown["columnId"]]["sourceField"] == path("span_id")
        return
    view["fittingFunction"] = "None"  # or a line would be drawn across an outage
    # With time first, the top series would be picked afresh in each interval.
    order.sort(key=lambda name: columns[name]["operationType"] != "terms")
    if panel.by:
        operation, field = ("sum", path("weight")) if panel.is_sampled else ("count", "___records___")
        busiest = {"label": "Spans", "dataType": "number", "isBucketed": False, "scale": "ratio"}
        busiest |= {"operationType": operation, "sourceField": field}
        columns[order[0]]["params"] |= {"orderBy": {"type": "custom"}, "orderAgg": busiest}


def _source(title: str, sections: Sequence[Section], titles: Sequence[str]) -> dict[str, Any]:
    panels = [panel for section in sections for panel in section.panels]
    links = [{"label": other, "dashboard": _id(other), "with_time": False} for other in titles]
    return {
        "id": _id(title),
        "name": "gputrace" if title == _MAIN else f"gputrace: {title.lower()}",
        "description": "Where the time went. Counts and means are weighted under sampling.",
        "time_range": {"from": f"now-{sections[0].since or '30m'}", "to": "now"},
        "controls": [
            {"type": "options", "label": filters.title_of(name), "field": path(name), "data_view": _DATA_VIEW}
            for name in filters.FILTERS
            if any(name in panel.filters for panel in panels)
        ],
        "panels": [
            {"size": {"w": 48, "h": 2}, "links": {"layout": "horizontal", "items": links}},
            *map(_panel, panels),
        ],
    }


def _id(title: str) -> str:
    return "gputrace" if title == _MAIN else f"gputrace-{title.lower().replace(' ', '-')}"


def _dashboards(python: str) -> list[dict[str, Any]]:
    pages = {_MAIN: [section for section in SECTIONS if not section.optional]}
    pages |= {section.title: [section] for section in SECTIONS if section.optional}
    sources = [_source(title, sections, list(pages)) for title, sections in pages.items()]
    done = subprocess.run([python, "-c", _COMPILE], input=json.dumps(sources), stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(f"{python} could not compile the Kibana dashboards. It needs {' and '.join(COMPILER)}.")
    by_title, dashboards = {panel.title: panel for panel in PANELS}, []
    for saved in map(json.loads, done.stdout.splitlines()):
        compiled = json.loads(saved["attributes"]["panelsJSON"])
        for config in [panel["embeddableConfig"] for panel in compiled if panel["type"] == "lens"]:
            _finish(config, by_title[config["attributes"]["title"]])
        saved["attributes"]["panelsJSON"] = json.dumps(compiled)
        dashboards.append({key: value for key, value in saved.items() if not key.startswith(("created_", "updated_"))})
    return dashboards


def _data_view() -> dict[str, Any]:
    measures = [measure for panel in PANELS for measure in panel.measures]
    weighted = sorted({measure.field for measure in measures if measure.operation in ("sum", "mean")})
    weight = f"doc['{path('weight')}']"
    has_end = f"doc['{path('total_ns')}'].size() > 0"
    runtime = {path("end"): {"type": "date", "script": {"source": f"if ({has_end}) {{ emit({END_MS}); }}"}}}
    for field in weighted:
        value = f"doc['{path(field)}']"
        # An index from an earlier release does not map the field, and reading it there would fail the search.
        present = f"doc.containsKey('{path(field)}') && {value}.size() > 0 && {weight}.size() > 0"
        script = f"if ({present}) {{ emit({value}.value * {weight}.value); }}"
        runtime[_weighted(field)] = {"type": "double", "script": {"source": script}}
    duration = {"inputFormat": "nanoseconds", "outputFormat": "humanizePrecise", "useShortSuffix": True}
    names = sorted({*runtime, *(path(measure.field) for measure in measures)})
    formats: dict[str, Any] = {name: {"id": "duration", "params": duration} for name in names if name.endswith("_ns")}
    formats |= {name: {"id": "bytes"} for name in names if name.endswith("_bytes")}
    formats[path("trace_id")] = {"id": "url", "params": {"urlTemplate": _TRACE_URL, "labelTemplate": "{{value}}"}}
    attributes = {
        "name": "gputrace spans",
        "title": INDEX_PATTERN,
        "timeFieldName": TIME,
        "allowNoIndex": True,
        "runtimeFieldMap": json.dumps(runtime),
        "fieldFormatMap": json.dumps(formats),
    }
    stamps = {"coreMigrationVersion": "8.8.0", "typeMigrationVersion": "8.0.0"}
    return {"type": "index-pattern", "id": _DATA_VIEW, "attributes": attributes, "references": []} | stamps


def build(python: str) -> str:
    """The saved objects, one a line. `python` is an interpreter that has kb-dashboard-core."""
    return "".join(json.dumps(saved, sort_keys=True) + "\n" for saved in (_data_view(), *_dashboards(python)))
