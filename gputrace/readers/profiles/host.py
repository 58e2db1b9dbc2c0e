"""Flatten a process's nested host ranges into one line of stretches, each with the kind of its time and a name."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gputrace.readers.profiles import range_kinds
from gputrace.readers.profiles.events import ABSENT, RANGE_WIDTH, Events, Rows, rows

_BRIDGED_NS = 1_000_000  # the autograd engine's own time between two of its operators is well below this
_MOST_THREADS = 64
_LONGEST_NAME = 500
_CHUNK = 2000


class _Level(IntEnum):
    """Where ranges overlap, the highest level wins, and within a level the innermost range."""

    OPERATOR = 0  # but of these the outermost, which is the one that the program called
    ANNOTATION = 1
    PART = 2
    WHOLE_PART = 3  # a forward pass inside an evaluation is evaluation
    CALL = 4
    COLLECTIVE = 5
    PAUSE = 6


_LEVELS = dict.fromkeys(("data", "checkpoint", "evaluation"), _Level.WHOLE_PART)
_LEVELS |= {"collective": _Level.COLLECTIVE, "gc": _Level.PAUSE, "compile": _Level.PAUSE}


class _Meaning(NamedTuple):
    level: _Level
    kind: str
    name: str


_BACKWARD = _Meaning(_Level.PART, "backward", range_kinds.AUTOGRAD)


def _of_kind(kind: str | None, name: str) -> _Meaning | None:
    return _Meaning(_LEVELS.get(kind, _Level.PART), kind, name) if kind else None


def _operator(name: str) -> _Meaning | None:
    if range_kinds.is_autograd(name):
        return _BACKWARD
    return _of_kind(range_kinds.known_kind(name), name) or _Meaning(_Level.OPERATOR, "work", name)


def _annotation(name: str) -> _Meaning | None:
    if name.startswith("ProfilerStep"):
        return None
    kind = range_kinds.known_kind(name) or range_kinds.annotation_kind(name)
    return _of_kind(kind, name) or _Meaning(_Level.ANNOTATION, "work", name)


def _other(name: str) -> _Meaning | None:
    if kind := range_kinds.call_kind(name):
        return _Meaning(_Level.CALL, kind, name)
    return _of_kind(range_kinds.known_kind(name), name)


def host_stretches(events: Events, launching_threads: Rows) -> Iterator[tuple[int, int, str, str]]:
    """The start, end, kind and name of each stretch, in order. `launching_threads` has an entry for each launch."""
    meanings = {_BACKWARD: 0}
    threads, counts = np.unique(launching_threads, return_counts=True)
    tables = [_ranges(events, thread, meanings) for thread in threads[counts.argsort()][-_MOST_THREADS:].tolist()]
    levels = np.array([meaning.level for meaning in meanings])
    # Each is drawn over those before it. The thread that calls `backward` waits while autograd's own thread runs, and
    # that thread begins with one of autograd's ranges.
    tables.sort(key=lambda table: bool(len(table)) and _is_autograd_thread(table))
    ordered = [table[_drawing_order(table, levels[table[:, 2]])] for table in tables]
    if not any(map(len, ordered)):
        return
    labels = [(meaning.kind, meaning.name) for meaning in meanings]
    stretches = _draw(np.concatenate(ordered), [at for at, (kind, _) in enumerate(labels) if kind == "backward"])
    for at in range(0, len(stretches), _CHUNK):
        for start_ns, end_ns, meaning in stretches[at : at + _CHUNK].tolist():
            yield start_ns, end_ns, *labels[meaning]


def _ranges(events: Events, thread: int, meanings: dict[_Meaning, int]) -> Rows:
    """A thread's ranges as start, end and the number of a meaning, which is added to `meanings` if it is new."""
    names, tables = list(events.names), [np.empty((0, RANGE_WIDTH), np.int64)]

    def number(meaning_of: Callable[[str], _Meaning | None], name: int) -> int:
        meaning = meaning_of(names[name][:_LONGEST_NAME])
        return meanings.setdefault(meaning, len(meanings)) if meaning else ABSENT

    for by_thread, meaning_of in (
        (events.operators, _operator),
        (events.annotations, _annotation),
        (events.others, _other),
    ):
        if thread in by_thread:
            table = rows(by_thread[thread], RANGE_WIDTH).copy()
            distinct, places = np.unique(table[:, 2], return_inverse=True)
            table[:, 2] = np.array([number(meaning_of, name) for name in distinct.tolist()], np.int64)[places]
            tables.append(table[(table[:, 2] != ABSENT) & (table[:, 1] > table[:, 0])])
    return np.concatenate(tables)


def _is_autograd_thread(table: Rows) -> bool:
    backward = table[table[:, 2] == 0]
    return bool(len(backward)) and backward[:, 0].min() <= table[:, 0].min()


def _drawing_order(table: Rows, levels: Rows) -> Rows:
    lengths_ns = table[:, 1] - table[:, 0]
    return np.lexsort((np.where(levels == _Level.OPERATOR, lengths_ns, -lengths_ns), levels))


def _draw(table: Rows, backward: list[int]) -> Rows:
    """Draw each range over those before it, and return the stretches that show."""
    edges_ns = np.unique(table[:, :2])
    shown = np.full(len(edges_ns) - 1, ABSENT, np.int32)
    for at in range(0, len(table), _CHUNK):
        part = table[at : at + _CHUNK]
        for (first, last), meaning in zip(
            edges_ns.searchsorted(part[:, :2]).tolist(), part[:, 2].tolist(), strict=True
        ):
            shown[first:last] = meaning
    # Short gaps between two of autograd's ranges are its own, or a backward pass would be thousands of stretches.
    between = np.isin(shown[1:-1], [ABSENT, *backward]) & (shown[:-2] == 0) & (shown[2:] == 0)
    shown[1:-1][between & (np.diff(edges_ns)[1:-1] < _BRIDGED_NS)] = 0
    changes = np.flatnonzero(np.diff(shown, prepend=ABSENT - 1))
    stretches: Rows = np.column_stack([edges_ns[changes], edges_ns[np.append(changes[1:], len(shown))], shown[changes]])
    return stretches.compress(stretches[:, 2] != ABSENT, axis=0)
