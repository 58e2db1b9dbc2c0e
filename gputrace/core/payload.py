"""The memory that a finished span holds beyond its fixed fields: attributes, an error's texts, marks and links."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from gputrace.native.twins import bind, twin

_AN_ENTRY = 32
_A_MARK_OR_LINK = 200
_A_MEMBER = 16  # of an iteration, with its size
_LARGE = 1024
_MOST_KEPT = 16_000_000


def size_of(span: Any) -> int:
    """Estimate it in bytes. A text that spans share counts for each, as it does once they are encoded."""
    size = _size_of_attributes(span.attributes) if span.attributes else 0
    if span.detailed:
        if span.failure is not None:
            size += span.failure.message.__sizeof__() + span.failure.stack.__sizeof__()
        size += _A_MARK_OR_LINK * len(span.links) + _A_MEMBER * len(span.members)
        for name, _ in span.marks or ():
            size += _A_MARK_OR_LINK + len(name)
    return size


@twin
def _size_of_attributes(attributes: dict[str, Any], /) -> int:
    size = 0
    for key, value in attributes.items():
        size += _AN_ENTRY + len(key) + value.__sizeof__()
        if type(value) is tuple:
            size += sum([item.__sizeof__() for item in value])
    return size


class KeptPayloads:
    """Bounds the large payloads of processed spans, which blame keeps, and which `keep_slow` may export later."""

    def __init__(self) -> None:
        self._spans: deque[Any] = deque()
        self._size = 0

    def add(self, spans: Iterable[Any]) -> None:
        for span in spans:
            # An iteration's members are gone by now.
            if span.payload_size > _LARGE and (span.kind != "iteration" or size_of(span) > _LARGE):
                self._spans.append(span)
                self._size += span.payload_size
        while self._size > _MOST_KEPT:
            span = self._spans.popleft()
            self._size -= span.payload_size
            span.attributes, span.marks, span.links, span.payload_size = {"gputrace.truncated": True}, None, (), 0
            span.failure = span.failure and span.failure._replace(message="", stack="")


bind(AN_ENTRY=_AN_ENTRY)
