"""The file in which one process keeps its figures for the others to read.

It is rewritten in place, through a descriptor that stays open, so it still works after the process drops its
privileges. Entries never move, and are made of aligned 8-byte words: a reader that meets a write half done, or a
writer that was killed, gets for each figure either its old value or its new one.
"""

import json
import os
import struct
from array import array

from gputrace.metrics.series import Key, Series
from gputrace.process import threads

_HEADER = struct.Struct("II")  # the bytes of the key, which is JSON; and the number of figures, which are doubles
_ENTRIES_A_SLICE = 200


class Ledger:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._content = bytearray()
        self._offsets: dict[Key, int] = {}
        self._written: Series = {}

    def write(self, series: Series) -> None:
        changed = [(key, figures) for key, figures in series.items() if figures != self._written.get(key)]
        for at, (key, figures) in enumerate(changed, 1):
            if key not in self._offsets:
                name = json.dumps(key).encode()
                name += b" " * (-len(name) % 8)
                self._content += _HEADER.pack(len(name), len(figures)) + name
                self._offsets[key] = len(self._content)
            offset = self._offsets[key]
            self._content[offset : offset + 8 * len(figures)] = array("d", figures).tobytes()
            if at % _ENTRIES_A_SLICE == 0:
                threads.pause()
        done = 0
        while changed and done < len(self._content):  # a write cut short by a full disk raises when it is continued
            done += os.pwrite(self._descriptor, self._content[done:], done)
        self._written = series


def read(content: bytes) -> Series:
    """Figures come back as integers: sums of floats vary with their order, and the least fall reads as a restart."""
    series: Series = {}
    at = 0
    while at + _HEADER.size <= len(content):
        key_size, count = _HEADER.unpack_from(content, at)
        key_at = at + _HEADER.size
        at = key_at + key_size + 8 * count
        if not key_size or at > len(content):
            break
        key = tuple(json.loads(content[key_at : key_at + key_size]))
        series[key] = list(map(int, array("d", content[key_at + key_size : at])))
        if len(series) % (_ENTRIES_A_SLICE // 2) == 0:
            threads.pause()
    return series
