"""The columns of the few spans that say something of device memory."""

from typing import NamedTuple

from gputrace.schema import memory
from gputrace.schema.record import Attributes

_MOST_NAMED = 8


class OutOfMemory(NamedTuple):
    """What a span noted as it ran out of device memory. What the allocator did not say is None."""

    allocator: str
    requested_bytes: int | None
    allocated_bytes: int | None
    reserved_bytes: int | None
    free_bytes: int | None
    capacity_bytes: int | None
    limit_bytes: int | None
    size: int | None
    running_count: int | None
    running: tuple[str, ...]


def count_in(attributes: Attributes, key: str) -> int | None:
    """An attribute's value if it is a count, as a program may have used the name for anything."""
    value = attributes.get(key)
    return value if type(value) is int and value >= 0 else None


def out_of_memory_in(attributes: Attributes) -> OutOfMemory:
    running = attributes.get(memory.RUNNING_KEY)
    return OutOfMemory(
        allocator=str(attributes[memory.ALLOCATOR_KEY]),
        **{f"{name}_bytes": count_in(attributes, key) for name, key in memory.BYTES_KEYS.items()},
        size=count_in(attributes, memory.SIZE_KEY),
        running_count=count_in(attributes, memory.RUNNING_COUNT_KEY),
        running=tuple(map(str, running[:_MOST_NAMED])) if isinstance(running, tuple) else (),
    )
