"""The screen of `gputrace top`."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from gputrace.analysis.cause_words import cause_name
from gputrace.analysis.causes import Share
from gputrace.analysis.live import Overview, RateRow
from gputrace.analysis.open_work import OpenRow, stuck_sentence
from gputrace.analysis.wording import counted, duration
from gputrace.schema.live import DeviceState, ThreadState

from .terminal import Terminal, TextColumn

_MOST_ROWS = 20  # of a table, where no screen limits it
_MOST_STUCK, _MOST_NAMES = 2, 3
_LINES_AROUND_ROWS = 2  # a table's blank line and its titles
_NOTHING = (
    "No traced process of yours is running. Start one with `gputrace run -- COMMAND`, or give a recording's directory."
)
_SILENT = "The whole interpreter may be held by one call that keeps the GIL; `py-spy dump --pid {}` shows which."


def print_top(terminal: Terminal, view: Overview, height: int | None = None) -> None:
    terminal.line(_title(view, terminal.width), "bold")
    if not view.processes:
        terminal.sentence(_NOTHING)
    for row in [row for row in view.open if row.stuck_on][:_MOST_STUCK]:
        terminal.sentence(stuck_sentence(row), "bold red")
    for status, hint in ("not answering", _SILENT), ("stopped", "`kill -CONT {}` continues it."):
        if pids := [process.pid for process in view.processes if process.status == status]:
            others = f" (and {len(pids) - 1:,} more)" * (len(pids) > 1)
            terminal.sentence(f"Process {pids[0]}{others} is {status}. {hint.format(pids[0])}", "bold red")
    several = sum(process.state is not None for process in view.processes) > 1
    tables: list[tuple[Sequence[Any], Callable[[Any], list[TextColumn]]]] = [
        (view.rates, _rate_columns),
        (view.open, _open_columns),
        (_thread_rows(view, several), _thread_columns),
        (view.devices, _device_columns),
    ]
    tables = [table for table in tables if table[0]]
    room = None if height is None else height - terminal.lines_written - _LINES_AROUND_ROWS * len(tables)
    for (rows, columns_of), most in zip(tables, _shares([len(rows) for rows, _ in tables], room), strict=True):
        columns = columns_of(rows[:most])
        if len(rows) > most:
            columns[0].title += f" ({most} of {len(rows):,})"
        terminal.line()
        terminal.table([column for at, column in enumerate(columns) if not at or not column.is_empty])


def _shares(lengths: list[int], room: int | None) -> list[int]:
    """Divide the screen's lines among the tables, one to each in turn."""
    if room is None:
        return [min(length, _MOST_ROWS) for length in lengths]
    turns = sorted((line, at) for at, length in enumerate(lengths) for line in range(min(length, max(room, 1))))
    given = Counter(at for _, at in turns[: max(room, len(lengths))])
    return [given[at] for at in range(len(lengths))]


def _title(view: Overview, width: int) -> str:
    statuses = Counter(process.status for process in view.processes)
    counts = counted(len(view.processes), "process", "processes")
    if idle := statuses["no work yet"]:
        counts += f", {idle:,} with no work yet"
    when = time.strftime("%H:%M:%S", time.localtime(view.time_ns / 1e9))
    if statuses and statuses["recorded"] == len(view.processes):
        when = f"recorded until {duration(max(0, time.time_ns() - view.time_ns))} ago"
    period = f", last {view.window_ns / 1e9:.0f} s" if view.window_ns else ""
    names = list(dict.fromkeys(process.name for process in view.processes if process.name))
    title = f"gputrace top: {counts}{period}, {when}"
    named = f"{title}: {', '.join(names[:_MOST_NAMES])}{', ...' * (len(names) > _MOST_NAMES)}"
    return named if names and len(named) <= width else title


def _rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 9.95 or not per_second else f"{per_second:.2g}"


def _cause(row: RateRow) -> str:
    if (cause := row.cause) is None:
        return "-"
    return cause_name(Share(cause.kind, cause.name, cause.where, 1.0, False))


def _named(kind: str, label: object) -> str:
    return f"{label} ({kind})" if kind not in ("task", "request", "item") else str(label)


def _rate_columns(rows: Sequence[RateRow]) -> list[TextColumn]:
    return [
        TextColumn("work", [_named(row.kind, row.label) for row in rows], left=True),
        TextColumn("per s", [_rate(row.per_second) for row in rows]),
        TextColumn("failed", [f"{row.failed:,}" if row.failed else "-" for row in rows]),
        TextColumn("p50", [duration(row.p50_ns) for row in rows]),
        TextColumn("p99", [duration(row.p99_ns) for row in rows]),
        TextColumn("queued", [f"{row.queued:,}" for row in rows]),
        TextColumn("its slowest went to", [_cause(row) for row in rows], left=True),
    ]


def _open_columns(rows: Sequence[OpenRow]) -> list[TextColumn]:
    return [
        TextColumn("open now", [_named(row.kind, row.label) for row in rows], left=True),
        TextColumn("count", [f"{row.spans:,}" for row in rows]),
        TextColumn("oldest", [duration(row.age_ns) for row in rows]),
        TextColumn("phase", [f"{row.phase}{', stuck' * bool(row.stuck_on)}" for row in rows], left=True),
        TextColumn("at", [row.where or "-" for row in rows], left=True),
    ]


def _thread_rows(view: Overview, several: bool) -> list[ThreadState]:
    """The threads, named with their pids if there are several. Those that wait for work share a row."""
    rows = [
        ThreadState(f"{pid} {it.name}" if several else it.name, it.task, it.age_ns, it.where, False)
        for pid, it in view.threads
        if not it.is_idle
    ]
    if idle := len(view.threads) - len(rows):
        rows.append(ThreadState(counted(idle, "thread"), None, None, "waiting for work", True))
    return rows


def _thread_columns(rows: Sequence[ThreadState]) -> list[TextColumn]:
    return [
        TextColumn("thread", [row.name for row in rows], left=True),
        TextColumn("task", [row.task or "-" for row in rows], left=True),
        TextColumn("for", [duration(row.age_ns) for row in rows]),
        TextColumn("at", [row.where or "-" for row in rows], left=True),
    ]


def _device_columns(rows: Sequence[DeviceState]) -> list[TextColumn]:
    def cells(field: str, text: Callable[[Any], str]) -> list[str]:
        return ["-" if (value := getattr(row, field)) is None else text(value) for row in rows]

    used, total = (
        cells(field, lambda size: f"{size / 2**30:.1f}") for field in ("memory_used_bytes", "memory_total_bytes")
    )
    return [
        TextColumn("device", [f"{row.device or ''} {row.device_uuid[:12]}".strip() for row in rows], left=True),
        TextColumn("used", cells("utilization_percent", "{}%".format)),
        TextColumn("GiB", ["-" if a == "-" else f"{a}/{b}" for a, b in zip(used, total, strict=True)]),
        TextColumn("power", cells("power_mw", lambda power: f"{power / 1000:.0f} W")),
        TextColumn("MHz", cells("clock_mhz", str)),
        TextColumn("processes", cells("device_processes", str)),
        TextColumn("throttled", [", ".join(row.throttled) or "-" for row in rows], left=True),
    ]
