"""Stream the events of a PyTorch profiler trace into columns, keeping only what becomes a record."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any

from gputrace.readers.context import ReadContext
from gputrace.readers.json_scanner import Malformed, OverLimit, Scanner
from gputrace.readers.kineto.broken_events import NEXT_EVENT, salvage
from gputrace.readers.profiles.events import ABSENT, LONGEST_LABEL, Events
from gputrace.readers.profiles.range_kinds import call_kind, is_launch, known_kind

# The capitalised categories are those of PyTorch before 1.13.
_WORK = {"kernel": "kernel", "gpu_memcpy": "memcpy", "gpu_memset": "memset"}
_WORK |= {"Kernel": "kernel", "Memcpy": "memcpy", "Memset": "memset"}
_CALLS = ("cuda_runtime", "cuda_driver", "Runtime")
_OPERATORS = ("cpu_op", "Operator")
_USED = frozenset((*_WORK, *_CALLS, *_OPERATORS, "user_annotation", "python_function"))

_ARRAY = re.compile(
    r'"traceEvents"\s*:\s*\[|"(schemaVersion|baseTimeNanoseconds|host_name|rank)"\s*:\s*("[^"\\]*"|\d+(?=\D))'
)
_CONTENT = re.compile(r"[^\s,\ufeff]")
_NEXT_EVENT_OR_END = re.compile(rf'{NEXT_EVENT}|"(?:traceName|baseTimeNanoseconds)"')
# What a tool that merges ranks adds to each pid, as in `[TP01-DP00] 4321` or `4321_rank1`.
_RANK_TAG = re.compile(r"\[[^\]]*\d[^\]]*\]|[\W_]*rank[\W_]{0,2}\d+[\W_]*", re.IGNORECASE)
_LONGEST_EVENT = 16 << 20
_MOST_RANKS = 16_384


@dataclass
class ProfilerTrace:
    """One trace. Its events are kept apart by the tag on their pids, which is empty unless ranks were merged."""

    by_tag: dict[str, Events] = field(default_factory=lambda: defaultdict(Events))
    about: dict[str, str] = field(default_factory=dict)
    launch_count: int = 0  # whole only if there is no work

    def add(self, event: dict[str, Any]) -> None:
        """Add one event. Raises if it is of a kind that we use, and is not well formed."""
        if event.get("ph") != "X" or (category := event.get("cat")) not in _USED:
            return
        name, arguments = str(event.get("name") or "")[:LONGEST_LABEL], event.get("args") or {}
        if category == "python_function" and not _tells_of_host(name):
            return
        tag, pid = _split_pid(_label(event.get("pid")))
        if len(self.by_tag) >= _MOST_RANKS and tag not in self.by_tag:
            raise ValueError("too many ranks")
        events, start_ns, tid = self.by_tag[tag], _nanoseconds(event["ts"]), event.get("tid")
        if category in _WORK:
            length_ns = _nanoseconds(event["dur"])
            stream = events.streams[_label(arguments.get("device", pid)), _label(arguments.get("stream", tid)), pid]
            names = events.name(name), events.names[_WORK[category]]
            details = count(arguments.get("bytes")), _process_group(events, arguments)
            events.work.extend((start_ns, length_ns, stream, count(arguments.get("correlation")), *names, *details))
            return
        thread = events.threads[pid, _label(tid)]
        if category in _CALLS:
            events.calls.extend((count(arguments.get("correlation")), start_ns, thread))
            self.launch_count += not events.work and is_launch(name)
            if "dur" not in event or not _tells_of_host(name):
                return
        row = start_ns, start_ns + _nanoseconds(event["dur"]), events.name(name)
        if category == "user_annotation":
            events.annotations[thread].extend(row)
        else:
            (events.operators if category in _OPERATORS else events.others)[thread].extend(row)


@lru_cache(maxsize=1024)
def _tells_of_host(name: str) -> bool:
    return bool(call_kind(name) or known_kind(name))


@lru_cache(maxsize=256)
def _split_pid(pid: str) -> tuple[str, str]:
    if match := _RANK_TAG.search(pid[:200]):
        return match[0].strip("[] _-:/"), (pid[: match.start()] + pid[match.end() :]).strip()
    return "", pid


def _process_group(events: Events, arguments: dict[str, Any]) -> int:
    """Groups that share no rank may share a name, so their ranks are part of it."""
    if (name := arguments.get("Process Group Name")) in (None, ""):
        return ABSENT
    return events.name(f"{name} {arguments.get('Process Group Ranks') or ''}"[:200].strip())


def _nanoseconds(microseconds: Any) -> int:
    exact = microseconds if isinstance(microseconds, int | Decimal) else Decimal(microseconds)
    if not 0 <= exact < 4 * 10**15:
        raise ValueError("not a time")
    return round(exact * 1000)


def count(value: object) -> int:
    """A whole number that is not negative, however it was saved, or `ABSENT`."""
    if not isinstance(value, int) and (text := _label(value)).isdecimal() and len(text) < 20:
        value = int(text)
    return value if isinstance(value, int) and 0 <= value < 2**63 else ABSENT


def _label(value: object) -> str:
    return str(value)[:LONGEST_LABEL].removesuffix(".0")  # as some tools save a whole number


def read_documents(text: Iterable[str], context: ReadContext) -> Iterator[ProfilerTrace]:
    """The traces in a file, which has several if files were joined end to end."""
    scanner, document = Scanner(text), ProfilerTrace()
    if have_events := bool((first := scanner.find(_CONTENT)) and first[0] == "["):  # as trace viewers also take them
        scanner.at += 1
        _read_array(scanner, document, context)
    while match := scanner.find(_ARRAY):
        scanner.at = match.end()
        # The profiler begins each trace with its version, so a key that comes again belongs to the next trace.
        if have_events and (not match[1] or (match[1] != "rank" and match[1] in document.about)):
            yield document
            document, have_events = ProfilerTrace(), False
        if match[1]:
            document.about.setdefault(match[1], match[2].strip('"'))
        else:
            _read_array(scanner, document, context)
            have_events = True
    yield document


def _read_array(scanner: Scanner, document: ProfilerTrace, context: ReadContext) -> None:
    while content := scanner.find(_CONTENT):
        if content[0] == "]":
            return
        try:
            event = _event(scanner) if content[0] == "{" else None
        except OverLimit as error:
            context.skip(str(error))
            return
        if event is None:
            context.skip()
            scanner.at += 1
            if (following := scanner.find(_NEXT_EVENT_OR_END)) and following[0][0] != "{":
                return
            continue
        try:
            document.add(event)
            context.events += 1
        except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError):
            context.skip()
    context.note("The profiler trace is cut short, so some of its work, and perhaps its date, are missing.")


def _event(scanner: Scanner) -> dict[str, Any] | None:
    try:
        event: dict[str, Any] = scanner.value(_LONGEST_EVENT)[0]
    except OverLimit:
        raise
    except Malformed:
        return salvage(scanner)
    return event
