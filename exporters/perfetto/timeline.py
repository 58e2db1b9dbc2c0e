"""Sort drawings on disk, and write them as Chrome's JSON trace events, which Perfetto reads."""

import itertools
import operator
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

import msgspec

from gputrace.timeline_lanes import Lanes

from .slices import Drawing, Process, Role, Slice, Track, quoted

FORMAT_VERSION = 1

_SCHEMA = """
    create table slice (track, start, end, family, batch, fields, parts);
    create unique index one_copy on slice (batch, track) where batch is not null;
    create table member (batch, fields);
    create index by_batch on member (batch);
    create table step (track, time, change);
"""
# A batch's own record has arguments, which its members' copies lack, and wins whenever it arrives.
_ADD_SLICE = """
    insert into slice values (?, ?, ?, ?, ?, ?, ?) on conflict (batch, track) where batch is not null
    do update set fields = excluded.fields where instr(excluded.fields, '"args":')
"""
_decode_parts = msgspec.json.Decoder(list[tuple[str, int, int | None]]).decode


def _micros(ns: int) -> str:
    return f"{ns // 1000}.{ns % 1000:03}"


def _process_name(process: Process) -> str:
    service, host, pid, instance = process
    name = " on ".join(str(part) for part in (service, host) if part) or "process"
    return f"{name} ({instance})" if instance and pid is None else name


def _process_ids(processes: Sequence[Process]) -> dict[Process, int]:
    """An id for each process: its real one, except where there is none or two hosts share one."""
    ids: dict[Process, int] = {}
    taken: set[int] = set()
    spare = itertools.count(1 << 23)  # above any that Linux gives out
    for process in processes:
        pid = process[2]
        ids[process] = pid if type(pid) is int and 0 < pid < 1 << 23 and pid not in taken else next(spare)
        taken.add(ids[process])
    return ids


class TimelineWriter:
    """A writer of one timeline. Records come in no order, so they wait in a temporary database to be sorted."""

    def __init__(self) -> None:
        self._origin_ns: int | None = None
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self._span_lane_ids = itertools.count(1)
        self._thread_ids: Iterator[int] = itertools.count(1)

    def add(self, drawings: Sequence[Drawing]) -> None:
        slices = [piece for drawing in drawings for piece in drawing.slices]
        with self._database as database:
            database.executemany(_ADD_SLICE, slices)
            database.executemany("insert into member values (?, ?)", (m for d in drawings for m in d.members))
            database.executemany("insert into step values (?, ?, ?)", (s for d in drawings for s in d.steps))
        starts = [piece.start_ns for piece in slices] + ([] if self._origin_ns is None else [self._origin_ns])
        self._origin_ns = min(starts, default=None)

    def close(self) -> None:
        self._database.close()

    def json(self, tracks: Mapping[Track, int]) -> Iterator[str]:
        """The file, in pieces."""
        about = f'"gputrace_timeline":{FORMAT_VERSION},"start_unix_ns":"{self._origin_ns or 0}"'
        yield f'{{"otherData":{{{about}}},"displayTimeUnit":"ns","traceEvents":['
        separator = "\n"
        for event in self._events({number: track for track, number in tracks.items()}):
            yield f"{separator}{{{event}}}"
            separator = ",\n"
        yield "\n]}\n"

    def _events(self, tracks: Mapping[int, Track]) -> Iterator[str]:
        pids = _process_ids(sorted({track.process for track in tracks.values()}, key=repr))
        # Perfetto takes a thread that has a process's id for that process's main thread.
        self._thread_ids = itertools.filterfalse(set(pids.values()).__contains__, self._thread_ids)
        for process, pid in pids.items():
            name = _process_name(process) + ("" if process[2] in (pid, None) else f" (pid {process[2]})")
            yield f'"ph":"M","name":"process_name","pid":{pid},"args":{{"name":{quoted(name)}}}'
        # Microseconds since 1970 do not fit a double, so times count from the recording's start.
        origin = {"origin": self._origin_ns or 0}
        in_order = sorted(tracks, key=lambda number: (get_args(Role).index(tracks[number].role), tracks[number].name))
        ranks = {number: rank for rank, number in enumerate(in_order)}
        self._database.create_function("track_rank", 1, ranks.__getitem__, deterministic=True)
        slices = self._database.execute(
            "select track, start - :origin, end - :origin, family, batch, fields, parts from slice"
            " order by track_rank(track), start, end desc",
            origin,
        )
        drawers = {"span": self._spans, "batch size": self._batch_sizes, "loss": self._instants}
        for number, rows in itertools.groupby(slices, operator.itemgetter(0)):
            track = tracks[number]
            draw = drawers.get(track.role, self._threads)
            yield from draw(track, pids[track.process], map(Slice._make, rows))
        steps = self._database.execute(
            "select track, time - :origin, sum(change) from step group by track, time order by track, time", origin
        )
        for number, rows in itertools.groupby(steps, operator.itemgetter(0)):
            track, depth = tracks[number], 0.0
            head = f'"ph":"C","pid":{pids[track.process]},"name":{quoted(track.name)}'
            for _, time_ns, change in rows:
                depth += change
                yield f'{head},"ts":{_micros(time_ns)},"args":{{"queue depth":{abs(round(depth, 3)):.12g}}}'

    def _threads(self, track: Track, pid: int, slices: Iterator[Slice]) -> Iterator[str]:
        """The events of an executor or a stream. Perfetto drops a slice that partly overlaps, so that gets a lane."""
        lanes = Lanes()
        places: list[str] = []
        for _, start_ns, end_ns, family, batch, fields, _ in slices:
            lane, _ = lanes.place(start_ns, end_ns, family)
            if lane == len(places):
                places.append(f'"pid":{pid},"tid":{next(self._thread_ids)}')
                name = f"{track.name} ({lane + 1})" if lane else track.name
                yield f'"ph":"M","name":"thread_name",{places[lane]},"args":{{"name":{quoted(name)}}}'
            head, duration_ns = f'"ph":"X",{places[lane]}', end_ns - start_ns
            yield f'{head},"ts":{_micros(start_ns)},"dur":{_micros(duration_ns)},{fields}'
            if batch and track.role == "executor":
                # A slice takes part in one flow, so each member's ends on a marker of its own.
                # Markers at one instant would be stacked, so they stand a nanosecond apart.
                markers = self._database.execute("select fields from member where batch = ?", (batch,))
                for number, (marker,) in enumerate(markers, 1):
                    yield f'{head},"ts":{_micros(start_ns + number % max(1, duration_ns))},"dur":0,{marker}'

    def _spans(self, track: Track, pid: int, slices: Iterator[Slice]) -> Iterator[str]:
        """Whole tasks or groups of one name, as asynchronous slices, which Perfetto stacks in one row."""
        lanes = Lanes()
        places: list[str] = []
        for _, start_ns, end_ns, _, _, fields, parts in slices:
            lane, _ = lanes.place(start_ns, end_ns + 1)
            if lane == len(places):
                places.append(f'"pid":{pid},"id2":{{"local":"{next(self._span_lane_ids):#x}"}}')
            place, category = places[lane], fields[: fields.index(",")]
            yield f'"ph":"b",{place},"ts":{_micros(start_ns)},{fields}'
            for name, offset_ns, duration_ns in _decode_parts(parts or "[]"):
                part = f'{place},{category},"name":{quoted(name)}'
                at_ns = min(max(start_ns, start_ns + offset_ns), end_ns)
                yield f'"ph":"{"n" if duration_ns is None else "b"}",{part},"ts":{_micros(at_ns)}'
                if duration_ns is not None:
                    yield f'"ph":"e",{part},"ts":{_micros(min(at_ns + max(0, duration_ns), end_ns))}'
            yield f'"ph":"e",{place},{category},"name":{quoted(track.name)},"ts":{_micros(end_ns)}'

    def _batch_sizes(self, track: Track, pid: int, iterations: Iterator[Slice]) -> Iterator[str]:
        """A counter of the tasks in the latest iteration. It falls to 0 only in a pause that is longer than that."""

        def event(time_ns: int, size: str) -> str:
            return f'{head},"ts":{_micros(time_ns)},"args":{{"batch size":{size}}}'

        head = f'"ph":"C","pid":{pid},"name":{quoted(track.name)}'
        shown, reach_ns, length_ns = None, 0, 0
        for _, start_ns, end_ns, _, _, size, _ in iterations:
            if shown is not None and start_ns > reach_ns + length_ns:
                yield event(reach_ns, shown := "0")
            if size != shown:
                yield event(start_ns, shown := size)
            reach_ns, length_ns = max(reach_ns, end_ns), end_ns - start_ns
        yield event(reach_ns, "0")

    def _instants(self, track: Track, pid: int, slices: Iterator[Slice]) -> Iterator[str]:
        return (f'"ph":"i","s":"p","pid":{pid},"ts":{_micros(piece.start_ns)},{piece.fields}' for piece in slices)
