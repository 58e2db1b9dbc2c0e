"""The line that `gputrace doctor` prints for a check."""

import click


def verdict(passed: bool, text: str) -> bool:
    """Print the line, and return `passed`."""
    word = click.style("ok    ", fg="green") if passed else click.style("FAILED", fg="red")
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    click.echo(f"{word}  {shown}")
    return passed
