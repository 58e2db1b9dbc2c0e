"""What the commands that read a recording share: their flags, and the progress bar.

They are apart from `options`, which `gputrace run` must import without NumPy.
"""

import contextlib
import functools
import gc
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, cast

import click

from gputrace.analysis.table.selection import Moment, Selection
from gputrace.readers.context import ReadOptions
from gputrace.readers.recording import Recording
from gputrace.readers.spans.ndjson import parse_time
from gputrace.settings import units

from .latest_run import latest_run
from .options import Command, add_flags


def _moment(text: str) -> Moment:
    text = text.strip()
    try:
        return Moment(round(units.duration(text.removeprefix("-")) * 1e9), "end" if text.startswith("-") else "start")
    except ValueError:
        pass
    try:
        when = datetime.fromisoformat(text.upper()).astimezone(UTC)
    except (ValueError, OverflowError, OSError):
        raise ValueError("it must be 10s (from the start), -10s (from the end) or 2025-03-01T09:30:00Z") from None
    time_ns = (when - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1) * 1000
    return Moment(min(max(time_ns, 0), 2**63 - 1), "epoch")


_FILTER_FLAGS = (
    click.option("--model", "models", multiple=True, metavar="NAME", help="Only this model; repeat it, or use *"),
    click.option("--action", "actions", multiple=True, metavar="NAME", help="Only this action"),
    click.option(
        "--since", type=_moment, metavar="TIME", help="From 10s after the start, -10s from the end, or a date"
    ),
    click.option("--until", type=_moment, metavar="TIME", help="Only tasks enqueued before this time"),
    click.option("--by", metavar="ATTRIBUTE", help="Split each model by an attribute, such as model_version"),
)


def filter_flags(command: Command) -> Command:
    """Give a command the flags that choose tasks. They arrive as the keyword arguments `selection` and `by`."""

    @functools.wraps(command)
    def with_selection(
        *, models: Sequence[str], actions: Sequence[str], since: Moment | None, until: Moment | None, **keywords: Any
    ) -> Any:
        return command(selection=Selection(tuple(models), tuple(actions), since, until), **keywords)

    return cast(Command, add_flags(with_selection, _FILTER_FLAGS))


def _time(text: str) -> int:
    text = text.strip()
    try:
        time_ns = int(Decimal(text) * 10**9) if re.fullmatch(r"\d+(\.\d*)?", text) else parse_time(text)
    except (ValueError, OverflowError):
        time_ns = -1
    if not 0 <= time_ns < 2**62:
        raise ValueError("it must be a time such as 2025-03-01T09:30:00Z, or seconds since 1970")
    return time_ns


def _rate(text: str) -> int:
    with contextlib.suppress(ValueError):
        if (rate := units.count(text.strip().removeprefix("1/"))) < 2**32:
            return rate
    raise ValueError("it must be Triton's own rate setting: 100 if one request in 100 was traced")


_IMPORT_FLAGS = (
    click.option("--triton-rate", type=_rate, metavar="N", help="Triton traced one request in N [1]"),
    click.option("--triton-start", type=_time, metavar="TIME", help="When a Triton trace's first request was queued"),
    click.option("--triton-boot", type=_time, metavar="TIME", help="Or when Triton's host booted (uptime -s)"),
)


def read_flags(command: Command) -> Command:
    """Give a command the flags for imports. They arrive as one keyword argument, `read_options`."""

    @functools.wraps(command)
    def with_options(
        *arguments: Any, triton_rate: int | None, triton_start: int | None, triton_boot: int | None, **keywords: Any
    ) -> Any:
        if triton_start is not None and triton_boot is not None:
            raise click.UsageError("--triton-start and --triton-boot both set the clock. Give one of them.")
        options = {"triton_rate": triton_rate, "triton_boot_ns": triton_boot, "triton_start_ns": triton_start}
        return command(*arguments, read_options=options, **keywords)

    return cast(Command, add_flags(with_options, _IMPORT_FLAGS))


@contextlib.contextmanager
def open_recording(
    paths: Sequence[str | os.PathLike[str]],
    read_options: ReadOptions | None = None,
    *,
    doing: str = "Reading",
    leave_out: Collection[Path] = (),
) -> Iterator[Recording]:
    """The recording at `paths`, or the latest run. Print after the block: a terminal shows a progress bar in it."""
    # Records form no cycles. With the usual threshold the collector looks at each, which is a tenth of the time.
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        with _progress_bar(doing) as progress:
            yield Recording(paths or [latest_run()], read_options, progress, leave_out=leave_out)
    finally:
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def _progress_bar(doing: str) -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = (doing, BarColumn(), DownloadColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
