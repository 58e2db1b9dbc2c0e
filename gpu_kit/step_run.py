"""One run of one step: its commands, which share a time limit and write to the log, and the figures that it finds."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TextIO

from gpu_kit.scratch import Scratch

# The end of each time limit is kept for a command to react to SIGINT. That is when pytest prints its failures.
_GRACE_S = 2.0


class Failed(Exception):
    """The step did not pass. The message says why."""


class TimedOut(Failed):
    """The step reached its time limit."""


class NoGpu(Failed):
    """The machine has no GPU."""


@dataclass
class StepRun:
    scratch: Scratch
    log: TextIO
    limit_s: float
    machine: dict[str, Any]  # shared by all steps
    test_filter: str | None
    figures: dict[str, Any] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)

    def call(self, *command: str | Path, stdout: IO[Any] | None = None) -> int:
        """Run a command in the scratch directory, and return its status."""
        print(f"$ {shlex.join(map(str, command))}", file=self.log, flush=True)
        process = subprocess.Popen(
            command,
            cwd=self.scratch.root,
            env=self.scratch.variables(),
            stdin=subprocess.DEVNULL,
            stdout=stdout or self.log,
            stderr=self.log,
            start_new_session=True,
        )
        try:
            return process.wait(self.started + self.limit_s - _GRACE_S - time.monotonic())
        except subprocess.TimeoutExpired:
            raise TimedOut(f"it was stopped at its limit of {self.limit_s:g} s") from None
        finally:
            _end_group(process)

    def check(self, what: str, *command: str | Path, stdout: IO[Any] | None = None) -> None:
        """Run a command that must succeed."""
        if status := self.call(*command, stdout=stdout):
            raise Failed(f"{what} ended with status {status}")

    def capture(self, *command: str | Path) -> tuple[int, list[str]]:
        """Run a command, and return its status and the lines that it printed, which are logged too."""
        # A pipe would stay open for as long as any of the command's children lived.
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", dir=self.scratch.root) as file:
            try:
                status = self.call(*command, stdout=file)
            finally:
                file.seek(0)
                output = file.read()
                print(output, end="", file=self.log, flush=True)
        return status, output.splitlines()

    def last_json(self, what: str, *command: str | Path) -> dict[str, Any]:
        """Run a command that must succeed, and return the last JSON object that it printed on a line."""
        status, lines = self.capture(*command)
        if status:
            raise Failed(f"{what} ended with status {status}")
        for line in reversed(lines):
            if line.startswith('{"'):
                return dict(json.loads(line))
        raise Failed(f"{what} printed no result")


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """End the command and whatever it started. The waits are bounded, since a process can be stuck in the driver."""
    for number, wait_s in ((signal.SIGINT, 0.75 * _GRACE_S), (signal.SIGKILL, 0.25 * _GRACE_S)):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(wait_s)
