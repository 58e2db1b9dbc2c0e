"""What a record looks like on a Perfetto timeline: which slices, on which tracks, joined by which flow."""

import functools
import re
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from gputrace.schema.attributes import ATTRIBUTES
from gputrace.schema.record import Record

# Perfetto leaves \u escapes undecoded, and cannot find the end of a string whose last character is a backslash.
_AWKWARD = re.compile(r"[\x00-\x1f]|\\\Z")
_CONTROL_PICTURES = 0x2400
_FIELDS = ("trace_id", "span_id", "parent_span_id", *(attribute.field for attribute in ATTRIBUTES), "error_message")
_SHOWN_ELSEWHERE = ("kind", "holds_executor", "thread_id")
_FOR_PROGRAMS = ("token_gaps", "iteration_periods")
_ARGUMENTS = tuple(field for field in _FIELDS if field not in _SHOWN_ELSEWHERE + _FOR_PROGRAMS)

_PROCESS_KEYS = ("service.name", "host.name", "process.pid", "service.instance.id")

SHARED_QUEUES = ("Shared queues", None, None, None)

Process: TypeAlias = tuple[object, ...]  # the values of _PROCESS_KEYS
# In the order in which they are listed.
Role: TypeAlias = Literal["span", "executor", "stream", "batch size", "queue", "loss"]


class Track(NamedTuple):
    process: Process
    role: Role
    name: str


class Slice(NamedTuple):
    """An interval on a track. It may be drawn inside a longer one that has the same `family`."""

    track: int
    start_ns: int
    end_ns: int
    family: str | None
    batch: str | None  # the members of a batch all draw it, and one copy is kept
    fields: str  # the JSON members that do not depend on where it is placed; on a counter, its value
    parts: str | None = None  # on a span, a JSON list of [name, offset, duration], with no duration for a mark


class Drawing(NamedTuple):
    slices: list[Slice]
    members: list[tuple[str, str]]  # a batch, and the fields of this task's marker in it
    steps: list[tuple[int, int, float]]  # a queue's track, a time, and the change in its depth


def _visible(match: re.Match[str]) -> str:
    return "\\ " if match[0] == "\\" else chr(_CONTROL_PICTURES + ord(match[0]))


def _readable(value: object) -> object:
    if isinstance(value, str):
        return value if value.isprintable() and value[-1:] != "\\" else _AWKWARD.sub(_visible, value)
    return [_readable(item) for item in value] if isinstance(value, tuple) else value


@functools.lru_cache(maxsize=4096)
def quoted(text: str) -> str:
    """A JSON string that Perfetto reads back."""
    return msgspec.json.encode(_readable(text)).decode()


def _arguments(record: Record) -> str:
    shown: dict[str, Any] = {
        field: _readable(value) for field in _ARGUMENTS if (value := getattr(record, field)) is not None
    }
    if record.attributes:
        shown["attributes"] = {_readable(key): _readable(value) for key, value in record.attributes.items()}
    if after := [link.span_id for link in record.links if link.relation == "after"]:
        shown["after"] = after
    return f',"args":{msgspec.json.encode(shown).decode()}'


def _fields(category: str, name: str, flow: int = 0, *, arrives: bool = False, leaves: bool = False) -> str:
    text = f'"cat":"{category}","name":{quoted(name)}'
    if arrives or leaves:
        text += f',"bind_id":"{flow:#x}"' + ',"flow_in":true' * arrives + ',"flow_out":true' * leaves
    return text


def _generation_parts(record: Record, offset_ns: int, exec_ns: int) -> list[tuple[str, int, int]]:
    if record.first_token_ns is None:
        return [("iterations" if record.output_tokens is None else "prefill", offset_ns, exec_ns)]
    prefill_ns = max(0, min(record.first_token_ns - offset_ns, exec_ns))
    parts = ("prefill", offset_ns, prefill_ns), ("decode", offset_ns + prefill_ns, exec_ns - prefill_ns)
    return [part for part in parts if part[2] > 0]


def _parts(record: Record) -> str:
    """The phases that no other track shows, and the marks."""
    parts: list[tuple[str, int, int | None]] = []
    if record.queue_ns is not None:
        parts.append(("queue", 0, record.queue_ns))
    if record.prepare_ns:
        parts.append(("prepare", record.queue_ns or 0, record.prepare_ns))
    if record.iterations and record.exec_ns:
        parts += _generation_parts(record, record.exec_start_ns - record.start_ns, record.exec_ns)
    if record.async_ns:
        parts.append(("async", record.total_ns - record.async_ns, record.async_ns))
    if record.first_token_ns is not None:
        parts.append(("first token", record.first_token_ns, None))
    parts += [(mark.name, mark.time_ns - record.start_ns, None) for mark in record.marks]
    return msgspec.json.encode(parts).decode()


def _batch_of(record: Record) -> str | None:
    if record.kind == "batch":
        return record.span_id
    return next((link.span_id for link in record.links if link.relation == "batch"), None)


class Slicer:
    """Turns records into drawings, and numbers the tracks and flows that they use."""

    def __init__(self) -> None:
        self.tracks: dict[Track, int] = {}
        self._flow = 0

    def draw(self, record: Record) -> Drawing:
        drawing = Drawing([], [], [])
        process = tuple(map(record.resource.get, _PROCESS_KEYS))
        if record.kind == "loss":
            fields = _fields("loss", f"{record.dropped} tasks lost") + _arguments(record)
            drawing.slices.append(self._span(Track(process, "loss", ""), record, fields))
        elif record.kind == "open":
            if record.stuck_on:
                fields = _fields("open", f"{record.name} (stuck)") + _arguments(record)
                drawing.slices.append(self._span(Track(process, "span", "Stuck work"), record, fields))
        elif record.kind in ("group", "request", "step", "remainder"):
            name = f"{record.name} ({record.kind})"
            fields = _fields(record.kind, name) + _arguments(record)
            drawing.slices.append(self._span(Track(process, "span", name), record, fields))
        elif record.iterations and not record.holds_executor and record.gpu_ns is None:
            # Only its iterations ran on the executor, each for many generations at once.
            fields = _fields("task", record.name) + _arguments(record)
            drawing.slices.append(self._span(Track(process, "span", record.name), record, fields))
            self._draw_depth(record, process, drawing)
        elif record.kind not in ("phase", "device"):
            self._draw_work(record, process, drawing)
            self._draw_depth(record, process, drawing)
        return drawing

    def _number(self, track: Track) -> int:
        return self.tracks.setdefault(track, len(self.tracks))

    def _span(self, track: Track, record: Record, fields: str) -> Slice:
        end_ns = max(record.start_ns, record.end_ns)
        return Slice(self._number(track), record.start_ns, end_ns, None, None, fields, _parts(record))

    def _draw_work(self, record: Record, process: Process, drawing: Drawing) -> None:
        self._flow += 1
        name, flow, batch = record.name, self._flow, _batch_of(record)
        ran, member = record.exec_ns is not None, batch is not None and record.kind == "task"
        arguments = _arguments(record)
        only_exec = ran and record.exec_ns == record.total_ns and record.queue_ns is None and not record.marks
        is_generation = bool(record.iterations or record.output_tokens)
        has_span = record.kind == "task" and (member or not only_exec or is_generation)
        # With no wait there is no arrow to draw, and Perfetto would meet the flow's end before its start.
        waited = ran and has_span and record.exec_start_ns > record.start_ns
        if has_span:
            fields = _fields("task", name, flow, leaves=waited) + arguments
            drawing.slices.append(self._span(Track(process, "span", name), record, fields))
            arguments = "" if member else f',"args":{{"span_id":"{record.span_id}"}}'
        if record.exec_ns is None:
            return
        if batch is not None:
            if member:
                drawing.members.append((batch, _fields("member", name, flow, arrives=waited)))
            name = f"{name} ×{record.batch_size or '?'}"
            flow = int(batch, 16) | 1 << 63  # the same in every copy, and never a task's
        start_ns = record.exec_start_ns
        # Only calls on one thread nest. Coroutines, or a server's instances, can contain each other by chance.
        family = str(record.thread_id) if record.holds_executor and record.thread_id is not None else None
        unnamed = "host" if record.kind == "part" else "unnamed executor"
        end_ns, executor = start_ns + max(0, record.exec_ns), record.executor or unnamed
        category = "iteration" if record.kind == "iteration" else "exec"
        if record.kind == "iteration":
            name = f"{name} ×{record.batch_size or '?'}{' (prefill)' * bool(record.prefill_tasks)}"
            counter = self._number(Track(process, "batch size", executor))
            size = str(record.batch_size or 0)
            drawing.slices.append(Slice(counter, start_ns, max(end_ns, record.end_ns), None, None, size))
        track = self._number(Track(process, "executor", executor))
        submitted = record.gpu_ns is not None and record.gpu_wait_ns is not None
        fields = _fields(category, name, flow, arrives=waited and not member, leaves=submitted) + arguments
        drawing.slices.append(Slice(track, start_ns, end_ns, family, batch, fields))
        if record.gpu_ns is not None:
            stream = f"{record.device or 'device'} stream {record.stream or '?'}"
            track = self._number(Track(process, "stream", stream))
            fields = _fields("gpu", name, flow, arrives=submitted)
            # Slices that start together reach Perfetto in any order, so a flow's end is a nanosecond later at least.
            gpu_start_ns = start_ns + max(submitted, record.gpu_wait_ns or 0)
            end_ns = max(gpu_start_ns, start_ns + (record.gpu_wait_ns or 0) + record.gpu_ns)
            drawing.slices.append(Slice(track, gpu_start_ns, end_ns, "stream", batch, fields))

    def _draw_depth(self, record: Record, process: Process, drawing: Drawing) -> None:
        weight = 1.0 if record.weight is None else record.weight
        if record.kind == "task" and record.queue_ns and record.queue_ns > 0 and weight:
            owner = SHARED_QUEUES if "@" in (record.pool or "") else process
            track = self._number(Track(owner, "queue", record.pool or record.executor or "no executor"))
            drawing.steps.append((track, record.start_ns, weight))
            drawing.steps.append((track, record.start_ns + record.queue_ns, -weight))
