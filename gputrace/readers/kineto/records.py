"""A PyTorch profiler (Kineto) trace: each kernel and copy is a task, from its launch to its end on the stream."""

import re
from array import array
from collections.abc import Iterable, Iterator
from sys import intern
from typing import NamedTuple

import numpy as np

from gputrace.readers.context import ReadContext
from gputrace.readers.files import File
from gputrace.readers.json_scanner import valid_text
from gputrace.readers.kineto.events import ABSENT, Events, Rows, read_events, rows
from gputrace.readers.validation import LATEST_NS, LONGEST_NS, derive_ids
from gputrace.schema.record import Attributes, AttributeValue, Record

_MARKER = re.compile(
    r'"(?:deviceProperties|baseTimeNanoseconds)"\s*:'
    r'|"cat"\s*:\s*"(?:cpu_op|user_annotation|cuda_runtime|cuda_driver|kernel|gpu_mem\w+|Kernel|Runtime|Operator|Trace)"'
)
_CHUNK = 2000
_LONGEST_NAME = 500
_STEP_NUMBER = re.compile(r"(?<=^ProfilerStep)#\d+$")
_DECORATION = re.compile(r"^void |\(anonymous namespace\)::")
_UNLABELLED = "(no label)"


class Ranges(NamedTuple):
    """The nested host ranges of all threads. `table` has the rows start, end, name and parent."""

    table: Rows
    threads: dict[int, slice]

    @classmethod
    def of(cls, by_thread: "dict[int, array[int]]") -> "Ranges":
        tables, threads, count = [np.empty((0, 4), dtype=np.int64)], {}, 0
        for thread, column in by_thread.items():
            table = rows(column, 3)
            table = table[np.lexsort((-table[:, 1], table[:, 0]))]
            ends, parents = table[:, 1].tolist(), np.empty(len(table), dtype=np.int64)
            around: list[int] = []
            for at, end_ns in enumerate(ends):
                while around and ends[around[-1]] < end_ns:
                    around.pop()
                parents[at] = around[-1] + count if around else ABSENT
                around.append(at)
            tables.append(np.column_stack([table, parents]))
            threads[thread], count = slice(count, count + len(table)), count + len(table)
        return cls(np.concatenate(tables), threads)

    def innermost(self, threads: Rows, times_ns: Rows) -> Rows:
        """The row of the range around each instant, on its own thread."""
        found = np.full(len(times_ns), ABSENT)
        for thread, part in self.threads.items():
            mine = np.flatnonzero(threads == thread)
            begun = self.table[part, 0].searchsorted(times_ns[mine], side="right")
            found[mine] = np.where(begun > 0, begun - 1 + part.start, ABSENT)
        climbing = np.flatnonzero(found != ABSENT)
        while len(climbing := climbing[self.table[found[climbing], 1] <= times_ns[climbing]]):
            found[climbing] = self.table[found[climbing], 3]
            climbing = climbing[found[climbing] != ABSENT]
        return found


def detect(head: str) -> re.Match[str] | None:
    return _MARKER.search(head) if head.startswith(("{", "[")) else None


def read(files: list[File], context: ReadContext) -> Iterator[list[Record]]:
    return context.read_each(files, lambda text: _read_file(text, context))


def _read_file(text: Iterable[str], context: ReadContext) -> Iterator[list[Record]]:
    events = read_events(text, context)
    if events.work:
        context.found += 1
        context.note(
            "In a profiler trace each kernel or copy is a task: queue is its delay after the launch call, "
            "and it is labelled by the annotation and the operator around that call."
        )
        yield from _Trace(events, context).records()
    elif events.operators or events.annotations:
        context.problem = (
            "this profiler trace is CPU-only: it has no kernels or copies. "
            "Record with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], on a GPU"
        )
    elif not context.problem:
        context.problem = "this profiler trace has no kernels or copies"


class _Trace:
    def __init__(self, events: Events, context: ReadContext) -> None:
        self._events = events
        self._context = context
        self._names, self._streams, self._thread_ids = list(events.names), list(events.streams), list(events.threads)
        work = rows(events.work, 7)
        self._work = work = work[np.lexsort((work[:, 1], work[:, 0]))]
        self._launch_ns, self._threads = self._launches(rows(events.calls, 3))
        operators = Ranges.of(events.operators)
        self._operators = np.append(operators.table[:, 2], ABSENT)[operators.innermost(self._threads, self._launch_ns)]
        self._annotations = Ranges.of(events.annotations)
        self._around = self._annotations.innermost(self._threads, self._launch_ns)
        self._resource = self._describe()
        self._seed = repr((events.base_ns, work[0, [0, 1, 3]].tolist(), sorted(self._resource.items())))
        self._groups: dict[int, Record] = {}
        self._short_names: dict[int, str] = {}

    def _launches(self, calls: Rows) -> tuple[Rows, Rows]:
        """When, and on which thread, each piece of work was launched. A runtime call may wrap a driver call."""
        calls = calls[calls[:, 0] != ABSENT]
        calls = np.concatenate([calls[np.lexsort((calls[:, 1], calls[:, 0]))], [[LATEST_NS, ABSENT, ABSENT]]])
        found = calls[calls[:, 0].searchsorted(self._work[:, 3])]
        found[found[:, 0] != self._work[:, 3]] = ABSENT
        return found[:, 1], found[:, 2]

    def _describe(self) -> Attributes:
        events, resource = self._events, dict[str, AttributeValue]({"service.name": "pytorch"})
        if events.host:
            resource["host.name"] = events.host
        if events.rank is not None:
            resource["service.instance.id"] = f"rank {events.rank}"
        if pids := [int(pid) for pid, _ in events.threads if pid.isdecimal() and len(pid) < 19]:
            resource["process.pid"] = pids[0]
        return self._context.resource(resource)

    def records(self) -> Iterator[list[Record]]:
        covered: dict[int, int] = {}
        for at in range(0, len(self._work), _CHUNK):
            part = slice(at, at + _CHUNK)
            columns = self._launch_ns, self._threads, self._operators, self._around
            tasks = []
            for number, row in enumerate(np.column_stack([self._work[part], *(c[part] for c in columns)]).tolist(), at):
                if task := self._task(number, row, covered):
                    tasks.append(task)
            yield tasks
        # Inner groups come later in the table, so this hands each one's end outwards.
        for at in sorted(self._groups, reverse=True):
            if outer := self._groups.get(int(self._annotations.table[at, 3])):
                outer.end_ns = max(outer.end_ns, self._groups[at].end_ns)
        yield list(self._groups.values())

    def _task(self, number: int, row: list[int], covered: dict[int, int]) -> Record | None:
        began, length, lane, correlation, name, category, size, launched, thread, operator, annotation = row
        base_ns, queued = self._events.base_ns, ABSENT < launched <= began
        if base_ns + began + length > LATEST_NS or length + (began - launched if queued else 0) > LONGEST_NS:
            self._context.skip()
            return None
        device, stream = (intern(valid_text(label)) for label in self._streams[lane])
        device = intern(f"cuda:{device}")  # PyTorch's name on ROCm too
        attributes: dict[str, AttributeValue] = {
            "kineto.name": intern(self._names[name][:_LONGEST_NAME]),
            "kineto.category": self._names[category],
        }
        if size != ABSENT:
            attributes["kineto.bytes"] = size
        # Kernels of one stream may overlap, and an instant must be counted once.
        share_ns = max(0, began + length - max(began, covered.get(lane, 0)))
        covered[lane] = max(covered.get(lane, 0), began + length)
        trace_id, span_id = derive_ids(self._seed, "task", number)
        group = self._group(annotation)
        operator_name = None if operator == ABSENT else self._names[operator]
        tid = self._thread_ids[thread][1] if thread != ABSENT else ""
        task = Record(
            trace_id=group.trace_id if group else trace_id,
            span_id=span_id,
            parent_span_id=group.span_id if group else None,
            start_ns=base_ns + (launched if queued else began),
            end_ns=base_ns + began + length,
            resource=self._resource,
            model=group.model if group else operator_name or _UNLABELLED,
            action=operator_name if group and operator_name else self._short_name(name),
            action_id=None if correlation == ABSENT else str(correlation),
            executor=intern(f"{device} stream {stream}"),
            holds_executor=True,
            thread_id=int(tid) if tid.isdecimal() and len(tid) < 19 else None,
            result="unknown",
            weight=1.0,
            queue_ns=began - launched if queued else None,
            exec_ns=length,
            gpu_ns=length,
            gpu_share_ns=share_ns,
            device=device,
            stream=stream,
            attributes=attributes,
        )
        if group:
            group.end_ns = max(group.end_ns, task.end_ns)
        return task

    def _group(self, innermost: int) -> Record | None:
        """The record of an annotation, made along with those around it when its first task is met."""
        table, missing, at = self._annotations.table, [], innermost
        while at != ABSENT and at not in self._groups:
            missing.append(at)
            at = int(table[at, 3])
        for at in reversed(missing):
            start_ns, end_ns, name, parent = table[at].tolist()
            trace_id, span_id = derive_ids(self._seed, "group", at)
            outer, step = self._groups.get(parent), _STEP_NUMBER.search(self._names[name])
            self._groups[at] = Record(
                trace_id=outer.trace_id if outer else trace_id,
                span_id=span_id,
                parent_span_id=outer.span_id if outer else None,
                start_ns=min(self._events.base_ns + start_ns, LATEST_NS),
                end_ns=min(self._events.base_ns + end_ns, LATEST_NS),
                resource=self._resource,
                kind="group",
                model="ProfilerStep" if step else self._names[name],
                action_id=step[0][1:] if step else None,
                result="unknown",
            )
        return self._groups.get(innermost)

    def _short_name(self, name: int) -> str:
        """A kernel's name without its template and function arguments."""
        if name not in self._short_names:
            full = self._names[name]
            short = re.split(r"<|(?<! )\(", _DECORATION.sub("", full), maxsplit=1)[0]
            self._short_names[name] = (short or full)[:_LONGEST_NAME]
        return self._short_names[name]
