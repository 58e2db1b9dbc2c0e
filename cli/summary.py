"""What `gputrace run` says once its command has ended: a summary of the recording, or why there is none.

A child process makes it and another prints it, so that no failure or hang of either reaches the wrapper.
"""

import contextlib
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gputrace.errors import InputError, printable
from gputrace.process.descriptors import is_held
from gputrace.settings import run_plan, sources
from gputrace.settings.run_plan import Plan, note_on, read_note

from .messages import say
from .supervisor import Ending, call_in_child, show_progress

FILES = "gputrace-*.jsonl"

_CLOSING_S = 1.0
_LEAST_IDLE_S = 3.0
_LONGEST_S = 600.0
_HURRIED_BYTES = 20_000_000  # about half a second of reading
_PIPE_BYTES = 1 << 16
_CLEAR_PROGRESS_BAR = b"\r\x1b[K\x1b[?25h"  # and show the cursor, which the bar hid


@dataclass(frozen=True)
class Summary:
    """The summary of one run. `notes` is the directory in which the traced processes left theirs."""

    directory: Path
    notes: str
    wanted: Plan
    ending: Ending
    exit_timeout_s: float

    def show(self) -> None:
        """Print it, unless a signal comes. This never raises, and never waits for ever."""
        if sys.stderr is None:
            return
        idle_s = max(self.exit_timeout_s, _LEAST_IDLE_S)
        # Whoever asked the command to stop is waiting, so making and printing share less than `exit_timeout`.
        making_s = 0.75 * self.exit_timeout_s if self.ending.was_stopped else _LONGEST_S
        printing_s = 0.2 * self.exit_timeout_s if self.ending.was_stopped else idle_s
        with contextlib.suppress(OSError, MemoryError):
            reader, writer = os.pipe()
            outcome = call_in_child(lambda: self._make(writer), making_s, idle_s)
            os.set_blocking(reader, False)
            text = b""
            with contextlib.suppress(BlockingIOError):
                text = os.read(reader, _PIPE_BYTES)
            if outcome != "done" and os.isatty(2):
                text += _CLEAR_PROGRESS_BAR
            if outcome in ("failed", "late"):
                cause = "it failed" if outcome == "failed" else "it took too long"
                text += f"gputrace: {self._left_out(cause)}\n".encode()
            if text:
                call_in_child(lambda: os.write(2, text), printing_s, idle_s)

    def _left_out(self, cause: str) -> str:
        return printable(f"No summary, as {cause}. Next: gputrace report {shlex.quote(str(self.directory))}")

    def _make(self, pipe: int) -> None:
        # A process that hangs on a disk may outlive SIGKILL, and must not keep the reader of stderr waiting.
        if not os.isatty(2):
            os.dup2(pipe, 2)
        for problem in _problems(self.notes, self.wanted):
            say(problem)
        self._wait_for_writers()
        files = list(self.directory.glob(FILES))
        if not self.directory.is_dir():
            say(f"No summary, as {self.directory} is no longer there.")
        elif self.ending.was_stopped and sum(path.stat().st_size for path in files) > _HURRIED_BYTES:
            say(self._left_out("the command was asked to stop and the recording is large"))
        elif not files or _has_only_readings(self.directory):
            say(f"Nothing was recorded: {_why_nothing(self.notes, self.wanted, self.ending.status)}")
        else:
            # Only now: NumPy starts threads, which in the wrapper would take the signals that it waits for.
            from .views.report import print_summary

            try:
                print_summary(self.directory, stderr=True)
            except InputError as error:
                say(str(error))

    def _wait_for_writers(self) -> None:
        """Wait briefly for the files to close: a shell that a signal ends does not wait for its children."""
        longest_s = _CLOSING_S
        if self.ending.was_stopped:
            longest_s = min(longest_s, self.exit_timeout_s / 4)
        elif self.ending.status:  # as after Ctrl-C; a process may write for this long as it exits
            longest_s = max(longest_s, 5 * self.exit_timeout_s)
        began = grew_at = time.monotonic()
        before: list[int] = []
        while (now := time.monotonic()) < min(began + longest_s, grew_at + _CLOSING_S):
            with contextlib.suppress(FileNotFoundError):  # `max_disk` has just deleted one
                if not (sizes := [path.stat().st_size for path in self.directory.glob(FILES) if is_held(str(path))]):
                    return
                if sizes != before:
                    before, grew_at = sizes, now
                    show_progress()
            time.sleep(0.02)


def _has_only_readings(directory: Path) -> bool:
    """Whether it holds only readings of GPUs, as when sampling skips every task. It stops at any other record."""
    from gputrace.readers.recording import Recording

    with contextlib.suppress(InputError):  # which the summary will give
        kinds = (record.kind for record in Recording([directory]))
        return next(kinds, None) == "device" and all(kind == "device" for kind in kinds)
    return False


def _problems(notes: str, wanted: Plan) -> Iterator[str]:
    if untraced := read_note(notes, run_plan.UNTRACED):
        yield untraced
    for target in wanted.targets:
        if read_note(notes, note_on(target, "found")) is None:
            why = read_note(notes, note_on(target, "missing")) or f"{target.partition(':')[0]} was never imported"
            yield f"--trace {target} was never found: {why}."


def _why_nothing(notes: str, wanted: Plan, status: int) -> str:
    if sources.disabled():
        return "GPUTRACE_DISABLED is set. Unset it."
    if read_note(notes, run_plan.STARTED) is None:
        if read_note(notes, run_plan.UNTRACED) is not None:
            return "no Python that the command started could be traced."
        if read_note(notes, run_plan.OFF) is not None:
            return (
                "tracing stayed off in the program, and a line above may say why. If a module is missing, install "
                "gputrace in the program's environment."
            )
        return (
            "the command started no Python that loaded gputrace. Python skips it under -E, -I and -S, and where "
            "PYTHONPATH is replaced: extend that variable instead. In a container, use gputrace run inside it."
        )
    if status < 0 and -status not in (signal.SIGINT, signal.SIGTERM):
        return (
            f"the program was killed by signal {-status} before it wrote a task. A shorter --flush-interval loses less."
        )
    ended = f"exited with status {status} having" if status > 0 else "ended having"
    hooks = "library that gputrace traces (PyTorch, a pool or a web server, say), target or decorated function"
    if not wanted.auto:
        hooks = "target or decorated function (--no-auto is on)"
    return (
        f"the program {ended} called no {hooks}, or sampling skipped every "
        "task. Name the function that does the work, as in --trace __main__:Model.predict, or decorate it with "
        "@gputrace.trace."
    )
