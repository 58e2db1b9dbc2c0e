"""Single requests: the slowest ones, and the waterfall of one trace."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gputrace.analysis.blame import Blame
from gputrace.analysis.causes import Causes, Share, shares_of
from gputrace.analysis.critical_path import steps_of
from gputrace.analysis.generation_course import Course, course_of
from gputrace.analysis.generations import own_entries
from gputrace.analysis.intervals import split_by
from gputrace.analysis.iterations import prefill_of
from gputrace.analysis.table.generation_columns import SHARE_UNIT
from gputrace.analysis.table.memory_columns import OutOfMemory
from gputrace.analysis.table.table import (
    ABSENT,
    GROUP,
    ITERATION,
    KEPT,
    KINDS,
    MOST_ANCESTORS,
    PHASES,
    RESULTS,
    TASK,
    Ints,
    Label,
    Sparse,
    Table,
)
from gputrace.analysis.tail import TAIL_PHASES, exclusive_ns, slowest_first
from gputrace.errors import InputError
from gputrace.schema.memory import PEAK_KEY, RETRIES_KEY

_MOST_BLOCKERS, _MOST_NESTED = 3, 3


@dataclass(frozen=True, slots=True)
class Ahead:
    """The execs of one label that a request waited behind in one phase."""

    label: Label
    phase: str
    execs: int
    blocked_ns: int
    intervals_ns: tuple[Ints, Ints]
    trace_id: str  # of the one that it waited behind longest


@dataclass(frozen=True, slots=True)
class TokenDetail:
    """The output of a generation, or of all those in a request."""

    iterations: int | None
    output_tokens: int | None
    first_token_ns: int | None  # from the start of the generation, or of the request
    token_gap_max_ns: int | None
    token_gap_causes: tuple[Share, ...]  # of the longest gap, and of those within a few percent of it


class Nested(NamedTuple):
    """The spans of one label inside the iterations that are a generation's children."""

    label: Label
    spans: int
    intervals_ns: tuple[Ints, Ints]

    @property
    def time_ns(self) -> int:
        return int((self.intervals_ns[1] - self.intervals_ns[0]).sum())


@dataclass(frozen=True, slots=True)
class SpanDetail:
    kind: str
    label: Label
    trace_id: str
    span_id: str
    lookup_id: str  # what `--trace-id` takes to show it
    action_id: str | None
    result: str
    error_type: str | None
    executor: str | None
    size: int | None
    batch_size: int | None
    start_ns: int
    total_ns: int
    phases: Mapping[str, tuple[int, int]]  # the start and end of each that was measured
    main_phase: str
    marks: Mapping[str, int]
    ahead: tuple[Ahead, ...]  # longest first
    causes: tuple[Share, ...]
    depth: int = 0
    critical: bool = False  # on the critical path of its group
    tokens: TokenDetail | None = None
    prefill: tuple[int, int] | None = None  # of an iteration: its tasks that were prefilling, and their time
    course: Course | None = None  # this and the next are a generation's, in a waterfall
    nested: tuple[Nested, ...] = ()
    out_of_memory: OutOfMemory | None = None
    allocator_retries: int | None = None
    allocator_peak_bytes: int | None = None  # if it raised the peak


class Waterfall(NamedTuple):
    spans: list[SpanDetail]
    left_out: int


def _ahead(blame: Blame, row: int) -> Iterator[Ahead]:
    table = blame.table
    for charges in blame.charges(np.array([row]), np.ones(1)):
        labels = table.label[charges.rows]
        sums = np.bincount(labels, charges.blocked_ns)
        for label in np.argsort(-sums, kind="stable")[: min(_MOST_BLOCKERS, int(np.count_nonzero(sums)))].tolist():
            own, (start, end) = labels == label, charges.held_ns
            rows, blocked, intervals = charges.rows[own], charges.blocked_ns[own], (start[own], end[own])
            longest = table.trace_id(int(rows[blocked.argmax()]))
            yield Ahead(table.labels[label], charges.phase, len(rows), round(float(sums[label])), intervals, longest)


def _values_of(columns: Mapping[str, Sparse], row: int) -> dict[str, int]:
    """The values that one row has, smallest first."""
    found = {}
    for name, (rows, values) in columns.items():
        at = int(np.searchsorted(rows, rows.dtype.type(row)))
        if at < len(rows) and rows[at] == row:
            found[name] = int(values[at])
    return dict(sorted(found.items(), key=lambda item: item[1]))


def _tokens(causes: Causes, row: int) -> TokenDetail | None:
    table, tables = causes.table, causes.table.generations
    if not len(tables.figures):
        return None
    rows, iterations, tokens, first_ns, longest_ns = own_entries(
        tables.figures, causes.members.tasks_of(np.array([row]))[1]
    ).T
    if not len(rows):
        return None
    first_ns = (table.start_ns[rows] - table.start_ns[row] + first_ns)[first_ns >= 0]
    shares: tuple[Share, ...] = ()
    if len(buckets := own_entries(tables.buckets, rows[[longest_ns.argmax()]])):
        # On a tie the last is taken, as the long gaps, which have causes of their own, follow the usual ones.
        longest = buckets[np.argsort(buckets[:, 2] // buckets[:, 1], kind="stable")[-1:]]
        mix = own_entries(tables.mixes, longest[:, 3]).tolist()
        shares = shares_of({tables.causes[cause]: share / SHARE_UNIT for _, cause, share in mix}, 1)
    return TokenDetail(
        iterations=int(iterations.clip(0).sum()) or None,
        output_tokens=int(tokens.clip(0).sum()) if tokens.max() >= 0 else None,
        first_token_ns=max(0, int(first_ns.min())) if len(first_ns) else None,
        token_gap_max_ns=int(longest_ns.max()) if longest_ns.max() >= 0 else None,
        token_gap_causes=shares,
    )


def _prefill(table: Table, row: int) -> tuple[int, int] | None:
    if table.kind[row] != ITERATION:
        return None
    tasks, time_ns = (int(column[0]) for column in prefill_of(table, np.array([row])))
    return (tasks, time_ns) if min(tasks, time_ns) >= 0 else None


def is_found_by_span(table: Table, row: int) -> bool:
    """Whether its trace id would not single it out: all the kernels under a profiler's annotation share one."""
    return bool(table.kernels and table.parent[row] != ABSENT)


def describe_span(causes: Causes, row: int, depth: int = 0, critical: bool = False) -> SpanDetail:
    table, rows = causes.table, np.array([row])
    spent = exclusive_ns(table, rows)
    measured = {phase: table.interval_ns(phase, rows) for phase in PHASES if table.phase_ns[phase][row] >= 0}
    ahead = _ahead(causes.blame, row) if table.kind[row] < GROUP else ()
    explained = table.kind[row] == TASK or causes.members.is_unit[row]
    complete = not table.estimated or table.kept[row] == KEPT.index("slow")
    allocator = _values_of(table.allocator, row)
    return SpanDetail(
        kind=KINDS[table.kind[row]],
        label=table.labels[table.label[row]],
        trace_id=table.trace_id(row),
        span_id=table.span_id(row),
        lookup_id=table.span_id(row) if is_found_by_span(table, row) else table.trace_id(row),
        action_id=table.action_id(row),
        result=RESULTS[table.result[row]],
        error_type=None if table.error_type[row] == ABSENT else table.error_types[table.error_type[row]],
        executor=None if table.executor[row] == ABSENT else table.executors[table.executor[row]].name,
        size=None if table.size[row] == ABSENT else int(table.size[row]),
        batch_size=None if table.batch_size[row] == ABSENT else int(table.batch_size[row]),
        start_ns=int(table.start_ns[row]),
        total_ns=int(table.total_ns[row]),
        phases={phase: (int(start[0]), int(end[0])) for phase, (start, end) in measured.items()},
        main_phase=max(TAIL_PHASES, key=lambda phase: int(spent[phase][0])),
        marks=_values_of(table.marks, row),
        ahead=tuple(sorted(ahead, key=lambda ahead: -ahead.blocked_ns)),
        causes=causes.shares(rows, np.ones(1), complete) if explained else (),
        depth=depth,
        critical=critical,
        tokens=_tokens(causes, row),
        prefill=_prefill(table, row),
        out_of_memory=table.out_of_memory.get(row),
        allocator_retries=allocator.get(RETRIES_KEY),
        allocator_peak_bytes=allocator.get(PEAK_KEY),
    )


def slowest_requests(causes: Causes, rows: Ints, count: int) -> list[SpanDetail]:
    return [describe_span(causes, row) for row in slowest_first(causes.table, rows, count).tolist()]


def _with_descendants(table: Table, rows: Ints) -> Ints:
    trace = np.flatnonzero((table.trace_ids == table.trace_ids[rows[0]]).all(axis=1))
    for _ in range(MOST_ANCESTORS):
        if len(more := np.union1d(rows, trace[np.isin(table.parent[trace], rows)])) == len(rows):
            break
        rows = more
    return rows


def find_trace(table: Table, typed: str) -> Ints:
    """The rows of one trace, given its id, the start of its id, or a `traceparent`; or of one span."""
    text = typed.strip().lower().removeprefix("0x")
    digits = text.split("-")[1] if re.fullmatch(r"\w{2}-\w{32}-\w{16}-\w{2}", text) else text.replace("-", "")
    if not re.fullmatch(r"[0-9a-f]{1,32}", digits):
        raise InputError(f"{typed} is not a trace id, which has up to 32 hexadecimal digits.")
    wanted, mask = (np.frombuffer(bytes.fromhex(each.ljust(32, "0")), ">u8") for each in (digits, "f" * len(digits)))
    rows = np.flatnonzero((table.trace_ids & mask == wanted).all(axis=1))
    if not len(rows) and len(digits) == 16 and len(spans := np.flatnonzero(table.span_ids == wanted[0])) == 1:
        return _with_descendants(table, spans)
    if not len(rows):
        sampled = " It may have been sampled out." if table.estimated else ""
        raise InputError(f"The recording has no trace {digits}.{sampled}")
    if (table.trace_ids[rows] != table.trace_ids[rows[0]]).any():
        raise InputError(f"Several trace ids begin with {digits}. Give more digits.")
    return rows


def _hosts(table: Table, rows: Ints) -> Ints:
    """For each row that is a generation's own iteration, or lies inside one, that generation. Otherwise ABSENT."""
    hosts, above, figures = np.full(len(rows), ABSENT), rows, table.generations.figures
    generations = figures[figures[:, 1] > 0, 0]
    at: Ints = np.arange(len(rows) if len(generations) else 0)
    for _ in range(MOST_ANCESTORS):
        if not len(at):
            break
        parents = table.parent[above]
        found = (table.kind[above] == ITERATION) & np.isin(parents, generations)
        hosts[at[found]] = parents[found]  # so the outermost is left
        at, above = at[parents != ABSENT], parents[parents != ABSENT]
    return hosts


def _nested(table: Table, rows: Ints) -> tuple[Nested, ...]:
    found = [
        Nested(table.labels[code], len(at), (table.start_ns[rows[at]], table.end_ns(rows[at])))
        for code, at in split_by(table.label[rows])
    ]
    return tuple(sorted(found, key=lambda each: -each.time_ns)[:_MOST_NESTED])


def waterfall(causes: Causes, rows: Ints, most: int) -> Waterfall:
    """The first `most` spans of a trace: by start, each followed by its children. A generation holds its iterations."""
    table = causes.table
    hosts = _hosts(table, rows)
    inner = (hosts != ABSENT) & ((table.parent[rows] != hosts) | (table.kind[rows] != ITERATION))
    nested = {host: _nested(table, rows[inner][at]) for host, at in split_by(hosts[inner])}
    rows = rows[hosts == ABSENT] if (hosts == ABSENT).any() else rows
    rows = rows[np.lexsort((table.span_ids[rows], -table.total_ns[rows], table.start_ns[rows]))]
    children: dict[int, list[int]] = {}
    for row, parent in zip(rows.tolist(), causes.members.parent[rows].tolist(), strict=True):
        children.setdefault(parent, []).append(row)
    shown: dict[int, SpanDetail] = {}
    critical: set[int] = set()
    # After the roots comes every row, for those that a cycle of parents cuts off.
    pending = [(row, 0) for row in reversed([*children.get(ABSENT, ()), *rows.tolist()])]
    while pending and len(shown) < most:
        row, depth = pending.pop()
        if row not in shown:
            span = shown[row] = describe_span(causes, row, depth, row in critical)
            if span.kind == "task" and span.tokens and span.tokens.iterations:
                shown[row] = replace(span, course=course_of(table, row), nested=nested.get(row, ()))
            if table.kind[row] == GROUP:
                critical.update(step.row for step in steps_of(table, row)[0])
            pending += [(child, depth + 1) for child in reversed(children.get(row, ()))]
    return Waterfall(list(shown.values()), len(rows) - len(shown))
