"""Run the steps in order, and leave the results, the log and the recordings however the run ends."""

from __future__ import annotations

import argparse
import contextlib
import signal
import tempfile
import time
import traceback
from pathlib import Path
from typing import TextIO

from gpu_kit import archive, options
from gpu_kit.results import Results
from gpu_kit.scratch import Scratch
from gpu_kit.step_run import Failed, NoGpu, StepRun, TimedOut
from gpu_kit.steps import CHECKS, PACKAGES, PRELIMINARIES, Step

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_OUTCOMES = {Failed: "failed", TimedOut: "timed_out", NoGpu: "no_gpu"}


class Interrupted(BaseException):
    """A signal asked the run to end."""


def _ignore_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _interrupt(number: int, frame: object) -> None:
    _ignore_signals()  # a second one must not cut the clean-up short
    raise Interrupted(f"it was ended by {signal.Signals(number).name}")


def _say(text: str, log: TextIO) -> None:
    print(text, file=log, flush=True)
    with contextlib.suppress(OSError, UnicodeError):  # the terminal may be gone
        print(text, flush=True)


def _run_step(step: Step, run: StepRun, results: Results) -> bool:
    """Run one step, record it, and return whether it passed."""
    entry = results.steps[step.name]
    entry.update(outcome="unfinished", figures=run.figures)
    results.save()
    print(f"\n===== {step.name} =====", file=run.log, flush=True)
    try:
        if missing := [PACKAGES[name] for name in step.needs if not run.machine[name]]:
            raise Failed(f"this interpreter lacks {', '.join(missing)}")
        step.function(run)
        entry["outcome"] = "passed"
    except Failed as failure:
        entry.update(outcome=_OUTCOMES[type(failure)], reason=str(failure))
    except Exception as error:
        traceback.print_exc(file=run.log)
        entry.update(outcome="failed", reason=f"the kit raised {type(error).__name__}; log.txt has the traceback")
    finally:
        entry["seconds"] = round(time.monotonic() - run.started, 1)
    results.save()
    line = f"{step.name:<10} {entry['outcome'].replace('_', ' '):<9} {entry['seconds']:5.1f} s  {entry['reason'] or ''}"
    _say(line.rstrip(), run.log)
    return bool(entry["outcome"] == "passed")


def _run_steps(chosen: argparse.Namespace, scratch: Scratch, log: TextIO, results: Results) -> None:
    checks = [step for step in CHECKS if not chosen.only or step.name in chosen.only]
    for step in (*PRELIMINARIES, *checks):
        run = StepRun(scratch, log, chosen.limits_s[step.name], results.machine, chosen.test_filter)
        if not _run_step(step, run, results) and step in PRELIMINARIES:
            break


def _run_in_scratch(chosen: argparse.Namespace, log: TextIO, results: Results) -> None:
    with tempfile.TemporaryDirectory(prefix="gpu-kit-") as directory:
        scratch = Scratch(Path(directory).resolve())
        try:
            for number in _SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup still works
                    signal.signal(number, _interrupt)
            scratch.create()
            _run_steps(chosen, scratch, log, results)
            results.finish()
        finally:
            _ignore_signals()
            archive.pack(scratch.recordings, chosen.output / "recordings.tar.gz", log)


def main() -> int:
    chosen = options.parse()
    results = Results(chosen.output / "results.json", chosen.only, chosen.test_filter, chosen.limits_s)
    results.save()
    with (chosen.output / "log.txt").open("a", encoding="utf-8", errors="replace") as log:
        try:
            _run_in_scratch(chosen, log, results)
        except Interrupted as interruption:
            results.outcome, results.reason = "interrupted", str(interruption)
        except OSError as error:
            traceback.print_exc(file=log)
            results.outcome, results.reason = "failed", f"the kit could not use its files: {error.strerror}"
        results.save()
        heading = "No GPU" if results.outcome == "no_gpu" else results.outcome.capitalize()
        extent = "a partial run" if results.partial else "a run"
        _say(f"\n{heading}, in {extent} of {results.seconds:.0f} s. See {chosen.output / 'results.json'}", log)
    return results.status
