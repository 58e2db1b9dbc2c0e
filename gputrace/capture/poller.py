"""The service that asks whether work is done, and tells those who wait for it. It sleeps while nobody does."""

import math
from collections.abc import Callable, Hashable, Sequence
from time import monotonic
from typing import Any

from gputrace.native.twins import bind, twin
from gputrace.process import logs, thread_ids, threads
from gputrace.process.service import Service

# Taking the GIL costs the program as much as reading dozens of tasks, so polls are rare unless somebody is waiting.
_PROMPT_S, _FREQUENT_S, _LAZY_S = 0.0004, 0.002, 0.05
_WORTH_WAKING_FOR = 112  # tasks; the first events of a context are enough for these
_LINGER_S = 0.1  # between the tasks of a steady load, ticking on is cheaper than being woken for each
_SLICE_S, _STEP = 0.0006, 16
_LONGEST_REST_S = 0.025
_STARVED_S, _HANDOVER_S = 0.0005, 0.00002
_HANDOVER_GAP_S = 0.015  # between the handovers for polls that are frequent, or for one that does not end
_FALLING_BEHIND = 512
_MOST_CONDITIONS = 8192

Finished = Sequence[tuple[Hashable, Any]]  # the tickets whose work is over, each with the value for its callback
# It gives those, whether another poll may find more at once, and whether it needs frequent polls.
Source = Callable[[], tuple[Finished, bool, bool]]


class Poller(Service):
    """Polls a source, and any conditions that it is given. Its thread starts when it is first needed."""

    __slots__ = ("_callbacks", "_conditions", "_delivering", "_due", "_is_asleep", "_prompt", "_wake_at")

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source
        self._callbacks: dict[Hashable, Callable[[Any], None]] = {}
        self._prompt: set[Hashable] = set()
        self._conditions: dict[Hashable, Callable[[], bool]] = {}
        self._round: list[Hashable] = []  # the conditions to be asked before any is asked again, the oldest last
        self._delivering: tuple[Hashable, int] | None = None  # a ticket, and the thread that is in its callback
        self._is_asleep, self._is_asked = True, False
        self._due = 0.0  # when the thread wants the GIL next
        self._last_busy = self._rest_until = 0.0
        self._wake_at = _WORTH_WAKING_FOR
        self._backoff_s = 0.0

    def after_fork(self) -> None:
        self.__init__(self._source)  # type: ignore[misc]

    def expect(self, ticket: Hashable, callback: Callable[[Any], None], prompt: bool) -> None:
        """Call `callback` once, when the source returns `ticket`. Give the source the ticket next, then `attend`."""
        if prompt:  # first, or `give_up` on another thread could take it for a task's
            self._prompt.add(ticket)
        self._callbacks[ticket] = callback

    def has_room_to_watch(self) -> bool:
        return len(self._conditions) < _MOST_CONDITIONS

    def watch(self, is_ready: Callable[[], bool], callback: Callable[[Any], None], prompt: bool) -> None:
        """Call `callback` once: with None when `is_ready()`, or with what that raises."""
        self.expect(ticket := object(), callback, prompt)
        self._conditions[ticket] = is_ready
        self.attend(at_once=True)

    def withdraw(self, ticket: Hashable) -> Callable[[Any], None] | None:
        """Take a callback back, unless another thread has taken it first."""
        callback = self._callbacks.pop(ticket, None)
        self._prompt.discard(ticket)
        self._conditions.pop(ticket, None)
        return callback

    def attend(self, at_once: bool) -> None:
        """See that the thread is polling, if one can be started."""
        if at_once or self._is_asleep or len(self._callbacks) == self._wake_at:
            self.start()
            if self._is_asleep:  # from now on it is late, not asleep
                self._is_asleep, self._due = False, monotonic()
            self.wake()
        elif (now := monotonic()) > self._due + _STARVED_S:
            # A thread that lets go of the GIL often, for a moment each time, is never made to hand it over. It also
            # pays for waking ours in vain each time, so the handover comes early. A poll needs two or three.
            self._due = now + self._backoff_s
            self._backoff_s = min(2 * self._backoff_s + _STARVED_S, _HANDOVER_GAP_S)
            threads.pause(_HANDOVER_S)

    def poll_soon(self) -> None:
        """Have the source polled once, though no callback waits: it has tidying to do."""
        self._is_asked = True
        self.attend(at_once=False)

    def settle(self, deadline: float) -> bool:
        """Wait for the callbacks that are due now. Later ones are left out, or a busy service would never settle."""
        tickets = set(self._callbacks)
        if (delivering := self._delivering) is not None:
            if delivering[1] == thread_ids.get_ident():  # called by a callback
                return not tickets
            tickets.add(delivering[0])
        while tickets:
            self.attend(at_once=True)
            if not self.has_thread:
                self._tick()
            threads.pause(max(0, min(_PROMPT_S, deadline - monotonic())))
            tickets = {each for each in tickets if each in self._callbacks or each is (self._delivering or [None])[0]}
            if monotonic() >= deadline:
                break
        return not tickets

    def give_up(self, for_prompt: BaseException | None) -> int:
        """Call the callbacks with None, and return how many there were. Prompt ones get an error, or go on waiting."""
        count = 0
        for ticket in list(self._callbacks):
            if ticket not in self._prompt:
                count += self._deliver(ticket, None)
            elif for_prompt is not None:
                self._deliver(ticket, for_prompt)
        return count

    def tick(self) -> float:
        is_frequent = False
        self._is_asleep = monotonic() - self._last_busy > _LINGER_S  # whoever adds a callback from here on sees this
        if self._callbacks or self._is_asked:
            self._is_asleep = self._is_asked = False
            finished, has_more, is_frequent = self._source()
            self._deliver_all(finished)
            self._deliver_all(ready := self._ask_conditions())
            self._wake_at, self._last_busy = len(self._callbacks) + _WORTH_WAKING_FOR, monotonic()
            if has_more or (ready and self._round):
                self._is_asked = True
                return 0
        elif self._is_asleep:
            return math.inf
        interval_s = _FREQUENT_S if is_frequent and self._callbacks else _LAZY_S
        if self._prompt or self._conditions:
            interval_s = _PROMPT_S
        self._due, self._backoff_s = monotonic() + max(interval_s, _HANDOVER_GAP_S), 0.0
        return interval_s

    def _ask_conditions(self) -> Finished:
        finished: list[tuple[Hashable, BaseException | None]] = []
        if not self._conditions or (started := monotonic()) < self._rest_until:
            return finished
        self._round = self._round or list(self._conditions)[::-1]
        while self._round and monotonic() - started < _SLICE_S:
            ticket = self._round.pop()
            try:
                if (is_ready := self._conditions.get(ticket)) and is_ready():
                    finished.append((ticket, None))
            except BaseException as error:
                finished.append((ticket, error))
        if not finished:  # asking in vain gets a tenth of the GIL at most
            now = monotonic()
            self._rest_until = now + min(9 * (now - started), _LONGEST_REST_S)
        return finished

    def _deliver_all(self, finished: Finished) -> None:
        slice_end = monotonic() + _SLICE_S
        for at in range(0, len(finished), _STEP):
            if monotonic() > slice_end and len(self._callbacks) < _FALLING_BEHIND:
                self._due = monotonic()
                threads.pause()
                slice_end = monotonic() + _SLICE_S
            self._deliver_each(list(finished[at : at + _STEP]))

    @twin
    def _deliver_each(self, finished: list[tuple[Hashable, Any]], /) -> None:
        for ticket, value in finished:
            self._delivering = ticket, thread_ids.get_ident()
            self._deliver(ticket, value)
            self._delivering = None

    def _deliver(self, ticket: Hashable, value: object) -> bool:
        if (callback := self.withdraw(ticket)) is None:
            return False
        try:
            callback(value)
        except (Exception, SystemExit):  # a future's callback may call sys.exit, which would end this thread
            logs.report_fault()
        return True


bind(Poller=Poller, STARVED_S=_STARVED_S)
