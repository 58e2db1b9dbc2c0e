"""Flags made from the settings table."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from gputrace.settings.table import TABLE, parse

Command = TypeVar("Command", bound=Callable[..., Any])


def setting_flags(*names: str) -> Callable[[Command], Command]:
    """Give a command the flags of the named settings, or of all of them. They arrive as keyword arguments."""

    def add(command: Command) -> Command:
        for name in reversed(names or tuple(TABLE)):
            row = TABLE[name]
            add_flag = click.option(
                row.flag, name, multiple=name == "export", metavar="VALUE", help=f"{row.meaning} [{row.default}]"
            )
            command = add_flag(command)
        return command

    return add


def given_settings(flags: Mapping[str, object]) -> dict[str, Any]:
    """The settings that were typed, parsed."""
    return parse({name: value for name, value in flags.items() if value not in (None, ())})
