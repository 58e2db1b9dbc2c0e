"""Lay out the tracks of the HTML timeline: units and generations, then executors, then streams."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gputrace.analysis.intervals import split_by
from gputrace.analysis.table.table import ABSENT, KINDS, STEP, TASK, Ints, Table
from gputrace.readers.files import natural_order
from gputrace.timeline_lanes import Lanes

from .names import Names

_MOST_LEVELS = 32


def _track(name: str, phase: str, ids: Ints, starts: Ints, ends: Ints, families: Ints) -> dict[str, Any]:
    """A track, with its bars in order and how far down each is. A bar lies under one of its family that contains it."""
    order, lanes = np.lexsort((-ends, starts)), Lanes()
    bars = zip(starts[order].tolist(), ends[order].tolist(), families[order].tolist(), strict=True)
    places = [lanes.place(start, end, None if family == ABSENT else family) for start, end, family in bars]
    level_of = {place: min(level, _MOST_LEVELS - 1) for level, place in enumerate(sorted(set(places)))}
    return {"name": name, "phase": phase, "bars": ids[order].tolist(), "levels": [level_of[each] for each in places]}


def _of_rank(rank: int, name: str) -> str:
    return name if rank == ABSENT else f"rank {rank} {name}"


def _ranks(table: Table, rows: Ints) -> Ints:
    """The rows' ranks, where there are several to tell apart."""
    ranks = table.rank[rows].astype(np.int64)
    return ranks if len(np.unique(ranks)) > 1 else np.full(len(rows), ABSENT)


def _whole_tracks(table: Table, rows: Ints) -> Iterator[dict[str, Any]]:
    """Tracks whose bars are whole spans, known by their rows."""
    for kind, at in split_by(table.kind[rows]):
        name = "generations" if kind == TASK else f"{KINDS[kind]}s"
        for rank, within in split_by(_ranks(table, rows[at])):
            own = rows[at][within]
            families = np.zeros(len(own), int) if kind == STEP else np.full(len(own), ABSENT)
            yield _track(_of_rank(rank, name), "total", own, table.start_ns[own], table.end_ns(own), families)


def _work_tracks(table: Table, execs: Ints, phase: str, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Tracks whose bars are known by their positions in `execs`."""
    codes = (table.executor if phase == "exec" else table.stream)[execs].astype(np.int64)
    codes = np.where(codes == ABSENT, -2 - _ranks(table, execs), codes)  # work in no place has a track for each rank
    starts, ends = table.interval_ns(phase, execs)
    nests = table.holds_executor[execs] & (table.thread[execs] != ABSENT)
    families = np.where(nests, table.thread[execs], ABSENT) if phase == "exec" else np.zeros(len(execs), int)
    measured = np.flatnonzero(table.phase_ns[phase][execs] >= 0)
    for code, at in split_by(codes[measured]):
        bars = measured[at]
        name = names[code] if code >= 0 else _of_rank(-2 - code, "host" if phase == "exec" else "device")
        yield _track(name, phase, bars, starts[bars], ends[bars], families[bars])


def tracks(table: Table, names: Names, wholes: Ints, execs: Ints) -> list[dict[str, Any]]:
    executors = sorted(_work_tracks(table, execs, "exec", names.executors), key=lambda t: natural_order(t["name"]))
    taken = {track["name"] for track in executors}  # in a profiler's trace the executors are the streams
    streams = [track for track in _work_tracks(table, execs, "gpu", names.streams) if track["name"] not in taken]
    found = [
        *list(_whole_tracks(table, wholes))[::-1],
        *executors,
        *sorted(streams, key=lambda t: natural_order(t["name"])),
    ]

    def rank(track: dict[str, Any]) -> int:
        row = track["bars"][0] if track["phase"] == "total" else execs[track["bars"][0]]
        return int(table.rank[row]) if track["name"].startswith("rank ") else ABSENT

    return sorted(found, key=rank)
