"""Try each destination, and name the cause of a failure. Nothing is added to what a destination holds."""

import contextlib
import time

import click

from gputrace.delivery.registry import open_live_exporter
from gputrace.delivery.spool import try_writing
from gputrace.errors import ConfigError
from gputrace.settings.table import Settings

from .doctor_verdict import verdict

_TIMEOUT_S = 5.0


def check_destinations(settings: Settings) -> bool:
    """Print a line for each destination and for the spool, and return whether all of them work."""
    if not settings.export:
        click.echo("No destination to check. Name one with --export or GPUTRACE_EXPORT.")
    passed = [verdict(*_check(target, settings)) for target in settings.export]
    if settings.spool_dir:
        passed.append(verdict(*_check_spool(settings.spool_dir)))
    return all(passed)


def _check_spool(directory: str) -> tuple[bool, str]:
    try:
        try_writing(directory)
    except ConfigError as error:
        return False, str(error)
    return True, f"spool_dir {directory} can be written"


def _check(target: object, settings: Settings) -> tuple[bool, str]:
    try:
        exporter = open_live_exporter(target, settings)
    except ConfigError as error:
        return False, str(error)
    with contextlib.closing(exporter):
        exporter.deadline = time.monotonic() + _TIMEOUT_S
        outcome = exporter.check()
    if outcome.reason:
        return False, f"{exporter.name}: {outcome.reason}"
    return True, f"{exporter.name} {'answers' if exporter.remote else 'can be written'}"
