"""The NVTX ranges that gputrace gives a profiler, and reads back from Nsight Systems."""

DOMAIN = "gputrace"
SUSPENDING = " (suspends)"  # ends the name of a coroutine's or a generator's range, during which its thread does more


def to_payload(span_id: int) -> int:
    """A span's id as the signed integer that the `nvtx` package takes."""
    return span_id - (span_id >> 63 << 64)


def span_id_of(payload: int) -> str:
    return f"{payload % (1 << 64):016x}"
