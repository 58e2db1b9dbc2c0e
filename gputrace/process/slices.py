"""How many items a service may work on before it offers the GIL to the program."""

import time

SLICE_S = 0.0003  # well under a millisecond, as the cost of an item varies


class SliceSize:
    """The number of items that fit a slice, learnt from the CPU time of the last one."""

    def __init__(self, fewest: int, most: int) -> None:
        self.items = 4 * fewest
        self._fewest, self._most = fewest, most
        self._began_s = 0.0

    def begin(self) -> None:
        self._began_s = time.thread_time()

    def end(self, items: int) -> None:
        """Learn from a slice that had this many items. One that was not full can only make the next smaller."""
        took_s = time.thread_time() - self._began_s
        if items >= self.items or took_s > SLICE_S:
            fitting = int(items * SLICE_S / max(took_s, 1e-6))
            self.items = max(self._fewest, min(fitting, 2 * self.items, self._most))
