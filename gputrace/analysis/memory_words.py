"""Put the figures of an out-of-memory failure into words."""

from gputrace.analysis.table.memory_columns import OutOfMemory
from gputrace.analysis.table.table import shorten
from gputrace.analysis.wording import counted, memory_size
from gputrace.schema.memory import PYTORCH

_MOST_NAMED = 3


def _allocator(noted: OutOfMemory) -> str:
    held = (
        ("had {} in use", noted.allocated_bytes),
        ("held {} in all", noted.reserved_bytes),
        ("was limited to {}", noted.limit_bytes),
    )
    clauses = [
        words.format(memory_size(size))
        for words, size in (("was asked for {}", noted.requested_bytes), *held)
        if size is not None
    ]
    if not clauses:
        return f"{shorten(noted.allocator)} gave no figures."
    text = f"{shorten(noted.allocator)} {' and '.join(filter(None, (', '.join(clauses[:-1]), clauses[-1])))}"
    if noted.free_bytes is not None and noted.capacity_bytes is not None:
        text += f"; {memory_size(noted.free_bytes)} of the device's {memory_size(noted.capacity_bytes)} was free"
    return f"{text}."


def _other_execs(noted: OutOfMemory) -> str | None:
    if not noted.running_count:
        return None if noted.running_count is None else "no other traced exec was running in the process"
    names = [shorten(name) for name in noted.running[:_MOST_NAMED]]
    more = ", ..." * (noted.running_count > len(names))
    return f"it ran beside {counted(noted.running_count, 'other exec')} ({', '.join(names)}{more})"


def at_failure(noted: OutOfMemory) -> str:
    """The allocator's figures, the exec's size, and what else was running."""
    size = None if noted.size is None else f"the exec's size was {noted.size:,}"
    context = ", and ".join(filter(None, (size, _other_execs(noted))))
    return f"{_allocator(noted)} {context[0].upper()}{context[1:]}." if context else _allocator(noted)


def memory_advice(noted: OutOfMemory) -> str:
    """What the figures prove about where the memory went, if anything."""
    requested, allocated, reserved = noted.requested_bytes, noted.allocated_bytes, noted.reserved_bytes
    if requested is None:
        return ""
    if requested > min(filter(None, (noted.capacity_bytes, noted.limit_bytes)), default=requested):
        return " That one allocation could never fit."
    if noted.allocator != PYTORCH or allocated is None or reserved is None:
        return ""
    if reserved - allocated >= requested:
        return (
            " The unused part of what it held would have been enough, but was in pieces or in private pools: "
            "try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )
    if noted.capacity_bytes and noted.free_bytes is not None and noted.free_bytes < requested:
        elsewhere = noted.capacity_bytes - noted.free_bytes - reserved
        if elsewhere > max(reserved, requested):
            return f" Most of the device, {memory_size(elsewhere)}, was held by other processes or libraries."
    return ""
