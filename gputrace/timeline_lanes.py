"""Lay intervals out in lanes, so that a timeline can draw them without overlap."""

import heapq
from collections.abc import Hashable

_DEEPEST = 200  # Perfetto keeps a bounded stack of open slices


class Lanes:
    """The lanes of one timeline. Give it intervals in order of their start, the longer first on a tie."""

    def __init__(self) -> None:
        self._busy: list[tuple[int, int]] = []  # a heap of (end, lane)
        self._free: list[int] = []
        self._open: dict[Hashable, list[tuple[int, int, int]]] = {}  # by family, a stack of (end, lane, depth)

    def place(self, start: int, end: int, family: Hashable = None) -> tuple[int, int]:
        """A lane and a depth in it. An interval goes under the latest of its `family`, if that contains it."""
        while self._busy and self._busy[0][0] <= start:
            heapq.heappush(self._free, heapq.heappop(self._busy)[1])
        stack = [] if family is None else self._open.setdefault(family, [])
        while stack and stack[-1][0] <= start:
            stack.pop()
        if stack and end <= stack[-1][0] and stack[-1][2] < _DEEPEST:
            lane, depth = stack[-1][1], stack[-1][2] + 1
        else:
            lane, depth = heapq.heappop(self._free) if self._free else len(self._busy), 0
            heapq.heappush(self._busy, (end, lane))
        stack.append((end, lane, depth))
        return lane, depth
