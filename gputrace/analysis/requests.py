"""Single requests: the slowest ones, and the waterfall of one trace."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from gputrace.analysis.blame import Blame
from gputrace.analysis.causes import Causes, Share
from gputrace.analysis.critical_path import steps_of
from gputrace.analysis.table.table import ABSENT, GROUP, KEPT, KINDS, PHASES, RESULTS, TASK, Ints, Label, Sparse, Table
from gputrace.analysis.tail import TAIL_PHASES, exclusive_ns, slowest_first
from gputrace.errors import InputError

_MOST_BLOCKERS = 3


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
class SpanDetail:
    kind: str
    label: Label
    trace_id: str
    span_id: str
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


def _request(causes: Causes, row: int, depth: int = 0, critical: bool = False) -> SpanDetail:
    table, rows = causes.table, np.array([row])
    spent = exclusive_ns(table, rows)
    measured = {phase: table.interval_ns(phase, rows) for phase in PHASES if table.phase_ns[phase][row] >= 0}
    ahead = _ahead(causes.blame, row) if table.kind[row] < GROUP else ()
    explained = table.kind[row] == TASK or causes.members.is_unit[row]
    complete = not table.estimated or table.kept[row] == KEPT.index("slow")
    return SpanDetail(
        kind=KINDS[table.kind[row]],
        label=table.labels[table.label[row]],
        trace_id=table.trace_id(row),
        span_id=table.span_id(row),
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
    )


def slowest_requests(causes: Causes, rows: Ints, count: int) -> list[SpanDetail]:
    return [_request(causes, row) for row in slowest_first(causes.table, rows, count).tolist()]


def find_trace(table: Table, typed: str) -> Ints:
    """The rows of one trace, given its id, the start of its id, or a `traceparent`."""
    text = typed.strip().lower().removeprefix("0x")
    digits = text.split("-")[1] if re.fullmatch(r"\w{2}-\w{32}-\w{16}-\w{2}", text) else text.replace("-", "")
    if not re.fullmatch(r"[0-9a-f]{1,32}", digits):
        raise InputError(f"{typed} is not a trace id, which has up to 32 hexadecimal digits.")
    wanted, mask = (np.frombuffer(bytes.fromhex(each.ljust(32, "0")), ">u8") for each in (digits, "f" * len(digits)))
    rows = np.flatnonzero((table.trace_ids & mask == wanted).all(axis=1))
    if not len(rows):
        sampled = " It may have been sampled out." if table.estimated else ""
        raise InputError(f"The recording has no trace {digits}.{sampled}")
    if (table.trace_ids[rows] != table.trace_ids[rows[0]]).any():
        raise InputError(f"Several trace ids begin with {digits}. Give more digits.")
    return rows


def waterfall(causes: Causes, rows: Ints, most: int) -> list[SpanDetail]:
    """The first `most` spans of a trace: by start, each followed by its children."""
    table = causes.table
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
            shown[row] = _request(causes, row, depth, row in critical)
            if table.kind[row] == GROUP:
                critical.update(step.row for step in steps_of(table, row)[0])
            pending += [(child, depth + 1) for child in reversed(children.get(row, ()))]
    return list(shown.values())
