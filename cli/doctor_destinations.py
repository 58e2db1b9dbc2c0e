"""Try each destination, and name the cause of a failure. Nothing is added to what a destination holds."""

import contextlib
import time

import click

from gputrace.errors import ConfigError
from gputrace.pipeline.plugins import open_live_exporter
from gputrace.settings import Settings

_TIMEOUT_S = 5.0


def check_destinations(settings: Settings) -> bool:
    """Print a line for each destination, and return whether all of them work."""
    if not settings.export:
        click.echo("No destination to check. Name one with --export or GPUTRACE_EXPORT.")
    working = True
    for target in settings.export:
        ok, text = _check(target, settings)
        line = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
        click.echo(f"{click.style('ok    ', fg='green') if ok else click.style('FAILED', fg='red')}  {line}")
        working &= ok
    return working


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
