"""The lines that a command prints about itself."""

import click

from gputrace.errors import printable


def say(message: str) -> None:
    """Print one line on stderr, escaped: a file's name or a server's answer may hold control characters."""
    click.echo(f"gputrace: {printable(message)}", err=True)
