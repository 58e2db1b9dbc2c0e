"""The line that `gputrace doctor` prints for a check."""

import click

from gputrace.errors import printable


def verdict(passed: bool, text: str) -> bool:
    """Print the line, and return `passed`."""
    word = click.style("ok    ", fg="green") if passed else click.style("FAILED", fg="red")
    click.echo(f"{word}  {printable(text)}")
    return passed
