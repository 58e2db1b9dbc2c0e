"""The report as JSON. Keys are only ever added within a version."""

import json
from collections.abc import Sequence
from typing import Any

import click

from gputrace.analysis.causes import Share
from gputrace.analysis.critical_path import CriticalPath
from gputrace.analysis.devices import DeviceDetail
from gputrace.analysis.failures import FailureRow
from gputrace.analysis.findings import Finding
from gputrace.analysis.generation_course import Course
from gputrace.analysis.generations import GenerationFigures
from gputrace.analysis.groups import Group
from gputrace.analysis.health import DeviceHealth
from gputrace.analysis.iterations import IterationRow
from gputrace.analysis.occupancy import HOUR_NS, BillRow, DeviceUse, ExecutorUse, ModelUse, bill
from gputrace.analysis.ranks import RankRow
from gputrace.analysis.report import Report
from gputrace.analysis.requests import Nested, SpanDetail, TokenDetail
from gputrace.analysis.statistics import Figures
from gputrace.analysis.steps import LoopFigures
from gputrace.analysis.table.memory_columns import OutOfMemory
from gputrace.analysis.table.table import PHASES, Ints, Label
from gputrace.analysis.units import UnitRow

from .open_work import open_json

VERSION = 1


def print_json(value: dict[str, Any], *, one_line: bool = False) -> None:
    click.echo(json.dumps(value, indent=None if one_line else 2, allow_nan=False))


def _figures(figures: Figures | None) -> dict[str, float] | None:
    if figures is None:
        return None
    mean = int(figures.mean) if figures.mean.is_integer() else figures.mean
    return {"mean": mean, "p50": figures.p50, "p95": figures.p95, "p99": figures.p99, "max": figures.max}


def _causes(causes: Sequence[Share]) -> list[dict[str, Any]]:
    return [cause._asdict() for cause in causes]


def _unit(unit: UnitRow, by: str | None) -> dict[str, Any]:
    return {
        "kind": unit.kind,
        **unit.label._asdict(),
        **({} if by is None else {"by": unit.by_value}),
        "count": unit.count,
        "failed": unit.failed,
        "total_ns": _figures(unit.total),
        "causes": _causes(unit.causes),
        "tail": {"causes": _causes(unit.tail.causes)},
        "tail_complete": unit.tail.complete,
        **({} if unit.loop is None else _loop(unit.loop)),
    }


def _loop(loop: LoopFigures) -> dict[str, Any]:
    device_ns = {part: _figures(figures) for part, figures in loop.device_ns.items()}
    return {"first_ns": loop.first_ns, "after_last_ns": loop.after_last_ns, "device_ns": device_ns}


def _group(group: Group, by: str | None) -> dict[str, Any]:
    return {
        **group.label._asdict(),
        **({} if by is None else {"by": group.by_value}),
        "count": group.count,
        **{result: count for result, count in group.results.items() if result != "ok"},
        "batches": group.batches,
        "total_ns": _figures(group.total),
        **{f"{phase}_ns": _figures(figures) for phase, figures in group.phases.items()},
        "tail": {
            "phase": group.tail.phase,
            "share": group.tail.share,
            "blocked_by": [{**cause.label._asdict(), "share": cause.share} for cause in group.tail.blocked_by],
            "causes": _causes(group.tail.causes),
        },
        "tail_complete": group.tail.complete,
        "marks": {name: _figures(figures) for name, figures in group.marks.items()},
        "timings": {name: _figures(figures) for name, figures in group.timings.items()},
        **({} if group.generation is None else _generation(group.generation)),
    }


def _out_of_memory(noted: OutOfMemory | None) -> dict[str, Any] | None:
    return None if noted is None else noted._asdict() | {"running": list(noted.running)}


def _failure(row: FailureRow, by: str | None) -> dict[str, Any]:
    return {
        "kind": row.kind,
        **row.label._asdict(),
        **({} if by is None else {"by": row.by_value}),
        **{name: getattr(row, name) for name in ("error_type", "count", "estimated", "never_ran")},
        "trace_ids": list(row.trace_ids),
        "out_of_memory": _out_of_memory(row.out_of_memory),
    }


def _generation(generation: GenerationFigures) -> dict[str, Any]:
    plain = ("iterations", "output_tokens", "tokens_per_second", "gpu_ns_per_1000_tokens")
    return {
        **{name: getattr(generation, name) for name in plain},
        "first_token_ns": _figures(generation.first_token),
        "token_gap_ns": _figures(generation.token_gap),
        "token_gap_causes": _causes(generation.token_gap_causes),
    }


def _iterations(row: IterationRow) -> dict[str, Any]:
    return {
        **row.label._asdict(),
        **{name: getattr(row, name) for name in ("count", "failed", "prefill_share", "batch_size_over_time")},
        "duration_ns": _figures(row.duration),
        "batch_size": _figures(row.batch_size),
    }


def _executor(use: ExecutorUse) -> dict[str, Any]:
    return {**use.executor._asdict(), "workers": use.workers, "busy_ns": use.busy_ns, "busy_share": use.busy_share}


def _cost(row: ModelUse | BillRow, by: str | None) -> dict[str, Any]:
    billed = {"by": row.by_value, "gpu_hours": row.gpu_ns / HOUR_NS, "energy_j": row.energy_j}
    return {"gpu_ns": row.gpu_ns, "share": row.share, **({} if by is None else billed)}


def _health(health: DeviceHealth) -> dict[str, Any]:
    plain = ("product", "measured_ns", "memory_total_bytes", "power_limit_w", "clock_max_mhz", "energy_j", "throttled")
    return {
        **health.device._asdict(),
        **health.overall._asdict(),
        **{name: getattr(health, name) for name in plain},
        "series": [point._asdict() for point in health.series],
    }


def _device(use: DeviceUse, by: str | None) -> dict[str, Any]:
    models = [{"model": model.model, **_cost(model, by)} for model in use.models]
    return {**use.device._asdict(), "busy_ns": use.busy_ns, "busy_share": use.busy_share, "models": models}


def _device_detail(detail: DeviceDetail, by: str | None) -> dict[str, Any]:
    streams = [
        {"name": use.stream.name, "pid": use.stream.pid, "role": use.role, **use.work._asdict()}
        | {"busy_ns": use.busy_ns, "busy_share": use.busy_share}
        for use in detail.streams
    ]
    return {
        **_device(detail.use, by),
        **{name: getattr(detail, name) for name in ("ranks", "idle_ns", "idle_share")},
        "idle_causes": _causes(detail.idle_causes),
        "streams": streams,
        "overlap": detail.overlap and detail.overlap._asdict(),
        "operators": [each._asdict() for each in detail.operators],
        "kernels": [each._asdict() for each in detail.kernels],
    }


def _rank(row: RankRow) -> dict[str, Any]:
    plain = ("rank", "steps", "span_ns", "collective_ns", "device_busy_ns", "device_busy_share")
    return {name: getattr(row, name) for name in plain} | {"step_ns": _figures(row.step), "causes": _causes(row.causes)}


def _finding(finding: Finding) -> dict[str, Any]:
    return {"kind": finding.kind, **({} if finding.rank is None else {"rank": finding.rank}), "text": finding.text}


def _critical_path(path: CriticalPath) -> dict[str, Any]:
    steps = [{**step.label._asdict(), "critical_ns": step.critical_ns} for step in path.steps]
    slowest = {"trace_id": path.trace_id, "total_ns": path.total_ns, "linked": path.linked, "steps": steps}
    slowest["outside_ns"] = path.outside_ns
    return {**path.label._asdict(), "count": path.count, "total_ns": _figures(path.total), "slowest": slowest}


def _tokens(tokens: TokenDetail) -> dict[str, Any]:
    plain = ("iterations", "output_tokens", "first_token_ns", "token_gap_max_ns")
    return {**{name: getattr(tokens, name) for name in plain}, "token_gap_causes": _causes(tokens.token_gap_causes)}


def _course(course: Course, nested: Sequence[Nested]) -> dict[str, Any]:
    def stretch(role: str, label: Label, starts: Ints, ends: Ints) -> dict[str, Any]:
        times = {"time_ns": int((ends - starts).sum()), "start_ns": int(starts.min()), "end_ns": int(ends.max())}
        return {"role": role, **label._asdict(), "count": len(starts), **times}

    stretches = [stretch(each.role, each.label, *each.intervals_ns) for each in course.stretches]
    prompt = course.stalled_by
    return {
        "recorded_iterations": len(course.own),
        "course": stretches + [stretch("nested", each.label, *each.intervals_ns) for each in nested],
        "stalled_by": prompt and {**prompt.label._asdict(), "size": prompt.size, "trace_id": prompt.trace_id},
    }


def requests_json(requests: Sequence[SpanDetail]) -> list[dict[str, Any]]:
    plain = ("kind", "trace_id", "span_id", "action_id", "result", "error_type", "executor", "size", "batch_size")
    return [
        {
            **request.label._asdict(),
            **{name: getattr(request, name) for name in (*plain, "depth", "critical", "start_ns", "total_ns")},
            **dict.fromkeys(f"{phase}_ns" for phase in PHASES),
            **{f"{phase}_ns": end - start for phase, (start, end) in request.phases.items()},
            "marks": request.marks,
            **{name: getattr(request, name) for name in ("allocator_retries", "allocator_peak_bytes")},
            "out_of_memory": _out_of_memory(request.out_of_memory),
            "causes": _causes(request.causes),
            "blocked_by": [
                {**a.label._asdict(), "phase": a.phase, "blocked_ns": a.blocked_ns, "trace_id": a.trace_id}
                for a in request.ahead
            ],
            **(_tokens(request.tokens) if request.tokens else {}),
            **(_course(request.course, request.nested) if request.course else {}),
            **dict(zip(("prefill_tasks", "prefill_ns"), request.prefill or (), strict=False)),
        }
        for request in requests
    ]


def report_json(report: Report) -> dict[str, Any]:
    plain = ("tasks", "failed", "dropped", "hidden", "skipped_records", "estimated", "start_ns", "end_ns", "by")
    return {
        "version": VERSION,
        **{name: getattr(report, name) for name in plain},
        "open": [open_json(row) for row in report.open],
        "units": [_unit(unit, report.by) for unit in report.units],
        "groups": [_group(group, report.by) for group in report.groups],
        "failures": [_failure(row, report.by) for row in report.failures],
        "iterations": [_iterations(row) for row in report.iterations],
        "executors": [_executor(use) for use in report.executors],
        "devices": [_device_detail(detail, report.by) for detail in report.device_details],
        "health": [_health(each) for each in report.health],
        "bill": [] if report.by is None else [_cost(row, report.by) for row in bill(report.devices)],
        "ranks": [_rank(row) for row in report.ranks],
        "critical_paths": [_critical_path(path) for path in report.critical_paths],
        "findings": [_finding(finding) for finding in report.findings],
        "notes": [*report.warnings, *report.notes],
    }
