"""Follow growing files of spans, for `gputrace export`."""

import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import msgspec

from gputrace.process.descriptors import is_held
from gputrace.readers.context import NewerFormat, ReadContext
from gputrace.readers.follow_state import QUIET_S, FileChange, FollowState, FollowStep
from gputrace.readers.limits import LONGEST_VALUE
from gputrace.readers.spans.lines import SpanReader
from gputrace.readers.triton import otel
from gputrace.schema.record import Record

_ORPHAN_S = 300.0  # how long one of Triton's own spans waits for the rest of its request
_STEP_BYTES = 2 << 20
_MOST_WAITING = 10_000
_OUR_NAME = re.compile(r"gputrace-.*\.(jsonl|ndjson|part)")


class SpanFollower:
    """Follows files of spans, from the byte at which each was left."""

    def __init__(self, state: FollowState, context: ReadContext) -> None:
        self._context = context
        self._waiting = state.section("triton_spans", list[otel.Piece])
        self._triton = otel.TritonSpans(context, self._waiting, state.section("batches", dict[str, int]))
        self._spans = SpanReader(context, self._triton)

    def steps(self, changes: list[FileChange], last: bool) -> Iterator[FollowStep]:
        for change in changes:
            try:
                yield from self._read(change)
            except NewerFormat as error:
                raise NewerFormat(f"{change.file.path}: {error}") from None
            except FileNotFoundError:
                pass  # the next look finds it under its new name, or finds it gone
        self._triton.now = time.time()
        if self._triton.waiting and (records := self._release(0 if last else QUIET_S)):
            yield FollowStep(records, [])

    def is_finished(self, path: Path) -> bool:
        return bool(_OUR_NAME.fullmatch(path.name)) and (path.suffix == ".ndjson" or not is_held(str(path)))

    def _read(self, change: FileChange) -> Iterator[FollowStep]:
        file, position, _ = change
        rest, cut = bytearray(), 0
        for piece in file.utf8_from(position.offset):
            self._context.check_memory(file)
            searched = max(0, len(rest) - 1)
            rest += piece
            # An object starts in the first column, pretty-printed or not.
            cut = rest.rfind(b"\n{", searched) + 1 or cut or len(rest) * (len(rest) > LONGEST_VALUE)
            if cut and len(rest) >= _STEP_BYTES:
                yield self._step(rest[:cut], change)
                rest, cut = rest[cut:], 0
        cut = _end_of_last_object(rest)
        position.size, position.modified_ns, position.done = file.size, file.modified_ns, True
        position.whole = cut == len(rest)
        yield self._step(rest[:cut], change)

    def _step(self, data: bytearray, change: FileChange) -> FollowStep:
        skipped = self._context.skipped
        self._triton.now = min(time.time(), change.file.modified_ns / 1e9)
        chunks = cast(Iterator[list[Record]], self._spans.read([data.decode(errors="replace")]))  # it wants no columns
        records = [record for some in chunks for record in some]
        if self._triton.waiting:
            backlog = len(self._triton.waiting) > _MOST_WAITING
            records += self._release(0 if backlog else QUIET_S)
        change.position.offset += len(data)
        change.position.flawed |= self._context.skipped > skipped
        return FollowStep(records, [change.position])

    def _release(self, quiet_s: float) -> list[Record]:
        records = self._triton.release(quiet_s, _ORPHAN_S, everything=True)
        self._waiting[:] = self._triton.waiting.values()
        return records


def _end_of_last_object(data: bytearray) -> int:
    """The length of `data`, less any last object that its writer has not finished."""
    start = data.rfind(b"\n{") + 1
    if data.endswith(b"\n") and not re.match(rb"\s*[\[{][ \t]*\r?\n", data[start:].removeprefix(b"\xef\xbb\xbf")):
        return len(data)
    try:
        msgspec.json.decode(data[start:].removeprefix(b"\xef\xbb\xbf").strip() or b"0", type=msgspec.Raw)
    except (ValueError, RecursionError):
        return start
    return len(data)
