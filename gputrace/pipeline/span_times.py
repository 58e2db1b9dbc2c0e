"""The start and the length of a span, from whichever stamps it has."""

from gputrace.core.span import Span


def start_of(span: Span) -> int:
    return span.enqueued_ns or span.dequeued_ns or span.started_ns or span.completed_ns or 0


def length_of(span: Span) -> int:
    """How long a finished span took. One that never started took no time."""
    end_ns = max(span.ended_ns or 0, span.completed_ns or 0)
    return end_ns - (span.enqueued_ns or span.dequeued_ns or span.started_ns or end_ns)
