"""When each open span last made progress, and how long spans with its labels usually go without any."""

from collections import deque
from collections.abc import Sequence

from gputrace.core import generations
from gputrace.core.loops import loops
from gputrace.core.sites import Label
from gputrace.core.span import ENDED, SENT, Span
from gputrace.core.worker import Worker
from gputrace.pipeline.span_times import start_of
from gputrace.probes.places import is_on_thread

Key = tuple[str, Label]  # a kind, a model and an action

_MOST_KEYS = 2000
_MUCH_LONGER = 3
_HISTORY = 100  # spans of one key
_ENOUGH_TO_BE_USUAL = 5  # of those; or half, while there are fewer than ten


def key_of(span: Span) -> Key:
    return span.kind, span.site.label


def tasks_in_open_iterations() -> set[Span]:
    return {task for iteration in list(generations.pending_iterations) for task in iteration.members}


def tasks_in_latest_iterations() -> dict[Span, tuple[Worker, int]]:
    """The tasks of each engine's last iteration, with the engine's thread and when that iteration ended."""
    latest = generations.latest_iterations.copy()
    return {task: (worker, end_ns) for worker, (end_ns, tasks, _) in latest.items() for task in tasks}


def _last_stamp_ns(span: Span) -> int:
    """When it last began a phase, or gave some other sign of life that it has a stamp for."""
    latest = max(span.enqueued_ns or 0, span.dequeued_ns or 0, span.started_ns or 0, span.completed_ns or 0)
    if span.kind == "step" and span.worker is not None and (loop := loops.get(span.worker)) is not None:
        latest = max(latest, loop.since_ns)
    return max(latest, span.progress_ns)


class History:
    """The spans of one key that have ended."""

    __slots__ = ("ended", "last_end_ns", "latest_start_ns", "long_spans", "silences", "worker")

    def __init__(self) -> None:
        self.ended = self.last_end_ns = self.latest_start_ns = 0
        self.long_spans: deque[tuple[int, int]] = deque(maxlen=16)  # starts and ends of those that may have waited
        self.worker: Worker | None = None  # of the last
        self.silences: deque[tuple[int, int]] = deque(maxlen=16)  # of long spans: `ended` then, and the longest

    def has_passed(self, start_ns: int, since_ns: int, now_ns: int) -> bool:
        """Whether later spans have ended, and lately none that began earlier or that waited for the whole period."""
        return self.latest_start_ns > start_ns and not any(
            end_ns >= since_ns and (began_ns <= start_ns or end_ns - began_ns >= now_ns - since_ns)
            for began_ns, end_ns in self.long_spans
        )

    def usual_silence_ns(self) -> int:
        recent = sorted([length for ended, length in self.silences if ended > self.ended - _HISTORY], reverse=True)
        needed = min((max(self.ended, len(recent)) + 1) // 2, _ENOUGH_TO_BE_USUAL)
        return recent[needed - 1] if 0 < needed <= len(recent) else 0


class _Watch:
    __slots__ = ("key", "longest_ns", "progress_ns", "span_id", "tokens")

    def __init__(self, span: Span) -> None:
        self.key, self.span_id = key_of(span), span.ids()[1]
        self.progress_ns = self.longest_ns = self.tokens = 0


class Progress:
    """Watches the spans that stay open for long. Only the writer uses it."""

    def __init__(self) -> None:
        self.all = History()
        self.watched: dict[Span, _Watch] = {}
        self._histories: dict[Key, History] = {}
        self._parents: set[object] = set()  # of what has ended since the last look: ids, outer spans and workers
        self._first_on_device: tuple[Span | None, int] = None, 0  # and since when it has been the first

    def history(self, key: Key) -> History:
        if (history := self._histories.get(key)) is None:
            if len(self._histories) >= _MOST_KEYS:
                del self._histories[next(iter(self._histories))]
            history = self._histories[key] = History()
        return history

    def note_ended(self, spans: Sequence[Span], now_ns: int) -> None:
        """Count spans of one key."""
        start_ns = start_of(spans[-1])
        for history in self.history(key_of(spans[0])), self.all:
            history.ended += len(spans)
            history.last_end_ns, history.latest_start_ns = now_ns, max(history.latest_start_ns, start_ns)
            history.worker = spans[-1].worker or history.worker
        if self.watched:
            self._parents.update([span.parent[1] for span in spans if span.parent])
            self._parents.update([span.outer for span in spans], [span.worker for span in spans if span.holds_executor])

    def look(self, spans: Sequence[Span], first_on_device: Span | None, long_ns: int, now_ns: int) -> None:
        """Watch these spans, and learn from those that have ended since the last look."""
        before, parents, self._parents = self.watched, self._parents, set()
        for span, watch in before.items():
            if span.stage == ENDED and span.result == "ok":
                end_ns = max(span.completed_ns or 0, span.ended_ns or 0)
                silence_ns = end_ns - watch.progress_ns
                history = self.history(watch.key)
                if end_ns - start_of(span) >= long_ns:
                    history.long_spans.append((start_of(span), end_ns))
                history.silences.append(
                    (history.ended, max(watch.longest_ns, 0 if watch.span_id in parents else silence_ns))
                )
        if first_on_device is not self._first_on_device[0]:
            self._first_on_device = first_on_device, now_ns
        iterated_ns = _latest_iterations(now_ns) if any(span.generation for span in spans) else {}
        self.watched = {span: before.get(span) or _Watch(span) for span in spans if span.stage < SENT}
        for span, watch in self.watched.items():
            tokens = span.generation.tokens if span.generation else 0
            if tokens != watch.tokens or _is_among(span, watch, parents):
                watch.tokens, watch.progress_ns = tokens, now_ns
            else:
                reached_ns = self._first_on_device[1] if span is first_on_device else 0
                watch.progress_ns = max(watch.progress_ns, _last_stamp_ns(span), iterated_ns.get(span, 0), reached_ns)
            watch.longest_ns = max(watch.longest_ns, now_ns - watch.progress_ns)

    def excuse(self, span: Span, now_ns: int) -> None:
        """Note that it was seen to be idle, so that its silence counts only from when it has work again."""
        self.watched[span].progress_ns = now_ns

    def last_ns(self, span: Span) -> int:
        return max(_last_stamp_ns(span), watch.progress_ns if (watch := self.watched.get(span)) else 0)

    def silent(self, least_ns: int, now_ns: int) -> list[Span]:
        """The spans that have made no progress for this long, and for much longer than is usual."""
        return [
            span
            for span, watch in self.watched.items()
            if (silence_ns := now_ns - watch.progress_ns) >= least_ns
            and silence_ns >= _MUCH_LONGER * self.history(watch.key).usual_silence_ns()
        ]


def _is_among(span: Span, watch: _Watch, parents: set[object]) -> bool:
    """A consumer's loop is not the parent of the tasks that it runs, which belong to their producers' traces."""
    return span in parents or watch.span_id in parents or (is_on_thread(span) and span.worker in parents)


def _latest_iterations(now_ns: int) -> dict[Span, int]:
    """When each task was last in an iteration. One that is in an iteration now is as stuck as that is, and no more."""
    times = {task: end_ns for task, (_, end_ns) in tasks_in_latest_iterations().items()}
    return times | dict.fromkeys(tasks_in_open_iterations(), now_ns)
