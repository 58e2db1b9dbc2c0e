"""Single requests in the terminal: a list of the slowest, and one trace as a waterfall."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

import numpy as np
from numpy.typing import ArrayLike
from rich.cells import cell_len

from gputrace.analysis.cause_words import at_place, cause_cell
from gputrace.analysis.requests import SpanDetail
from gputrace.analysis.table.table import shorten
from gputrace.analysis.wording import counted, duration

from .terminal import Terminal, TextColumn, fit

_DEEPEST_INDENT = 8
_MOST_EXPLAINED, _MOST_CAUSES = 3, 5
_WORTH_NAMING = 0.02
_WAITS = ("queue", "gpu_wait")


def _has_telling_cause(request: SpanDetail) -> bool:
    """Whether its causes say more than its phases do."""
    return any(request.kind != "task" or cause.kind in ("gc", "compile") for cause in request.causes[:1])


def print_slowest(terminal: Terminal, requests: Sequence[SpanDetail]) -> None:
    if not requests:
        return
    kinds = sorted({request.kind for request in requests})
    several = f"The {len(requests):,} slowest {' and '.join(f'{kind}s' for kind in kinds)}"
    terminal.heading(several if requests[1:] else f"The slowest {kinds[0]}")
    main = [cause_cell(r.causes[0]) if _has_telling_cause(r) else r.main_phase for r in requests]
    behind = [f"{r.ahead[0].label} {duration(r.ahead[0].blocked_ns)}" if r.ahead else "-" for r in requests]
    details = [
        TextColumn("where", [request.causes[0].where or "-" for request in requests], left=True),
        TextColumn("waited behind", behind, left=True),
        TextColumn("action id", [shorten(request.action_id or "-") for request in requests], left=True),
        TextColumn("result", ["-" if r.result in ("ok", "unknown") else r.result for r in requests], left=True),
    ]
    terminal.table(
        [TextColumn("trace id", [request.trace_id for request in requests])],
        [
            TextColumn(" or ".join(kinds), [str(request.label) for request in requests], left=True),
            TextColumn("total", [duration(request.total_ns) for request in requests]),
            TextColumn("most in", main, left=True),
        ],
        [column for column in details if not column.is_empty],
    )


def _facts(request: SpanDetail) -> str:
    facts = (
        request.kind != "task" and request.kind,
        request.result not in ("ok", "unknown") and " ".join(filter(None, (request.result, request.error_type))),
        request.action_id and f"id {shorten(request.action_id)}",
        request.executor and f"on {shorten(request.executor)}",
        request.size is not None and f"size {request.size:,}",
        (request.batch_size or 0) > 1 and f"batch of {request.batch_size:,}",
    )
    return ", ".join(fact for fact in facts if fact)


def _rows(request: SpanDetail) -> Iterator[tuple[str, int | None, str, ArrayLike, ArrayLike]]:
    """A request's rows: a name, a time, and a character to draw from some starts to their ends. Text has no time."""
    name = f"{'* ' if request.critical else ''}{request.label}"
    yield name, request.total_ns, "#", request.start_ns, request.start_ns + request.total_ns
    if facts := _facts(request):
        yield f"  ({facts})", None, "", 0, 0
    for phase, (start, end) in request.phases.items():
        if end > start and list(request.phases) != ["exec"]:
            yield f"  {phase}", end - start, "." if phase in _WAITS else "=", start, end
        for ahead in request.ahead:
            if ahead.phase == phase:
                starts, ends = (times.clip(start, end) for times in ahead.intervals_ns)
                repeats = f" x{ahead.execs:,}" if ahead.execs > 1 else ""
                yield f"    behind {ahead.label}{repeats}", ahead.blocked_ns, "x", starts, ends
    for mark, offset_ns in request.marks.items():
        yield f"  mark {shorten(mark)}", offset_ns, "^", request.start_ns + offset_ns, request.start_ns + offset_ns


def print_waterfall(terminal: Terminal, requests: Sequence[SpanDetail], spans: int) -> None:
    origin = min(request.start_ns for request in requests)
    length = max(1, max(request.start_ns + request.total_ns for request in requests) - origin)
    when = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=origin // 1000)
    terminal.sentence(f"Trace {requests[0].trace_id}, from {when:%Y-%m-%d %H:%M:%S.%f} UTC", "bold")
    terminal.line()
    rows = [
        (terminal.safe("  " * min(request.depth, _DEEPEST_INDENT) + name), time_ns, char, starts, ends)
        for request in requests
        for name, time_ns, char, starts, ends in _rows(request)
    ]
    names = min(max(cell_len(row[0]) for row in rows if row[1] is not None), terminal.width * 2 // 5)
    cells = min(terminal.width - names - 13, 80)
    for name, time_ns, char, starts, ends in rows:
        if time_ns is None:
            terminal.line(fit(name, terminal.width), "dim")
            continue
        firsts, lasts = ((np.atleast_1d(times) - origin) / length * cells for times in (starts, ends))
        bar = [" "] * cells
        for first, last in set(zip(firsts.clip(0, cells - 1).astype(int), lasts.round().clip(0, cells), strict=True)):
            for cell in range(first, max(first + 1, int(last))):
                bar[cell] = char
        style = {"#": "bold", "x": "red"}.get(char, "")
        terminal.line(f"{fit(name, names)} {duration(time_ns):>9} |{''.join(bar)}|", style)
    if spans > len(requests):
        terminal.sentence(f"... and {counted(spans - len(requests), 'more span')}; --rows shows more.", "dim")
    if any(request.critical for request in requests):
        terminal.line("* on the critical path of its group", "dim")
    for request in list(filter(_has_telling_cause, requests))[:_MOST_EXPLAINED]:
        terminal.heading(f"Where the {duration(request.total_ns)} of {request.label} went")
        for cause in request.causes[:_MOST_CAUSES]:
            if cause.share >= _WORTH_NAMING:
                time = duration(cause.share * request.total_ns)
                terminal.sentence(f"{time:>9}  {cause_cell(cause)}{at_place(cause)}")
