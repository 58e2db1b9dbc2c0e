"""The command line of `run`."""

import argparse
import math
from pathlib import Path

from gpu_kit.steps import CHECKS, PRELIMINARIES

_CHECKS = [step.name for step in CHECKS]
_LIMITS_S = {step.name: step.limit_s for step in PRELIMINARIES + CHECKS}


def _check_names(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in _CHECKS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(_CHECKS)}")
    return names


def _limit(text: str) -> tuple[str, float]:
    name, _, seconds = text.partition("=")
    if name not in _LIMITS_S or not 0 < float(seconds) < math.inf:
        raise ValueError(text)
    return name, float(seconds)


_limit.__name__ = "STEP=SECONDS"  # argparse calls a wrong value by its converter's name


def parse() -> argparse.Namespace:
    """The options, with `limits_s` for every step. Bad usage ends the program with status 2."""
    parser = argparse.ArgumentParser(
        prog="run",
        description="Check gputrace on this machine's GPU, with this interpreter's PyTorch, CuPy, NumPy and pytest.",
        epilog="The status is 0 if all passed, 1 if something failed, 2 for bad usage, and 3 if there is no GPU.",
    )
    limits = ", ".join(f"{name}={seconds}" for name, seconds in _LIMITS_S.items())
    parser.add_argument("output", metavar="OUTPUT_DIR", type=Path, help="gets results.json, log.txt and the recordings")
    parser.add_argument("--only", metavar="STEP[,STEP]", type=_check_names, help=f"any of {', '.join(_CHECKS)}")
    parser.add_argument("-k", metavar="EXPR", dest="test_filter", help="run only the tests that match, as pytest does")
    parser.add_argument(
        "--limit", metavar="STEP=SECONDS", type=_limit, action="append", default=[], help=f"in place of {limits}"
    )
    options = parser.parse_args()
    options.limits_s = _LIMITS_S | dict(options.limit)
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        (options.output / "log.txt").write_text("")
        (options.output / "recordings.tar.gz").unlink(missing_ok=True)
    except OSError as error:
        parser.error(f"{options.output} cannot be written to: {error.strerror}")
    return options
