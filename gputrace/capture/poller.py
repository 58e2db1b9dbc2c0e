"""One thread that asks whether work is done, and tells those who wait for it. It sleeps while nobody does."""

import contextlib
from collections.abc import Callable, Container, Hashable, Sequence
from time import monotonic
from typing import Any, NamedTuple

from gputrace.process import threads
from gputrace.process.fork import reset_in_child

# Taking the GIL costs the program as much as reading ten tasks does, so polls are rare unless somebody is waiting.
_PROMPT_S, _FREQUENT_S, _LAZY_S = 0.0004, 0.002, 0.025
_WORTH_WAKING_FOR = 48
_LINGER_S = 0.1  # between the tasks of a steady load, ticking on is cheaper than being woken for each
_SLICE_S = 0.0006
_STARVED_S, _HANDOVER_S = 0.015, 0.00002
_FALLING_BEHIND = 512
_MOST_CONDITIONS = 8192


class Found(NamedTuple):
    """What one poll of a source found."""

    finished: Sequence[tuple[Hashable, Any]]  # the tickets whose work is over, each with the value for its callback
    has_more: bool  # another poll may find more at once
    needs_frequent_polls: bool


Source = Callable[[], Found]


class Poller:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._is_fork_safe = False
        self._reset()

    def _reset(self) -> None:
        self._callbacks: dict[Hashable, Callable[[Any], None]] = {}
        self._prompt: set[Hashable] = set()
        self._conditions = Conditions()
        self._delivering: Hashable = None
        self._alarm = threads.new_lock()  # released to wake the thread
        self._started = threads.new_lock()  # held from when the thread starts
        self._turn = threads.new_lock()  # held while polling, which keeps callbacks in order; never waited for
        self._turn_holder: int | None = None
        self._is_asleep = True
        self._due = 0.0  # when the thread wants the GIL next
        self._is_asked = self._needs_frequent_polls = False
        self._wake_at = _WORTH_WAKING_FOR

    def expect(self, ticket: Hashable, callback: Callable[[Any], None], prompt: bool) -> None:
        """Call `callback` once, when a source returns `ticket`. Give the source the ticket next, then `attend`."""
        if prompt:  # first, or `give_up` on another thread could take it for a task's
            self._prompt.add(ticket)
        self._callbacks[ticket] = callback

    def has_room_to_watch(self) -> bool:
        return len(self._conditions) < _MOST_CONDITIONS

    def watch(self, is_ready: Callable[[], bool], callback: Callable[[Any], None], prompt: bool) -> None:
        """Call `callback` once: with None when `is_ready()`, or with what that raises."""
        ticket = object()
        self.expect(ticket, callback, prompt)
        self._conditions.add(ticket, is_ready)
        self.attend(at_once=True)

    def withdraw(self, ticket: Hashable) -> Callable[[Any], None] | None:
        """Take a callback back, unless another thread has taken it first."""
        callback = self._callbacks.pop(ticket, None)
        self._prompt.discard(ticket)
        return callback

    def attend(self, at_once: bool) -> bool:
        """See that the thread is polling, and return False if none can be started."""
        if not (at_once or self._is_asleep or len(self._callbacks) == self._wake_at):
            if (now := monotonic()) > self._due + _STARVED_S:
                # A thread that lets go of the GIL often, for a moment each time, is never made to hand it over.
                self._due = now
                threads.pause(_HANDOVER_S)
            return True
        if self._started.acquire(blocking=False):
            if not self._is_fork_safe:
                self._is_fork_safe = True
                reset_in_child(self._reset)
            if not threads.spawn(self._run):
                self._started.release()
                return False
        if self._is_asleep:  # from now on it is late, not asleep
            self._is_asleep, self._due = False, monotonic()
        if self._alarm.locked():
            with contextlib.suppress(RuntimeError):  # another thread was quicker
                self._alarm.release()
        return True

    def poll_soon(self) -> None:
        """Have the sources polled once, though no callback waits: they have tidying to do."""
        self._is_asked = True
        self.attend(at_once=False)

    def settle(self, deadline: float) -> bool:
        """Wait for the callbacks that are due now. Later ones are left out, or a busy service would never settle."""
        tickets = set(self._callbacks)
        if self._turn_holder == threads.get_ident():  # called by a callback
            return not tickets
        if (delivering := self._delivering) is not None:
            tickets.add(delivering)
        while tickets:
            if not self.attend(at_once=True):
                self._poll()
            threads.pause(max(0, min(_PROMPT_S, deadline - monotonic())))
            tickets = {ticket for ticket in tickets if ticket in self._callbacks or ticket is self._delivering}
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
        self._conditions.keep_only(self._callbacks)
        return count

    def _run(self) -> None:
        last_busy = monotonic()
        while True:
            if self._callbacks or self._is_asked:
                self._is_asleep = self._is_asked = False
                self._poll()
                self._wake_at = len(self._callbacks) + _WORTH_WAKING_FOR
                last_busy = monotonic()
            elif monotonic() - last_busy > _LINGER_S:
                self._is_asleep = True
                if not (self._callbacks or self._is_asked):  # whoever adds one from here on sees the flag
                    self._alarm.acquire()
                last_busy = monotonic()
                self._is_asleep = False
                continue
            interval_s = _FREQUENT_S if self._needs_frequent_polls and self._callbacks else _LAZY_S
            if self._prompt or self._conditions:
                interval_s = _PROMPT_S
            self._due = monotonic() + interval_s
            self._alarm.acquire(timeout=interval_s)

    def _poll(self) -> None:
        turn = self._turn
        if not turn.acquire(blocking=False):
            return
        self._turn_holder = threads.get_ident()
        try:
            has_more = True
            while has_more:
                of_source, of_conditions = self._poll_source(self._source), self._poll_source(self._conditions.poll)
                self._needs_frequent_polls = of_source.needs_frequent_polls
                has_more = of_source.has_more or of_conditions.has_more
                if of_conditions.has_more and len(self._callbacks) < _FALLING_BEHIND:
                    threads.pause()
        finally:
            self._turn_holder = None
            turn.release()

    def _poll_source(self, source: Source) -> Found:
        try:
            found = source()
        except Exception:
            threads.report_fault()
            return Found((), False, False)
        slice_end = monotonic() + _SLICE_S
        for ticket, value in found.finished:
            if monotonic() > slice_end and len(self._callbacks) < _FALLING_BEHIND:
                self._due = monotonic()
                threads.pause()
                slice_end = monotonic() + _SLICE_S
            self._delivering = ticket
            self._deliver(ticket, value)
            self._delivering = None
        return found

    def _deliver(self, ticket: Hashable, value: object) -> bool:
        if (callback := self.withdraw(ticket)) is None:
            return False
        try:
            callback(value)
        except (Exception, SystemExit):  # a future's callback may call sys.exit, which would end this thread
            threads.report_fault()
        return True


class Conditions:
    """A source for work that can only be asked whether it is ready."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, Callable[[], bool]] = {}
        self._round: list[Hashable] = []  # those yet to be asked before any is asked again, the oldest last
        self._rest_until = 0.0

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, ticket: Hashable, is_ready: Callable[[], bool]) -> None:
        self._waiting[ticket] = is_ready

    def keep_only(self, tickets: Container[Hashable]) -> None:
        for ticket in list(self._waiting):
            if ticket not in tickets:
                self._waiting.pop(ticket, None)

    def poll(self) -> Found:
        finished: list[tuple[Hashable, BaseException | None]] = []
        if not self._waiting or (started := monotonic()) < self._rest_until:
            return Found(finished, False, False)
        self._round = self._round or list(self._waiting)[::-1]
        while self._round:
            ticket = self._round.pop()
            try:
                if (is_ready := self._waiting.get(ticket)) and is_ready():
                    finished.append((ticket, None))
            except BaseException as error:
                finished.append((ticket, error))
            if monotonic() - started > _SLICE_S:
                break
        for ticket, _ in finished:
            self._waiting.pop(ticket, None)
        if not finished:  # asking in vain gets a tenth of the GIL at most
            now = monotonic()
            self._rest_until = now + min(9 * (now - started), _LAZY_S)
        return Found(finished, bool(finished and self._round), False)
