"""Follow files as they appear and grow, giving out each record once."""

import contextlib
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import msgspec

from gputrace.errors import InputError
from gputrace.readers.context import ReadContext
from gputrace.readers.duplicates import SeenSpans
from gputrace.readers.files import File, NotARecording, files_under, in_natural_order
from gputrace.readers.follow_state import QUIET_S, FileChange, FollowState, FollowStep, Position, fingerprint, head_of
from gputrace.readers.formats import FORMATS, detect

_FORGET_S = 60.0  # a listing can miss a file that is being renamed
_MOST_SEEN = 2_000_000


class Follower:
    """A reader of growing files. `state` moves on with each step: save it only once that step was accepted."""

    def __init__(
        self, paths: Sequence[Path], state: FollowState, context: ReadContext, leave_out: Collection[Path] = ()
    ) -> None:
        self._paths = [path.absolute() for path in paths]
        self._state = state
        self._context = context
        self._leave_out = leave_out
        self._followers = {key: row.follow(state, context) for key, row in FORMATS.items() if row.follow}
        self._seen, self._seen_count = SeenSpans(), 0
        self._found: dict[File, float] = {}  # since when each has been as it is
        self._passed_over: set[File] = set()
        self._gone: dict[str, float] = {}

    def steps(self, *, last: bool = False) -> Iterator[FollowStep]:
        """The records that can be read now. The `last` time, nothing is held back in case more is written."""
        changes = self._changes(last)
        for key, follower in self._followers.items():
            for records, positions in follower.steps([each for each in changes if each.position.format == key], last):
                if self._seen_count > _MOST_SEEN:
                    self._seen, self._seen_count = SeenSpans(), 0
                self._seen_count += len(records)
                yield FollowStep(self._seen.new_among(records), positions)

    def delete_accepted(self) -> None:
        """Delete the files that their writers have finished, and whose every record was accepted."""
        for file in self._found:
            position = self._state.files.get(str(file.path))
            if not position or not position.whole or position.flawed or not position.is_up_to(file):
                continue
            if (follower := self._followers.get(position.format)) and follower.is_finished(file.path):
                try:
                    if File.at(file.path) == file:  # a restarted server writes over its old names
                        file.path.unlink()
                        del self._state.files[str(file.path)]
                except FileNotFoundError:
                    continue
                except OSError as error:
                    self._context.note(f"Files in {file.path.parent} cannot be deleted: {error.strerror}.")

    def _changes(self, last: bool) -> list[FileChange]:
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
                quiet = last or max(now - self._found[file], time.time() - file.modified_ns / 1e9) >= QUIET_S
                changes.append(FileChange(file, position, quiet))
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
            if (found := detect(file)) not in self._followers:
                raise NotARecording(file.path, f"{FORMATS[found].title} cannot be followed; export it by itself")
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
