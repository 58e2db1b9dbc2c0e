"""Recognise an exception that comes of running out of device memory, and note the figures of that moment.

The figures are those in the allocator's own message. By the time that a task ends, the allocator has other ones, or is
in another process, and asking it could start CUDA.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from gputrace.core.values import Failure
from gputrace.schema import memory
from gputrace.schema.causes import task_name
from gputrace.schema.record import AttributeValue

_MOST_EXCEPTIONS, _MOST_NAMED = 32, 8
_LONGEST_MESSAGE = 65_536  # a data loader's or TorchScript's wrapper puts a whole traceback first
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_AMOUNT = rf"(\d[\d,]{{0,24}}(?:\.\d\d?)?) ({'|'.join(_UNITS)})"

_SIGNS = {
    memory.PYTORCH: r"(?:CUDA|HIP) out of memory|Allocation on device \d+ would exceed allowed memory",
    memory.CUPY: r"Out of memory allocating [\d,]+ bytes \(allocated so far",
    memory.CUDA: r"CUDA error: out of memory|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY",
}
# The words around each figure: of PyTorch's caching allocator, of its `cudaMallocAsync` backend, and of CuPy's pool.
_PHRASES = {
    "requested": ("Tried to allocate {}", "Requested +: {}", "memory allocating {}"),
    "allocated": ("memory {} is allocated by PyTorch", "Currently allocated +: {}"),
    "unallocated": ("and {} is reserved by PyTorch but unallocated",),
    "reserved": ("allocated so far: {}",),
    "free": ("of which {} is free", r"Free \(according to CUDA\): {}"),
    "capacity": ("total capaci?ty of {}", "Device limit +: {}"),
    "limit": (" {} allowed;", "limit set to: {}"),
}


class OutOfMemoryFailure(Failure):
    """A failure with the attributes that it gives to each span that it fails."""

    attributes: dict[str, AttributeValue]


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The exception, those that it was raised from or during, and those that it groups."""
    pending = [error]
    for each in islice(pending, _MOST_EXCEPTIONS):  # which also ends a cycle
        yield each
        pending += [cause for cause in (each.__cause__, each.__context__) if cause is not None]
        if isinstance(each, BaseExceptionGroup):
            pending += each.exceptions[:_MOST_EXCEPTIONS]


def _figures(message: str) -> dict[str, int]:
    found = {}
    for name, phrases in _PHRASES.items():
        for phrase in phrases:
            if match := re.search(phrase.format(_AMOUNT), message):
                found[name] = round(float(match[1].replace(",", "")) * _UNITS[match[2]])
    if (unallocated := found.pop("unallocated", None)) is not None and "allocated" in found:
        found["reserved"] = found["allocated"] + unallocated
    return {memory.BYTES_KEYS[name]: size for name, size in found.items() if size < 1 << 63}


def _allocator_attributes(error: BaseException) -> dict[str, AttributeValue]:
    """What the fullest message in the chain says, as a wrapper may repeat only the start of one."""
    best: dict[str, AttributeValue] = {}
    for each in _chain(error):
        message = each.args[0][-_LONGEST_MESSAGE:] if each.args and type(each.args[0]) is str else ""
        allocator = None
        if "emory" in message or "EMORY" in message:  # so that other failures compile no pattern
            allocator = next((name for name, sign in _SIGNS.items() if re.search(sign, message)), None)
        if allocator is None and type(each).__name__ == "OutOfMemoryError":
            allocator = {"torch": memory.PYTORCH, "cupy": memory.CUPY}.get(type(each).__module__.partition(".")[0])
        if allocator is not None and len(figures := _figures(message)) >= len(best):
            best = {memory.ALLOCATOR_KEY: allocator, **figures}
    return best


def _is_inside(inner: Any, outer: Any) -> bool:
    while inner is not None and inner is not outer:
        inner = inner.outer
    return inner is outer


def _other_execs(span: Any, running: Iterable[Any]) -> list[Any]:
    """The open execs that are not around the span. A batch stands for its members, and an exec for those inside it."""
    execs = [each for each in running if each.started_ns is not None]
    members = {member for each in execs if each.kind == "batch" for member in each.members}
    execs = [each for each in execs if each not in members and each.kind != "part" and span not in each.members]
    enclosing = {each.outer for each in execs}
    return [each for each in execs if each not in enclosing and not _is_inside(span, each)]


def _exec_name(span: Any) -> str:
    name = task_name(*span.site.label) or "unlabelled work"
    return name if span.size is None else f"{name} of size {span.size:,}"


def with_memory(failure: Failure, error: object, span: Any, running: Iterable[Any]) -> Failure:
    """The failure of `span`, with the allocator's figures and the other execs if it ran out of device memory."""
    if not isinstance(error, BaseException) or not (attributes := _allocator_attributes(error)):
        return failure
    if span.size is not None:
        attributes[memory.SIZE_KEY] = span.size
    others = sorted(_other_execs(span, list(running)), key=lambda each: -(each.size or 0))
    attributes[memory.RUNNING_COUNT_KEY] = len(others)
    if others:
        attributes[memory.RUNNING_KEY] = tuple(map(_exec_name, others[:_MOST_NAMED]))
    described = OutOfMemoryFailure(*failure)
    described.attributes = attributes
    return described
