"""How large a request may be, learnt from a server's refusals."""

import time

_USUAL_BYTES = 3_000_000  # receivers commonly stop at 4 MiB
_REMEMBERED_S = 60.0


class SizeLimit:
    def __init__(self) -> None:
        self._refused = _USUAL_BYTES
        self._until = 0.0

    def should_split(self, items: int, size: int) -> bool:
        if time.monotonic() > self._until:
            self._refused = _USUAL_BYTES
        return items > 1 and size >= self._refused

    def learn_refusal(self, size: int) -> None:
        # Requests a little smaller would mostly be refused as well.
        self._refused = min(self._refused, size * 3 // 4)
        self._until = time.monotonic() + _REMEMBERED_S
