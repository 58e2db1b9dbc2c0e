"""Follow files as they appear and grow, giving out each record once."""

import contextlib
import re
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import msgspec

from gputrace.errors import InputError
from gputrace.process.descriptors import is_held
from gputrace.readers.context import Context
from gputrace.readers.duplicates import SeenSpans
from gputrace.readers.files import File, NotARecording, detect, files_under, in_natural_order
from gputrace.readers.follow_state import Position, State, fingerprint, head_of
from gputrace.readers.json_scanner import LONGEST_VALUE
from gputrace.readers.spans.lines import SpanReader
from gputrace.readers.triton import following as triton_files
from gputrace.readers.triton import run
from gputrace.readers.triton.following import Change, Step
from gputrace.readers.triton.otel import TritonSpans
from gputrace.readers.validation import NewerFormat

_QUIET_S = 2.0  # a file that has not changed for this long is not in the middle of a write
_FORGET_S = 60.0  # a listing can miss a file that is being renamed
_ORPHAN_S = 300.0  # how long one of Triton's own spans waits for the rest of its request
_STEP_BYTES = 2 << 20
_MOST_WAITING = 10_000
_MOST_SEEN = 2_000_000
_OUR_NAME = re.compile(r"gputrace-.*\.(jsonl|ndjson|part)")


class Follower:
    """`state` moves on as each step is given out: save it once that step's records were accepted, and not otherwise."""

    def __init__(self, paths: Sequence[Path], state: State, context: Context, leave_out: Collection[Path] = ()) -> None:
        self._paths = [path.absolute() for path in paths]
        self._state = state
        self._context = context
        self._leave_out = leave_out
        self._triton_spans = TritonSpans(context, state.triton_spans, state.batches)
        self._spans = SpanReader(context, self._triton_spans)
        self._seen, self._seen_count = SeenSpans(), 0
        self._found: dict[File, float] = {}  # since when each has been as it is
        self._passed_over: set[File] = set()
        self._gone: dict[str, float] = {}

    def steps(self, *, last: bool = False) -> Iterator[Step]:
        """All that can be read now. The `last` time, nothing is held back to see whether more will be written."""
        changes = self._changes(last)
        runs: dict[str, list[Change]] = {}
        for change in changes:
            if change.position.format == "triton":
                runs.setdefault(run.run_name(change.file.path), []).append(change)
            else:
                yield from self._once(self._read_spans(change), change.file.path)
        several = len({run.run_name(Path(name)) for name, p in self._state.files.items() if p.bookmark} | {*runs}) > 1
        for name, files in runs.items():
            steps = triton_files.steps(name, files, self._state, self._context, named=several)
            yield from self._once(steps, Path(name))
        if self._triton_spans.waiting:
            self._triton_spans.now = time.time()
            records = self._triton_spans.release(0 if last else _QUIET_S, _ORPHAN_S, everything=True)
            self._state.triton_spans = list(self._triton_spans.waiting.values())
            if records:
                yield Step(records, [])

    def delete_accepted(self) -> int:
        """Delete the files that their writers have finished, and whose every record was accepted."""
        deleted = 0
        for file in self._found:
            position = self._state.files.get(str(file.path))
            if not position or not position.whole or position.flawed or not position.is_up_to(file):
                continue
            if run.is_rolled(file.path) if position.format == "triton" else _is_closed_by_gputrace(file.path):
                try:
                    if File.at(file.path) == file:  # a restarted Triton writes over its old names
                        file.path.unlink()
                        del self._state.files[str(file.path)]
                        deleted += 1
                except FileNotFoundError:
                    continue
                except OSError as error:
                    self._context.note(f"Files in {file.path.parent} cannot be deleted: {error.strerror}.")
        return deleted

    def _once(self, steps: Iterator[Step], path: Path) -> Iterator[Step]:
        try:
            for records, positions in steps:
                if self._seen_count > _MOST_SEEN:
                    self._seen, self._seen_count = SeenSpans(), 0
                self._seen_count += len(records)
                yield Step(self._seen.new_among(records), positions)
        except NewerFormat as error:
            raise NewerFormat(f"{path}: {error}") from None
        except FileNotFoundError:
            pass  # the next look finds it under its new name, or finds it gone

    def _changes(self, last: bool) -> list[Change]:
        now = time.monotonic()
        found: list[File] = []
        for path in self._paths:
            with contextlib.suppress(FileNotFoundError):
                found += files_under(path, self._leave_out) if path.is_dir() else [File.at(path)]
        self._found = {file: self._found.get(file, now) for file in found}
        self._passed_over &= self._found.keys()
        known = self._state.files
        present = {str(file.path) for file in found}
        self._gone = {name: self._gone.get(name, now) for name in known if name not in present}

        heads = {}
        for file in self._found.keys() - self._passed_over:
            if not (position := known.get(str(file.path))) or not (position.is_up_to(file) and position.done):
                with self._passing_over(file):
                    heads[file] = head_of(file)
        # Those that may turn up under another name: files that are gone, or whose name another file has taken.
        displaced = {name: known[name] for name in self._gone}
        for file, head in heads.items():
            if (position := known.get(name := str(file.path))) and not position.starts(head):
                displaced[name] = position
        by_head = {(position.head_length, position.head_hash): position for position in displaced.values()}

        changes = []
        for file in in_natural_order(heads):
            with self._passing_over(file):
                position = None if str(file.path) in displaced else known.get(str(file.path))
                position = known[str(file.path)] = self._position(file, heads[file], position, by_head)
                quiet = last or max(now - self._found[file], time.time() - file.modified_ns / 1e9) >= _QUIET_S
                changes.append(Change(file, position, quiet))
        for name, since in self._gone.items():
            if now - since > _FORGET_S:
                del known[name]
        return changes

    def _position(
        self, file: File, head: str, position: Position | None, displaced: dict[tuple[int, str], Position]
    ) -> Position:
        if not position:
            for length in {length for length, _ in displaced}:
                if earlier := displaced.get((length, fingerprint(head[:length]))):
                    position = msgspec.structs.replace(earlier)
        if not position:
            if (found := detect(file)) == "kineto":
                raise NotARecording(file.path, "a profiler trace cannot be followed; export it by itself")
            position = Position(found, 0, "")
        position.head_length, position.head_hash = len(head), fingerprint(head)
        return position

    @contextlib.contextmanager
    def _passing_over(self, file: File) -> Iterator[None]:
        try:
            yield
        except NotARecording as problem:
            if file.path in self._paths and not problem.may_grow:
                raise
            self._passed_over.add(file)
            if not problem.may_grow:
                self._context.note(f"Passed over {problem}")
        except FileNotFoundError:
            pass
        except OSError as error:
            raise InputError(f"{file.path}: {error.strerror}.") from None

    def _read_spans(self, change: Change) -> Iterator[Step]:
        file, position, _ = change
        rest = b""
        for piece in file.utf8_from(position.offset):
            rest += piece
            # An object starts in the first column, pretty-printed or not.
            if len(rest) >= _STEP_BYTES and (cut := rest.rfind(b"\n{") + 1 or len(rest) * (len(rest) > LONGEST_VALUE)):
                yield self._step(rest[:cut], change)
                rest = rest[cut:]
        cut = _end_of_last_object(rest)
        position.size, position.modified_ns, position.done = file.size, file.modified_ns, True
        position.whole = cut == len(rest)
        yield self._step(rest[:cut], change)

    def _step(self, data: bytes, change: Change) -> Step:
        skipped = self._context.skipped
        self._triton_spans.now = min(time.time(), change.file.modified_ns / 1e9)
        records = [record for some in self._spans.read([data.decode(errors="replace")]) for record in some]
        if self._triton_spans.waiting:
            backlog = len(self._triton_spans.waiting) > _MOST_WAITING
            records += self._triton_spans.release(0 if backlog else _QUIET_S, _ORPHAN_S, everything=True)
            self._state.triton_spans = list(self._triton_spans.waiting.values())
        change.position.offset += len(data)
        change.position.flawed |= self._context.skipped > skipped
        return Step(records, [change.position])


def _end_of_last_object(data: bytes) -> int:
    """All of `data`, unless its writer is in the middle of an object."""
    start = data.rfind(b"\n{") + 1
    if data.endswith(b"\n") and not re.match(rb"\s*[\[{][ \t]*\r?\n", data[start:].removeprefix(b"\xef\xbb\xbf")):
        return len(data)
    try:
        msgspec.json.decode(data[start:].removeprefix(b"\xef\xbb\xbf").strip() or b"0", type=msgspec.Raw)
    except (ValueError, RecursionError):
        return start
    return len(data)


def _is_closed_by_gputrace(path: Path) -> bool:
    return bool(_OUR_NAME.fullmatch(path.name)) and (path.suffix == ".ndjson" or not is_held(str(path)))
