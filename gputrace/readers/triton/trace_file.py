"""Join the fragments of one Triton trace file into requests and families. A family is a request with all its steps."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec import Struct

from gputrace.readers.context import ReadContext
from gputrace.readers.json_scanner import OverLimit, Scanner
from gputrace.readers.triton.fragments import Fragment, Sign, fragments
from gputrace.readers.triton.records import TritonRequest
from gputrace.readers.validation import derive_ids

# Fragments of one family may lie apart, so a family is given out only after this many other requests have begun.
_QUIET_IF_WHOLE = 5_000
_QUIET = 50_000
_QUIET_IF_GROWING = 200

_ONLY_TENSORS = "it holds tensors but no times; start Triton with --trace-config level=TIMESTAMPS as well"


@dataclass(slots=True)
class TracedRequest:
    """A request, and where it lies in its file."""

    number: int | None
    first_at: int
    last_turn: int = 0
    parent: int | None = None
    damaged: bool = False  # some of its fragments may be missing
    request: TritonRequest = field(default_factory=TritonRequest)


class Bookmark(Struct, omit_defaults=True):
    """How far a growing file has been read, in characters."""

    read_to: int = 0  # the end of the last whole fragment
    unfinished: list[int | None] = []  # the requests before that which have not been given out
    unfinished_from: int = 0
    interleaved: bool = False
    closed: bool = False


class TraceFile:
    """A reader of one trace file, which gives its requests a family at a time.

    With a `bookmark` the file may still grow: reading resumes there, leaves what is not yet whole, and stops after
    about `most` requests. `quiet` says that nothing has been added to the file lately.
    """

    def __init__(
        self,
        text: Iterable[str],
        context: ReadContext,
        bookmark: Bookmark | None = None,
        most: int = 0,
        quiet: bool = False,
    ) -> None:
        self.has_more = False
        self._scanner = Scanner(text)
        self._context = context
        self._growing = bookmark is not None
        self._start = start = bookmark or Bookmark()
        self._most = most
        self._quiet = quiet
        self.closed = start.closed  # the last thing read was the array's `]`
        self._read_to = start.unfinished_from if start.unfinished else start.read_to
        self._entries: dict[int, TracedRequest] = {}
        self._latest: TracedRequest | None = None
        self._turn = 0  # how many requests have begun
        self._interleaved = start.interleaved  # as before 2.19: a request with no end may then still be running
        self._after_damage = False

    @property
    def bookmark(self) -> Bookmark:
        left, read_to = self._entries.values(), max(self._read_to, self._start.read_to)
        first_at = min((entry.first_at for entry in left), default=0)
        return Bookmark(read_to, [entry.number for entry in left], first_at, self._interleaved, self.closed)

    def families(self) -> Iterator[list[TritonRequest]]:
        self._scanner.seek(self._read_to)
        try:
            yield from self._read(self._after_bookmark(fragments(self._scanner)))
        except OverLimit as error:
            self._context.skip(str(error))
        self.closed = self.closed and not self._after_damage
        yield from self._finish_for_now() if self._growing else self._finish(closed=False)

    def _after_bookmark(self, items: Iterator[Fragment | Sign]) -> Iterator[Fragment | Sign]:
        """Pick the unfinished requests out of what was read before."""
        unfinished = set(self._start.unfinished)
        numbers: set[int | None] = set()
        for item in items:
            if self._scanner.position > self._start.read_to:
                self._turn += len(numbers)
                self._most += self._turn if self._most else 0
                return itertools.chain([item], items)
            if isinstance(item, Fragment) and item.number in unfinished:
                self._add(item)
            elif isinstance(item, Fragment):
                numbers.add(item.number)
                self._latest = None
            self._read_to = self._scanner.position
        return items

    def _read(self, items: Iterator[Fragment | Sign]) -> Iterator[list[TritonRequest]]:
        next_release = _QUIET_IF_WHOLE
        for item in items:
            if isinstance(item, Fragment):
                self._add(item)
            elif item is Sign.DAMAGE:
                self._after_damage = True
                if self._latest:
                    self._latest.damaged = True
                continue
            elif item is Sign.TENSOR:
                self._context.problem = _ONLY_TENSORS
            else:  # ids start again in each array, if several files were joined
                yield from self._finish(closed=item is Sign.CLOSE)
            self.closed, self._read_to = item is Sign.CLOSE, self._scanner.position
            if 0 < self._most < self._turn:
                self.has_more, self._quiet = True, False
                return
            if self._turn >= next_release:
                next_release = self._turn + _QUIET_IF_WHOLE
                yield from self._release_quiet()

    def _add(self, fragment: Fragment) -> None:
        key = -1 if fragment.number is None else fragment.number
        entry = self._entries.get(key)
        if entry and fragment.model is not None and entry.request.model is not None:  # the id is used again
            self._entries[-2 - self._turn] = self._entries.pop(key)
            entry = None
        if entry is None:
            entry = self._entries[key] = TracedRequest(fragment.number, self._read_to)
            self._turn += 1
        elif entry is not self._latest:
            self._interleaved = True
        if self._after_damage:
            self._context.skip()
            entry.damaged, self._after_damage = True, False
        self._latest, entry.last_turn = entry, self._turn
        request = entry.request
        request.add(fragment.stamps)
        if fragment.model is not None:
            request.model, request.version, request.request_id = fragment.model, fragment.version, fragment.request_id
            entry.parent = fragment.parent or None

    def _release_quiet(self) -> Iterator[list[TritonRequest]]:
        for family in self._group():
            quiet = self._turn - max(entry.last_turn for entry in family.values())
            if quiet >= _QUIET or (quiet >= _QUIET_IF_WHOLE and self._is_whole(family)):
                yield self._take(family)

    def _finish(self, *, closed: bool) -> Iterator[list[TritonRequest]]:
        skipped = self._context.skipped
        if not closed:
            for entry in self._entries.values():
                if not entry.request.has_ended and (self._interleaved or entry is self._latest):
                    entry.damaged = True
        lost = 0
        for family in self._group():
            yield (kept := self._take(family))
            lost += 0 if closed else len(family) - len(kept)
        if self._context.skipped == skipped and (lost or self._after_damage):
            self._context.skip(count=lost or 1)
        self._latest, self._after_damage = None, False

    def _finish_for_now(self) -> Iterator[list[TritonRequest]]:
        yield from self._release_quiet()
        for family in self._group():
            at_the_end = any(entry is self._latest for entry in family.values())
            ended = all(entry.request.has_ended for entry in family.values())
            # More stamps, or more steps, may follow the end of a request.
            if at_the_end:
                settled = ended and self._quiet and not self._after_damage
            else:
                passed = self._turn - max(entry.last_turn for entry in family.values()) >= _QUIET_IF_GROWING
                settled = self._quiet or passed or (ended and not self._interleaved)
            if settled and self._is_whole(family):
                yield self._take(family)

    def _is_whole(self, family: dict[int, TracedRequest]) -> bool:
        entries = list(family.values())
        return entries[0].parent is None and not (self._interleaved and not all(e.request.has_ended for e in entries))

    def _group(self) -> list[dict[int, TracedRequest]]:
        """Each family by key, with parents before their children."""
        steps: dict[int | None, list[int]] = defaultdict(list)
        roots: list[int] = []
        for key, entry in self._entries.items():
            (steps[entry.parent] if entry.parent in self._entries else roots).append(key)
        families, left = [], dict(self._entries)
        for root in (*roots, *self._entries):  # what is left after the roots is its own ancestor
            if root in left:
                family, keys = {}, [root]
                for key in keys:
                    if key in left:
                        family[key] = left.pop(key)
                        keys += steps.get(key, ())
                families.append(family)
        return families

    def _take(self, family: dict[int, TracedRequest]) -> list[TritonRequest]:
        """Give the family its ids, and leave out what cannot be a task."""
        kept: dict[int | None, TritonRequest] = {}
        for key, entry in family.items():
            del self._entries[key]
            request = entry.request
            first_ns = request.stamps.get("REQUEST_START", request.stamps.get("QUEUE_START"))
            first_ns = request.stamps.get("COMPUTE_START") if first_ns is None else first_ns
            if entry.damaged and "COMPUTE_END" not in request.stamps and not request.has_ended:
                continue  # it would pass for a request that was refused
            if request.model is None or first_ns is None:
                if not entry.damaged:
                    self._context.skip()
                continue
            request.trace_id, request.span_id = derive_ids(entry.number, first_ns, request.model)
            if entry.parent is not None and (parent := kept.get(entry.parent)):
                parent.has_steps = True
                request.trace_id, request.parent_span_id = parent.trace_id, parent.span_id
            kept[key] = request
        return list(kept.values())
