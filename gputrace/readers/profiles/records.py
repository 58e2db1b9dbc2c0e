"""A profiled process as records: each kernel and copy is a task, from its launch to its end on the stream."""

import itertools
import re
from collections.abc import Iterator
from functools import lru_cache
from sys import intern

import numpy as np

from gputrace.readers.context import ReadContext
from gputrace.readers.json_scanner import valid_text
from gputrace.readers.profiles.events import ABSENT, CALL_WIDTH, WORK_WIDTH, Events, launches, rows
from gputrace.readers.profiles.host import host_stretches
from gputrace.readers.profiles.ranges import Ranges
from gputrace.readers.validation import LATEST_NS, LONGEST_NS, derive_ids
from gputrace.schema import kernels
from gputrace.schema.attributes import RANK_KEY
from gputrace.schema.record import Attributes, AttributeValue, Record

_CHUNK = 2000
_LONGEST_NAME = 500
_STEP_NUMBER = re.compile(r"(?<=^ProfilerStep)#\d+$")
_DECORATION = re.compile(r"<unnamed>::|^void |\(anonymous namespace\)::")
_UNLABELLED = "(no label)"
# NCCL and its AMD relatives, and the all-reduce kernels that vLLM, SGLang and PyTorch bring along.
_COLLECTIVE = re.compile(
    r"(?<![a-z])(?:[nr]ccl|msccl)|cross_device_reduce|(?:one|two)_?shot_?all_?reduce", re.IGNORECASE
)


@lru_cache(maxsize=1024)
def role(category: str, name: str) -> str:
    """Whether a piece of work computes, communicates or copies."""
    if category != "kernel":
        return kernels.COPY
    return kernels.COLLECTIVE if _COLLECTIVE.search(name) else kernels.COMPUTE


def short_name(name: str) -> str:
    """A kernel's name without its template and function arguments."""
    return (re.split(r"<|(?<! )\(", _DECORATION.sub("", name), maxsplit=1)[0] or name)[:_LONGEST_NAME]


def no_kernel_records(subject: str, launch_count: int) -> str:
    return (
        f"{subject} has {launch_count:,} kernel launch{'es' * (launch_count != 1)} but no kernel records: the profiler "
        "dropped them. Look for CUPTI's warnings in the program's output, stop any other profiler, and synchronise "
        "the device before the profile ends"
    )


def records(events: Events, context: ReadContext) -> Iterator[list[Record]]:
    """The records of a process that has work."""
    context.note(
        "In a profiler trace each kernel or copy is a task: queue is its delay after the launch call, "
        "and it is labelled by the annotation and the operator around that call."
    )
    return _Trace(events, context).records()


class _Trace:
    def __init__(self, events: Events, context: ReadContext) -> None:
        self._events = events
        self._context = context
        self._names, self._streams, self._thread_ids = list(events.names), list(events.streams), list(events.threads)
        work = rows(events.work, WORK_WIDTH)
        self._work = work = work[np.lexsort((work[:, 1], work[:, 0]))]
        self._launch_ns, self._threads = launches(work, rows(events.calls, CALL_WIDTH))
        operators = Ranges.of(events.operators)
        self._operators = np.append(operators.table[:, 2], ABSENT)[operators.innermost(self._threads, self._launch_ns)]
        self._annotations = Ranges.of(events.annotations)
        self._around = self._annotations.innermost(self._threads, self._launch_ns)
        self._resource = self._describe()
        # The rank is left out, so that ids are those of exports by releases that did not give it.
        about = sorted(item for item in self._resource.items() if item[0] != RANK_KEY)
        self._seed = repr((events.base_ns, work[0, [0, 1, 3]].tolist(), about))
        self._groups: dict[int, Record] = {}
        self._short_names: dict[int, str] = {}

    def _describe(self) -> Attributes:
        events = self._events
        resource: dict[str, AttributeValue] = {"service.name": events.service}
        if events.host:
            resource["host.name"] = events.host
        if events.rank is not None:
            resource["service.instance.id"] = f"rank {events.rank}"
            resource[RANK_KEY] = events.rank
        elif events.instance:
            resource["service.instance.id"] = events.instance
        if events.pid is not None:
            resource["process.pid"] = events.pid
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
        yield from self._parts()

    def _parts(self) -> Iterator[list[Record]]:
        # A thread that only copies is a loader in the background, whose ranges say nothing of why no kernel runs.
        is_kernel = self._work[:, 5] == self._events.names.get("kernel", ABSENT)
        threads = self._threads[is_kernel if is_kernel.any() else slice(None)]
        stretches, base_ns = enumerate(host_stretches(self._events, threads[threads != ABSENT])), self._events.base_ns
        while chunk := list(itertools.islice(stretches, _CHUNK)):
            yield [
                Record(
                    *derive_ids(self._seed, "part", number),
                    start_ns=base_ns + start_ns,
                    end_ns=base_ns + end_ns,
                    resource=self._resource,
                    kind="part",
                    model=name,
                    action=kind,
                    holds_executor=False,
                    result="unknown",
                    exec_ns=end_ns - start_ns,
                )
                for number, (start_ns, end_ns, kind, name) in chunk
                if base_ns + end_ns <= LATEST_NS and end_ns - start_ns <= LONGEST_NS
            ]

    def _task(self, number: int, row: list[int], covered: dict[int, int]) -> Record | None:
        began, length, lane, correlation, name, category, size, peers, launched, thread, operator, annotation = row
        base_ns, queued = self._events.base_ns, ABSENT < launched <= began
        if base_ns + began + length > LATEST_NS or length + (began - launched if queued else 0) > LONGEST_NS:
            self._context.skip()
            return None
        device, stream = (intern(valid_text(label)) for label in self._streams[lane][:2])
        device = intern(f"cuda:{device}")  # PyTorch's name on ROCm too
        attributes: dict[str, AttributeValue] = {
            "kineto.name": intern(self._names[name][:_LONGEST_NAME]),
            "kineto.category": self._names[category],
            kernels.NAME_KEY: self._short_name(name),
            kernels.ROLE_KEY: role(self._names[category], self._short_name(name)),
        }
        if size != ABSENT:
            attributes["kineto.bytes"] = size
        # Kernels of one stream may overlap, and an instant must be counted once.
        share_ns = max(0, began + length - max(began, covered.get(lane, 0)))
        covered[lane] = max(covered.get(lane, 0), began + length)
        trace_id, span_id = derive_ids(self._seed, "task", number)
        group = self._group(annotation)
        operator_name = None if operator == ABSENT else self._names[operator]
        if operator_name:
            attributes[kernels.OPERATOR_KEY] = operator_name
        if group and group.model:
            attributes[kernels.ANNOTATION_KEY] = group.model
        if peers != ABSENT and attributes[kernels.ROLE_KEY] == kernels.COLLECTIVE:
            attributes[kernels.PROCESS_GROUP_KEY] = self._names[peers]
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
                action_id=step[0][1:] if step else self._events.span_ids.get((start_ns, end_ns, name)),
                result="unknown",
            )
        return self._groups.get(innermost)

    def _short_name(self, name: int) -> str:
        if name not in self._short_names:
            self._short_names[name] = short_name(self._names[name])
        return self._short_names[name]
