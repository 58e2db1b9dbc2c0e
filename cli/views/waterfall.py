"""Single requests in the terminal: a list of the slowest, and one trace as a waterfall."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from rich.cells import cell_len

from gputrace.analysis.cause_words import at_place, cause_cell
from gputrace.analysis.causes import Share
from gputrace.analysis.generation_course import WAITING, Course, Stretch
from gputrace.analysis.memory_words import at_failure, memory_advice
from gputrace.analysis.requests import SpanDetail, TokenDetail, Waterfall
from gputrace.analysis.table.table import shorten
from gputrace.analysis.wording import counted, duration, memory_size, percent
from gputrace.schema.causes import prefill_parts

from .terminal import Terminal, TextColumn, fit

_DEEPEST_INDENT = 8
_MOST_EXPLAINED, _MOST_CAUSES = 3, 5
_WORTH_NAMING = 0.02
_WAITS = ("queue", "gpu_wait")
_SHORT_ID = 8  # digits, which `--trace-id` takes too
_THIN = "-"


class _Row(NamedTuple):
    """A line of the waterfall: `char` is drawn from each start to its end. A line of text has no time."""

    name: str
    time_ns: int | None
    char: str = ""
    starts: ArrayLike = 0
    ends: ArrayLike = 0
    shaded: bool = False  # among thousands of iterations every column has one, so how much of it they fill is shown


def _has_telling_cause(request: SpanDetail) -> bool:
    """Whether its causes say more than its phases do."""
    is_plain = request.kind == "task" and not (request.tokens and request.tokens.iterations)
    return any(not is_plain or cause.kind in ("gc", "compile") for cause in request.causes[:1])


def _short_cell(cause: Share, sized: bool = False) -> str:
    """A cause beside a trace id, where the full words for a prefill would lose their middle."""
    if cause.kind != "prefill":
        return cause_cell(cause)
    size = prefill_parts(cause.name)[1]
    return f"{percent(cause.share)} another's prefill{f', {size}' if sized and size else ''}"


def print_slowest(terminal: Terminal, requests: Sequence[SpanDetail]) -> None:
    if not requests:
        return
    kinds = sorted({request.kind for request in requests})
    several = f"The {len(requests):,} slowest {' and '.join(f'{kind}s' for kind in kinds)}"
    terminal.heading(several if requests[1:] else f"The slowest {kinds[0]}")
    main = [_short_cell(r.causes[0]) if _has_telling_cause(r) else r.main_phase for r in requests]
    behind = [f"{r.ahead[0].label} {duration(r.ahead[0].blocked_ns)}" if r.ahead else "-" for r in requests]
    details = [
        TextColumn("where", [request.causes[0].where or "-" for request in requests], left=True),
        TextColumn("waited behind", behind, left=True),
        TextColumn("action id", [shorten(request.action_id or "-") for request in requests], left=True),
        TextColumn("result", ["-" if r.result in ("ok", "unknown") else r.result for r in requests], left=True),
    ]
    ids = " or ".join(dict.fromkeys("trace" if r.lookup_id == r.trace_id else "span" for r in requests))
    terminal.table(
        [TextColumn(f"{ids} id", [request.lookup_id for request in requests])],
        [
            TextColumn(" or ".join(kinds), [str(request.label) for request in requests], left=True),
            TextColumn("total", [duration(request.total_ns) for request in requests]),
            TextColumn("most in", main, left=True),
        ],
        [column for column in details if not column.is_empty],
    )
    _print_tokens(terminal, [(r.trace_id, r.tokens) for r in requests if r.tokens and r.tokens.output_tokens])


def _print_tokens(terminal: Terminal, rows: Sequence[tuple[str, TokenDetail]]) -> None:
    if not rows:
        return
    tokens = [each for _, each in rows]
    causes = [_short_cell(t.token_gap_causes[0], sized=True) if t.token_gap_causes else "-" for t in tokens]
    terminal.line()
    terminal.table(
        [TextColumn("trace id", [trace_id[:_SHORT_ID] for trace_id, _ in rows])],
        [
            TextColumn("tokens", [f"{each.output_tokens:,}" for each in tokens]),
            TextColumn("first token", [duration(each.first_token_ns) for each in tokens]),
            TextColumn("longest gap", [duration(each.token_gap_max_ns) for each in tokens]),
            TextColumn("most of that gap", causes, left=True),
        ],
    )


def _facts(request: SpanDetail) -> str:
    tokens = request.tokens if request.kind == "task" else None
    facts = (
        request.kind != "task" and request.kind,
        request.result not in ("ok", "unknown") and " ".join(filter(None, (request.result, request.error_type))),
        request.action_id and f"id {shorten(request.action_id)}",
        request.executor and f"on {shorten(request.executor)}",
        request.size is not None and f"size {request.size:,}",
        (request.batch_size or 0) > 1 and f"batch of {request.batch_size:,}",
        request.allocator_retries and counted(request.allocator_retries, "allocator retry", "allocator retries"),
        request.allocator_peak_bytes and f"new peak of {memory_size(request.allocator_peak_bytes)}",
        request.prefill and request.prefill[0] and f"{request.prefill[0]:,} in prefill",
        tokens and tokens.output_tokens is not None and counted(tokens.output_tokens, "token"),
        tokens and tokens.iterations and counted(tokens.iterations, "iteration"),
    )
    return ", ".join(fact for fact in facts if fact)


def _repeats(count: int) -> str:
    return f" x{count:,}" if count > 1 else ""


def _stretch_name(stretch: Stretch, course: Course, has_tokens: bool) -> str:
    size = course.stalled_by and course.stalled_by.size
    name = {
        "prefill": "prefill",
        "shared_prefill": "shared prefill",
        "decode": "decoding" if has_tokens else "iterations",
        "stall": f"behind a {size:,}-token prefill" if size else "behind one request's prefill",
        "other_prefill": "behind other prefills" if course.stalled_by else "behind others' prefills",
        "sat_out": "sat out",
    }[stretch.role]
    is_ambiguous = sum(each.role == stretch.role for each in course.stretches) > 1
    return f"{name}{f' {stretch.label}' * is_ambiguous}{_repeats(len(stretch.rows)) * (stretch.role != 'stall')}"


def _course_rows(request: SpanDetail, tokens: TokenDetail, course: Course) -> Iterator[_Row]:
    starts, ends = course.periods_ns
    if len(course.own) < (tokens.iterations or 0) and len(starts):
        yield _Row("  in the engine's batch", int((ends - starts).sum()), "=", starts, ends)
    for stretch in course.stretches:
        name = _stretch_name(stretch, course, tokens.output_tokens is not None)
        char = "x" if stretch.role in WAITING else "="
        yield _Row(f"  {name}", stretch.time_ns, char, *stretch.intervals_ns, shaded=len(stretch.rows) > 1)
    for nested in request.nested:
        name = f"  inside: {nested.label}{_repeats(nested.spans)}"
        yield _Row(name, nested.time_ns, "=", *nested.intervals_ns, shaded=nested.spans > 1)


def _rows(request: SpanDetail) -> Iterator[_Row]:
    name = f"{'* ' if request.critical else ''}{request.label}"
    yield _Row(name, request.total_ns, "#", request.start_ns, request.start_ns + request.total_ns)
    if facts := _facts(request):
        yield _Row(f"  ({facts})", None)
    for phase, (start, end) in request.phases.items():
        if end > start and list(request.phases) != ["exec"]:
            yield _Row(f"  {phase}", end - start, "." if phase in _WAITS else "=", start, end)
        for ahead in request.ahead:
            if ahead.phase == phase:
                starts, ends = (times.clip(start, end) for times in ahead.intervals_ns)
                yield _Row(f"    behind {ahead.label}{_repeats(ahead.execs)}", ahead.blocked_ns, "x", starts, ends)
    instants = {f"mark {shorten(mark)}": offset_ns for mark, offset_ns in request.marks.items()}
    if request.kind == "task" and (tokens := request.tokens):
        if request.course:
            yield from _course_rows(request, tokens, request.course)
        if tokens.first_token_ns is not None:
            instants = {"first token": tokens.first_token_ns} | instants
    for name, offset_ns in instants.items():
        yield _Row(f"  {name}", offset_ns, "^", request.start_ns + offset_ns, request.start_ns + offset_ns)


def _bar(row: _Row, origin_ns: int, length_ns: int, cells: int) -> str:
    firsts, lasts = ((np.atleast_1d(times) - origin_ns) / length_ns * cells for times in (row.starts, row.ends))
    if row.shaded:
        filled = [(lasts.clip(*edges) - firsts.clip(*edges)).sum() for edges in pairwise(range(cells + 1))]
        return "".join(row.char if part >= 0.5 else _THIN if part > 0 else " " for part in filled)
    bar = [" "] * cells
    for first, last in set(zip(firsts.clip(0, cells - 1).astype(int), lasts.round().clip(0, cells), strict=True)):
        for cell in range(first, max(first + 1, int(last))):
            bar[cell] = row.char
    return "".join(bar)


def _sentences(request: SpanDetail, tokens: TokenDetail) -> Iterator[str]:
    if tokens.token_gap_max_ns is not None:
        causes = [cause for cause in tokens.token_gap_causes[:_MOST_EXPLAINED] if cause.share >= _WORTH_NAMING]
        parts = "; ".join(cause_cell(cause) + at_place(cause) for cause in causes)
        longest = f"The longest gap between the tokens of {request.label} was {duration(tokens.token_gap_max_ns)}"
        yield f"{longest}: {parts}." if parts else f"{longest}."
    if (course := request.course) is None:
        return
    if prompt := course.stalled_by:
        yield f"The prefill that it waited for longest was of {prompt.label}, trace {prompt.trace_id}."
    if len(course.own) < (iterations := tokens.iterations or 0):
        yield (
            f"The recording has {len(course.own):,} of its {counted(iterations, 'iteration')}, and the rows of "
            "iterations show only what was recorded. Its own figures are complete."
        )


def _print_out_of_memory(terminal: Terminal, requests: Sequence[SpanDetail]) -> None:
    """The spans around one that ran out fail with it, so only the deepest are spoken of."""
    failed = [(each, each.out_of_memory) for each in requests if each.out_of_memory]
    deepest = max((each.depth for each, _ in failed), default=0)
    for request, noted in [pair for pair in failed if pair[0].depth == deepest][:_MOST_EXPLAINED]:
        terminal.line()
        terminal.sentence(f"{request.label} ran out of device memory. {at_failure(noted)}{memory_advice(noted)}")


def print_waterfall(terminal: Terminal, waterfall: Waterfall) -> None:
    requests = waterfall.spans
    origin = min(request.start_ns for request in requests)
    length = max(1, max(request.start_ns + request.total_ns for request in requests) - origin)
    when = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=origin // 1000)
    terminal.sentence(f"Trace {requests[0].trace_id}, from {when:%Y-%m-%d %H:%M:%S.%f} UTC", "bold")
    terminal.line()
    rows = [
        row._replace(name=terminal.safe("  " * min(request.depth, _DEEPEST_INDENT) + row.name))
        for request in requests
        for row in _rows(request)
    ]
    names = min(max(cell_len(row.name) for row in rows if row.time_ns is not None), terminal.width * 2 // 5)
    cells, has_thin = min(terminal.width - names - 13, 80), False
    for row in rows:
        if row.time_ns is None:
            terminal.line(fit(row.name, terminal.width), "dim")
            continue
        bar, style = _bar(row, origin, length, cells), {"#": "bold", "x": "red"}.get(row.char, "")
        has_thin |= _THIN in bar
        terminal.line(f"{fit(row.name, names)} {duration(row.time_ns):>9} |{bar}|", style)
    if waterfall.left_out:
        terminal.sentence(f"... and {counted(waterfall.left_out, 'more span')}; --rows shows more.", "dim")
    if any(request.critical for request in requests):
        terminal.line("* on the critical path of its group", "dim")
    if has_thin:
        terminal.line(f"{_THIN} for less than half of that column's time", "dim")
    _print_out_of_memory(terminal, requests)
    generations = [(each, each.tokens) for each in requests if each.kind == "task" and each.tokens]
    generations.sort(key=lambda each: -(each[1].token_gap_max_ns or 0))
    for request, tokens in generations[:_MOST_EXPLAINED]:
        for number, sentence in enumerate(_sentences(request, tokens)):
            if not number:
                terminal.line()
            terminal.sentence(sentence)
    for request in list(filter(_has_telling_cause, requests))[:_MOST_EXPLAINED]:
        terminal.heading(f"Where the {duration(request.total_ns)} of {request.label} went")
        for cause in request.causes[:_MOST_CAUSES]:
            if cause.share >= _WORTH_NAMING:
                time = duration(cause.share * request.total_ns)
                terminal.sentence(f"{time:>9}  {cause_cell(cause)}{at_place(cause)}")
