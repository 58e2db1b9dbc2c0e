"""The loop of `gputrace export --follow`."""

import time
from collections.abc import Sequence
from pathlib import Path

from gputrace.readers.context import Context
from gputrace.readers.follow import Follower
from gputrace.readers.follow_state import open_state, save_state
from gputrace.readers.triton.following import Step

from .export_loop import Destination, Stop, say, say_notes

_LOOK_EVERY_S = 0.25
_LAST_LOOK_S = 10.0  # after a signal, how long a backlog may go on being sent


class Relay:
    """Reads a step, sends it, and only then saves the position: a crash repeats a step, and never loses one."""

    def __init__(self, destinations: list[Destination], stop: Stop, context: Context, *, delete: bool) -> None:
        self._destinations = destinations
        self._stop = stop
        self._context = context
        self._delete = delete
        self._notes_said = 0

    def run(self, paths: Sequence[Path], state_path: Path, outputs: set[Path], *, follow: bool) -> bool:
        """Whether all that had been written by the end was sent."""
        state_path = state_path.resolve()
        own_files = {state_path.with_name(state_path.name + suffix) for suffix in ("", ".lock", ".new")}
        with open_state(state_path) as state:
            follower = Follower(paths, state, self._context, outputs | own_files)
            if follow:
                say(f"Following {', '.join(map(str, paths))}. The position is kept in {state_path}.")
            while True:
                # A sidecar is stopped after its server, which writes a last file as it exits.
                last, began, sent = bool(self._stop.signal) or not follow, time.monotonic(), False
                for step in follower.steps(last=last):
                    if not self._send(step):
                        return False
                    save_state(state_path, state)
                    sent = sent or bool(step.records)
                    self._say_new_notes()
                    if time.monotonic() > self._stop.at + (_LAST_LOOK_S if follow else 0):
                        return False
                if self._delete:
                    follower.delete_accepted()
                self._say_new_notes()
                if last:
                    say_notes([], self._context.skipped)
                    return True
                for destination in self._destinations:
                    (destination.exporter.tend if sent else destination.exporter.flush)()
                # Listing a directory of many files must not take a whole core.
                time.sleep(_LOOK_EVERY_S if sent else min(max(_LOOK_EVERY_S, 5 * (time.monotonic() - began)), 2))

    def _send(self, step: Step) -> bool:
        """Whether the position may move past this step."""
        for destination in self._destinations:
            before = destination.refusals
            destination.send(step.records)
            if refused := destination.refusals - before:
                for position in step.positions:
                    position.flawed = True
            # Everything is rejected when a password is wrong or a disk is full, and would be accepted another day.
            if refused and refused >= len(step.records) and (refused > 1 or destination.exporter.check().reason):
                return False
            if destination.given_up:
                return False
        return True

    def _say_new_notes(self) -> None:
        say_notes(self._context.notes[self._notes_said :], 0)
        self._notes_said = len(self._context.notes)
