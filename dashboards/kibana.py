"""Kibana's saved objects, from the shared table of panels: a data view, and a dashboard of Lens panels."""

import json
import subprocess
from typing import Any

from .panels import FILTERS, INDEX_PATTERN, PANELS, TIME, Breakdown, Measure, Panel, path

_DATA_VIEW = "gputrace-spans"

# kb-dashboard-core needs Python 3.12, so it runs in an interpreter of its own.
COMPILER = ("kb-dashboard-core==0.4.1", "tatsu<5.17")  # with TatSu 5.24 it never finishes parsing a formula
_COMPILE = """
import json, sys
from kb_dashboard_core.dashboard.config import Dashboard
from kb_dashboard_core.dashboard_compiler import render
print(render(Dashboard.model_validate(json.load(sys.stdin))).model_dump_json(by_alias=True))
"""


def _weighted(field: str) -> str:
    """Lens cannot multiply two fields of a document, so the data view does."""
    return f"weighted.{field}"


def _metric(measure: Measure) -> dict[str, Any]:
    metric: dict[str, Any] = {"label": measure.label}
    if measure.operation == "mean":
        in_ms = measure.field.endswith("_ns")  # a formula does not inherit its field's format
        formula = f"sum({_weighted(measure.field)}) / sum({path('weight')})" + (" / 1000000" if in_ms else "")
        style = {"type": "number", "decimals": 3, "suffix": " ms"} if in_ms else {"type": "number", "decimals": 1}
        return metric | {"formula": formula, "format": style}
    if measure.operation == "percentile":
        return metric | {"aggregation": "percentile", "field": path(measure.field), "percentile": measure.percentile}
    field = _weighted(measure.field) if measure.operation == "sum" else path(measure.field)
    return metric | {"aggregation": "max" if measure.operation == "max" else "sum", "field": field}


def _terms(group: Breakdown, *, others: bool) -> dict[str, Any]:
    values = {"type": "values", "field": path(group.field), "label": group.label, "size": group.size}
    optional = group.field in ("model", "action", "blocker_model", "blocker_action")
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
        lens["dimension"] = {"type": "date_histogram", "field": TIME}
        lens["appearance"] = {"x_axis": {"title": False}, "y_left_axis": {"title": False}}
        if panel.by:
            lens["breakdown"] = _terms(panel.by[0], others=panel.shape == "stacked")
    size = {"w": 48, "h": 20} if len(panel.measures) > 5 else {"w": 24, "h": 13}
    return {"title": panel.title, "description": panel.description, "size": size, "lens": lens}


def _dashboard(python: str) -> dict[str, Any]:
    source = {
        "id": "gputrace",
        "name": "gputrace",
        "description": "Where each task's time went. Counts and means are weighted under sampling.",
        "time_range": {"from": "now-30m", "to": "now"},
        "controls": [
            {"type": "options", "label": name.capitalize(), "field": path(name), "data_view": _DATA_VIEW}
            for name in FILTERS
        ],
        "panels": [_panel(panel) for panel in PANELS],
    }
    done = subprocess.run([python, "-c", _COMPILE], input=json.dumps(source), stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(f"{python} could not compile the Kibana dashboard. It needs {' and '.join(COMPILER)}.")
    saved: dict[str, Any] = json.loads(done.stdout)
    compiled = json.loads(saved["attributes"]["panelsJSON"])
    per_second = {panel.title for panel in PANELS if panel.unit.endswith("/s")}
    for panel in compiled:
        # The compiler has no word for Lens's "normalize by unit".
        lens = panel["embeddableConfig"]["attributes"]
        for layer in lens["state"]["datasourceStates"]["formBased"]["layers"].values():
            for column in layer["columns"].values():
                if lens["title"] in per_second and not column["isBucketed"]:
                    column["timeScale"] = "s"
    saved["attributes"]["panelsJSON"] = json.dumps(compiled)
    return {key: value for key, value in saved.items() if not key.startswith(("created_", "updated_"))}


def _data_view() -> dict[str, Any]:
    measures = [measure for panel in PANELS for measure in panel.measures]
    weighted = sorted({measure.field for measure in measures if measure.operation in ("sum", "mean")})
    weight = f"doc['{path('weight')}']"
    runtime = {}
    for field in weighted:
        value = f"doc['{path(field)}']"
        script = f"if ({value}.size() > 0 && {weight}.size() > 0) {{ emit({value}.value * {weight}.value); }}"
        runtime[_weighted(field)] = {"type": "double", "script": {"source": script}}
    duration = {"inputFormat": "nanoseconds", "outputFormat": "humanizePrecise", "useShortSuffix": True}
    durations = sorted(name for name in {*runtime, *(path(m.field) for m in measures)} if name.endswith("_ns"))
    attributes = {
        "name": "gputrace spans",
        "title": INDEX_PATTERN,
        "timeFieldName": TIME,
        "allowNoIndex": True,
        "runtimeFieldMap": json.dumps(runtime),
        "fieldFormatMap": json.dumps({name: {"id": "duration", "params": duration} for name in durations}),
    }
    stamps = {"coreMigrationVersion": "8.8.0", "typeMigrationVersion": "8.0.0"}
    return {"type": "index-pattern", "id": _DATA_VIEW, "attributes": attributes, "references": []} | stamps


def build(python: str) -> str:
    """The saved objects, one a line. `python` is an interpreter that has kb-dashboard-core."""
    return "".join(json.dumps(saved, sort_keys=True) + "\n" for saved in (_data_view(), _dashboard(python)))
