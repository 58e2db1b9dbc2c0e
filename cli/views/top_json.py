"""`gputrace top --json`. Keys are only ever added within a version."""

from dataclasses import asdict
from typing import Any

from gputrace.analysis.live import Observed, Overview, RateRow

from .json import VERSION
from .open_work import open_json


def _process(process: Observed) -> dict[str, Any]:
    about = {name: process.state and getattr(process.state, name) for name in ("host", "service", "rank")}
    return {"pid": process.pid, "name": process.name, "status": process.status, **about}


def _rates(row: RateRow) -> dict[str, Any]:
    return {
        "kind": row.kind,
        **row.label._asdict(),
        **{name: getattr(row, name) for name in ("count", "failed", "per_second", "p50_ns", "p99_ns", "queued")},
        "cause": row.cause and {name: getattr(row.cause, name) for name in ("kind", "name", "where")},
    }


def top_json(view: Overview) -> dict[str, Any]:
    return {
        "version": VERSION,
        "time_ns": view.time_ns,
        "window_ns": view.window_ns,
        "processes": list(map(_process, view.processes)),
        "rates": list(map(_rates, view.rates)),
        "open": list(map(open_json, view.open)),
        "threads": [{"pid": pid, **asdict(thread)} for pid, thread in view.threads],
        "devices": list(map(asdict, view.devices)),
    }
