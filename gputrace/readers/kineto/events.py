"""Stream the events of a PyTorch profiler trace into columns, keeping only what becomes a record."""

import itertools
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gputrace.readers.context import ReadContext
from gputrace.readers.json_scanner import Malformed, OverLimit, Scanner, valid_text

Rows = NDArray[np.int64]

ABSENT = -1

# The capitalised categories are those of PyTorch before 1.13.
_WORK = {"kernel": "kernel", "gpu_memcpy": "memcpy", "gpu_memset": "memset"}
_WORK |= {"Kernel": "kernel", "Memcpy": "memcpy", "Memset": "memset"}
_CALLS = ("cuda_runtime", "cuda_driver", "Runtime")
_OPERATORS = ("cpu_op", "Operator")

_ARRAY = re.compile(r'"traceEvents"\s*:\s*\[|"(baseTimeNanoseconds|host_name|rank)"\s*:\s*("[^"\\]*"|\d+(?=\D))')
_CONTENT = re.compile(r"[^\s,\ufeff]")
_NEXT_EVENT = r'\{\s*"(?:ph|name|cat|args)"\s*:\s*(?:"[^"]*"\s*,\s*"(?:ph|cat|name|id|pid)"|\{)'
_NEXT_EVENT_OR_END = re.compile(rf'{_NEXT_EVENT}|"(?:traceName|baseTimeNanoseconds)"')
_LONGEST_EVENT = 16 << 20
_LONGEST_LABEL = 4096  # many tasks may share one, and an export repeats it in each


def _numbering() -> defaultdict[Any, int]:
    """A dict that gives each new key the next number, so that `list` of it turns numbers back into keys."""
    return defaultdict(itertools.count().__next__)


def _column() -> "array[int]":
    return array("q")


def rows(column: "array[int]", width: int) -> Rows:
    return np.frombuffer(column, dtype=np.int64).reshape(-1, width)


@dataclass
class Events:
    """A trace's events in columns, with times in nanoseconds from `base_ns`. The comments give each column's row."""

    base_ns: int = 0
    host: str | None = None
    rank: str | None = None
    names: dict[str, int] = field(default_factory=_numbering)
    threads: dict[tuple[str, str], int] = field(default_factory=_numbering)  # pid, tid
    streams: dict[tuple[str, str], int] = field(default_factory=_numbering)  # device, stream
    work: "array[int]" = field(default_factory=_column)  # start, length, stream, correlation, name, category, bytes
    calls: "array[int]" = field(default_factory=_column)  # correlation, start, thread
    # By thread: start, end, name.
    operators: "dict[int, array[int]]" = field(default_factory=lambda: defaultdict(_column))
    annotations: "dict[int, array[int]]" = field(default_factory=lambda: defaultdict(_column))

    def add(self, event: dict[str, Any]) -> None:
        """Add one event. Raises if it is of a kind that we use, and is not well formed."""
        if event.get("ph") != "X":
            return
        category, arguments = event.get("cat"), event.get("args") or {}
        if category in _WORK:
            device, stream = arguments.get("device", event.get("pid")), arguments.get("stream", event.get("tid"))
            times = _nanoseconds(event["ts"]), _nanoseconds(event["dur"])
            lane, correlation = self.streams[_label(device), _label(stream)], _count(arguments.get("correlation"))
            names = self._name(event), self.names[_WORK[category]]
            self.work.extend((*times, lane, correlation, *names, _count(arguments.get("bytes"))))
        elif category in _CALLS:
            self.calls.extend((_count(arguments.get("correlation")), _nanoseconds(event["ts"]), self._thread(event)))
        elif category in _OPERATORS or category == "user_annotation":
            start_ns = _nanoseconds(event["ts"])
            row = start_ns, start_ns + _nanoseconds(event["dur"]), self._name(event)
            (self.operators if category in _OPERATORS else self.annotations)[self._thread(event)].extend(row)

    def _name(self, event: dict[str, Any]) -> int:
        return self.names[valid_text(str(event.get("name") or "")[:_LONGEST_LABEL])]

    def _thread(self, event: dict[str, Any]) -> int:
        return self.threads[_label(event.get("pid")), _label(event.get("tid"))]


def _nanoseconds(microseconds: Any) -> int:
    exact = microseconds if isinstance(microseconds, int | Decimal) else Decimal(microseconds)
    if not 0 <= exact < 4 * 10**15:
        raise ValueError("not a time")
    return round(exact * 1000)


def _count(value: object) -> int:
    if not isinstance(value, int) and (text := _label(value)).isdecimal() and len(text) < 20:
        value = int(text)
    return value if isinstance(value, int) and 0 <= value < 2**63 else ABSENT


def _label(value: object) -> str:
    return str(value)[:_LONGEST_LABEL].removesuffix(".0")  # as some tools save a whole number


def read_events(text: Iterable[str], context: ReadContext) -> Events:
    scanner, events = Scanner(text), Events()
    if have_events := bool((first := scanner.find(_CONTENT)) and first[0] == "["):  # as trace viewers also take them
        scanner.at += 1
        _read_array(scanner, events, context)
    about: dict[str, str] = {}
    while match := scanner.find(_ARRAY):
        scanner.at = match.end()
        if match[1]:
            about.setdefault(match[1], match[2].strip('"'))
        elif have_events:
            context.note("A file holds several profiler traces, and only its first was read.")
            break
        else:
            _read_array(scanner, events, context)
            have_events = True
    events.base_ns = max(0, _count(about.get("baseTimeNanoseconds")))
    events.host, events.rank = about.get("host_name"), about.get("rank")
    return events


def _read_array(scanner: Scanner, events: Events, context: ReadContext) -> None:
    while content := scanner.find(_CONTENT):
        if content[0] == "]":
            return
        try:
            if content[0] != "{":
                raise Malformed
            event, _ = scanner.value(_LONGEST_EVENT)
        except OverLimit as error:
            context.skip(str(error))
            return
        except Malformed:  # the profiler does not escape every name
            context.skip()
            scanner.at += 1
            if (following := scanner.find(_NEXT_EVENT_OR_END)) and following[0][0] != "{":
                return
        else:
            try:
                events.add(event)
                context.events += 1
            except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError):
                context.skip()
    context.note("The profiler trace is cut short, so some of its work, and perhaps its date, are missing.")
