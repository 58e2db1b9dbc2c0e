"""Flags made from the settings table."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import click

from gputrace.settings.table import TABLE, parse

Command = TypeVar("Command", bound=Callable[..., Any])


def add_flags(command: Command, flags: Sequence[Callable[[Command], Command]]) -> Command:
    """Give a command these flags, which its help lists in this order."""
    for add_flag in reversed(flags):
        command = add_flag(command)
    return command


def setting_flags(*names: str) -> Callable[[Command], Command]:
    """Give a command the flags of the named settings, or of all of them. They arrive as keyword arguments."""
    flags = [
        click.option(row.flag, name, multiple=name == "export", metavar="VALUE", help=f"{row.meaning} [{row.default}]")
        for name, row in ((name, TABLE[name]) for name in names or TABLE)
    ]
    return lambda command: add_flags(command, flags)


def given_settings(flags: Mapping[str, object]) -> dict[str, Any]:
    """The settings that were typed, parsed."""
    return parse({name: value for name, value in flags.items() if value not in (None, ())})
