"""Gather the rows of an Nsight Systems export into the events of each process."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import zip_longest

from gputrace.readers.context import ReadContext
from gputrace.readers.nsight.database import Database
from gputrace.readers.profiles.events import ABSENT, WORK_WIDTH, Events, rows
from gputrace.readers.profiles.range_kinds import call_kind, is_launch
from gputrace.schema import nvtx

KERNELS, CALLS, RANGES = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_RUNTIME", "NVTX_EVENTS"
_COPIES, _MEMSETS, _GRAPHS = (f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("MEMCPY", "MEMSET", "GRAPH_TRACE"))
_WORK_COLUMNS = "start end deviceId streamId correlationId globalPid bytes"

# A global id packs a machine, a pid and a thread id, of which the last two have 24 bits each.
_ID_BITS, _ID_MASK = 24, (1 << 24) - 1
_LATEST_NS, _EARLIEST_NS = 2**60, -86_400 * 10**9
_MOST_PROCESSES = 16_384
_PUSHED_RANGE, _STARTED_RANGE, _NEW_DOMAIN = 59, 60, 75

# Copies are named as PyTorch's profiler names them, by the numbers of Nsight's ENUM tables.
_DIRECTIONS = dict(enumerate(("HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"), 1))
_DIRECTIONS |= {11: "HtoD", 12: "DtoH", 13: "DtoD"}
_MEMORIES = dict(enumerate(("Pageable", "Pinned", "Device", "Array", "Managed", "Device Static", "Managed Static")))

_API_VERSION = re.compile(r"(?:_v\d+|_pt[sd][sz])+$")
_PYTORCH_DETAILS = re.compile(r", (?:(seq|stashed seq)|op_id|sizes|input_op_ids) = ")
_OPERATOR = re.compile(r"_?[a-z][a-z0-9_]*::|record_param_comms$|\w+(?:_|Backward\d*)$")
_NCCL_CALL = re.compile(r"nccl(?:(Group)|[A-Z])")

_Exec = tuple[int, int, str, int | None]  # the start, end, label and payload of a range of gputrace's


class Export:
    """One export. `processes` has those that gave a device work, by their global id."""

    def __init__(self, database: Database, context: ReadContext) -> None:
        self.processes: dict[int, Events] = defaultdict(lambda: Events(service="nsight"))
        self.launch_count = 0
        self._database, self._context = database, context
        # Times count from the session's start, and what was under way by then has a negative one.
        earliest_ns = min(database.least(table, "start") for table in (KERNELS, _COPIES, _MEMSETS, CALLS, RANGES))
        self._shift_ns = 1 - max(earliest_ns, _EARLIEST_NS) if earliest_ns < 0 else 0
        for category, name, row in self._work():
            self._add_work(category, name, *row)
        self._add_calls()
        self._add_ranges()
        self._describe()

    def _work(self) -> Iterator[tuple[str, str, list[int | None]]]:
        database = self._database
        names = database.strings(KERNELS, "demangledName") | database.strings(KERNELS, "shortName")
        for *row, full, short in database.select(KERNELS, f"{_WORK_COLUMNS} demangledName shortName"):
            yield "kernel", names.get(full) or names.get(short) or "(unnamed kernel)", row
        for *row, direction, source, target in database.select(_COPIES, f"{_WORK_COLUMNS} copyKind srcKind dstKind"):
            name = f"Memcpy {_DIRECTIONS.get(direction, '')}".strip()
            known = source in _MEMORIES and target in _MEMORIES
            yield "memcpy", f"{name} ({_MEMORIES[source]} -> {_MEMORIES[target]})" if known else name, row
        for *row, memory in database.select(_MEMSETS, f"{_WORK_COLUMNS} memKind"):
            yield "memset", f"Memset ({_MEMORIES[memory]})" if memory in _MEMORIES else "Memset", row
        for (*row,) in database.select(_GRAPHS, _WORK_COLUMNS):
            self._context.note(
                "Nsight Systems recorded each CUDA graph as one piece of work. "
                "To see its kernels and collectives, profile with --cuda-graph-trace=node."
            )
            yield "kernel", "CUDA graph", row

    def _add_work(self, category: str, name: str, *row: int | None) -> None:
        start, end, device, stream, correlation, global_pid, size = row
        key = (global_pid or 0) >> _ID_BITS
        if not (times := self._times(start, end)) or (
            key not in self.processes and len(self.processes) >= _MOST_PROCESSES
        ):
            self._context.skip()
            return
        events = self.processes[key]
        lane = events.streams[str(device or 0), str(stream or 0), ""]
        names = events.name(name), events.names[category]
        events.work.extend((times[0], times[1] - times[0], lane, _count(correlation), *names, _count(size), ABSENT))

    def _add_calls(self) -> None:
        names = self._database.strings(CALLS, "nameId")
        names = {key: _API_VERSION.sub("", (name or "")[:100]) for key, name in names.items()}
        holding = {key for key, name in names.items() if call_kind(name)}
        launching = {key for key, name in names.items() if is_launch(name)}
        for start, end, global_tid, correlation, name in self._database.select(
            CALLS, "start end globalTid correlationId nameId"
        ):
            self.launch_count += name in launching
            if (place := self._thread(global_tid)) and (times := self._times(start, start if end is None else end)):
                events, thread = place
                events.calls.extend((_count(correlation), times[0], thread))
                if name in holding:
                    events.others[thread].extend((*times, events.name(names[name])))

    def _add_ranges(self) -> None:
        names = self._database.strings(RANGES, "textId")
        ends_ns = (int(rows(events.work, WORK_WIDTH)[:, :2].sum(axis=1).max()) for events in self.processes.values())
        last_ns = max(ends_ns, default=0) - self._shift_ns
        ours, suspending = self._our_domains(), defaultdict[int, list[_Exec]](list)
        for start, end, kind, global_tid, name, domain, payload, text in self._database.select(
            RANGES, "start end eventType globalTid textId domainId int64Value", "text"
        ):
            is_ours = kind == _STARTED_RANGE and ((global_tid or 0) >> _ID_BITS, domain) in ours
            # A mark has no end, and nor has a range that was still open when the session stopped.
            times = self._times(start, last_ns if end is None and (is_ours or kind == _PUSHED_RANGE) else end)
            if times and (text := text or names.get(name)) and (place := self._thread(global_tid)):
                if is_ours and text.endswith(nvtx.SUSPENDING):
                    suspending[global_tid].append((*times, text.removesuffix(nvtx.SUSPENDING), payload))
                    continue
                if is_ours:
                    self._add_exec(global_tid, *times, text, payload)
                    continue
                events, thread = place
                details = _PYTORCH_DETAILS.search(text)
                label = text[: details.start()] if details else text
                sort = _sort_of_range(label, by_pytorch=bool(details), has_gradient=bool(details and details[1]))
                getattr(events, sort)[thread].extend((*times, events.name(label)))
        for global_tid, found in suspending.items():
            for each in _apart(found):
                self._add_exec(global_tid, *each)

    def _our_domains(self) -> set[tuple[int, int | None]]:
        """The processes that gputrace traced too, each with the number of its domain there."""
        if "eventType" not in self._database.columns(RANGES):
            return set()
        domains = self._database.select(RANGES, "globalTid domainId", "text", f"eventType = {_NEW_DOMAIN}")
        return {((tid or 0) >> _ID_BITS, domain) for tid, domain, text in domains if text == nvtx.DOMAIN}

    def _add_exec(self, global_tid: int, start: int, end: int, label: str, payload: int | None) -> None:
        if place := self._thread(global_tid):
            events, thread = place
            events.annotations[thread].extend(key := (start, end, events.name(label)))
            if payload is not None:
                events.span_ids[key] = nvtx.span_id_of(payload)

    def _describe(self) -> None:
        database = self._database
        [base_ns] = next(database.select("TARGET_INFO_SESSION_START_TIME", "utcEpochNs"), [None])
        if not base_ns and self.processes:
            self._context.note("An Nsight Systems export has no wall clock, so it is dated 1970. Durations are exact.")
        host = next(
            (
                value
                for name, value in database.select("TARGET_INFO_SYSTEM_ENV", "", "name value")
                if name == "Hostname"
            ),
            None,
        )
        ranks = {
            (global_tid or 0) >> _ID_BITS: rank for global_tid, rank in database.select("MPI_RANKS", "globalTid rank")
        }
        for key, events in self.processes.items():
            events.base_ns, events.host = max(0, (base_ns or 0) - self._shift_ns), host or None
            events.pid = key & _ID_MASK or None
            events.rank = None if _count(ranks.get(key)) == ABSENT else ranks[key]

    def _times(self, start: int | None, end: int | None) -> tuple[int, int] | None:
        if start is None or end is None or not -self._shift_ns <= start <= end < _LATEST_NS:
            return None
        return start + self._shift_ns, end + self._shift_ns

    def _thread(self, global_tid: int | None) -> tuple[Events, int] | None:
        """The process of a thread, if it has work, and the thread's number in it."""
        if global_tid is None or not (events := self.processes.get(global_tid >> _ID_BITS) or self.processes.get(0)):
            return None
        return events, events.threads[str(global_tid >> _ID_BITS & _ID_MASK), str(global_tid & _ID_MASK)]


def _apart(execs: list[_Exec]) -> Iterator[_Exec]:
    """The suspending execs of a thread that overlap no other. Of two that do, either may have launched a kernel."""
    execs, reach = sorted(execs, key=lambda each: each[:2]), 0
    for each, following in zip_longest(execs, execs[1:]):
        if each[0] >= reach and (following is None or following[0] >= each[1]):
            yield each
        reach = max(reach, each[1])


def _count(value: int | None) -> int:
    return ABSENT if value is None or value < 0 else value


@lru_cache(maxsize=4096)
def _sort_of_range(label: str, *, by_pytorch: bool, has_gradient: bool) -> str:
    """The field of `Events` for an NVTX range. PyTorch emits operators and annotations in the same form."""
    if call := _NCCL_CALL.match(label):
        return "others" if call[1] else "operators"  # `ncclGroupEnd` launches everything, and says nothing of it
    is_operator = has_gradient or (_OPERATOR.match(label) if by_pytorch else label.startswith("aten::"))
    return "operators" if is_operator else "annotations"
