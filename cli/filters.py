"""The flags that choose the tasks of a report or a comparison."""

import functools
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, cast

import click

from gputrace.analysis.table.selection import Moment, Selection
from gputrace.settings import units

from .options import Command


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


_FLAGS = (
    click.option("--model", "models", multiple=True, metavar="NAME", help="Only this model; repeat it, or use *"),
    click.option("--action", "actions", multiple=True, metavar="NAME", help="Only this action"),
    click.option(
        "--since", type=_moment, metavar="TIME", help="From 10s after the start, -10s from the end, or a date"
    ),
    click.option("--until", type=_moment, metavar="TIME", help="Only tasks enqueued before this time"),
    click.option("--by", metavar="ATTRIBUTE", help="Split each model by an attribute, such as model_version"),
)


def filter_flags(command: Command) -> Command:
    """They arrive as the keyword arguments `selection` and `by`."""

    @functools.wraps(command)
    def with_selection(
        *, models: Sequence[str], actions: Sequence[str], since: Moment | None, until: Moment | None, **keywords: Any
    ) -> Any:
        return command(selection=Selection(tuple(models), tuple(actions), since, until), **keywords)

    for add_flag in reversed(_FLAGS):
        add_flag(with_selection)
    return cast(Command, with_selection)
