"""The limits that bound a reader's memory, whatever it is given: on one JSON value, and on all that is kept."""

import os
import re
import sys

from gputrace.errors import InputError

LONGEST_VALUE = 32 << 20  # bytes of UTF-8 in one line or one JSON value
MOST_ITEMS = 1_250_000  # in one value: decoded, each may take over a hundred bytes
_KEPT_BYTES, _BYTES_A_RECORD = 200_000_000, 1000
_SLICE = 1 << 20
_ESCAPED_WIDE = re.compile(r"\\u[dD]")


def excess(text: str, start: int, end: int) -> str | None:
    """Why a part of the text is too large to decode, or None if it is not."""
    length = end - start
    if length <= MOST_ITEMS:
        return None
    if length >= LONGEST_VALUE or _utf8_bytes(text, start, end) >= LONGEST_VALUE:
        return f"one record is longer than {LONGEST_VALUE >> 20} MiB"
    if length > LONGEST_VALUE // 2 and (_is_wide(text) or _ESCAPED_WIDE.search(text, start, end)):
        return f"one record is longer than {LONGEST_VALUE >> 21} MiB"
    if sum(text.count(mark, start, end) for mark in ",[{") > MOST_ITEMS:
        return f"one record holds more than {MOST_ITEMS:,} values"
    return None


def _utf8_bytes(text: str, start: int, end: int) -> int:
    if text.isascii():
        return end - start
    return sum(len(text[at : min(at + _SLICE, end)].encode()) for at in range(start, end, _SLICE))


def _is_wide(text: str) -> bool:
    """Whether the text takes four bytes a character, as it does if just one of them is an emoji."""
    return sys.getsizeof(text) > 4 * len(text) + 64


class MemoryLimit:
    """A limit on how much the process may grow while it reads.

    Names, open requests and long attributes are each small enough, and a file can still hold too many of them.
    """

    def __init__(self) -> None:
        self._before = _resident_bytes()

    def check(self, path: object, records: int) -> None:
        if _resident_bytes() - self._before > (allowed := _KEPT_BYTES + records * _BYTES_A_RECORD):
            raise InputError(
                f"{path}: its records are too large: reading them takes over {allowed // 10**6:,} MB of memory."
            )


def _resident_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:  # it is not Linux
        return 0
