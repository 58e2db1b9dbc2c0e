"""The `gputrace` command. Each subcommand is the `command` of the module with its name, imported when it is used."""

import importlib
import os
import re
import sys

import click

from gputrace.errors import ConfigError, InputError
from gputrace.version import VERSION

from .messages import say

_COMMANDS = ("run", "demo", "top", "report", "diff", "export", "dashboards", "doctor")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f".commands.{cmd_name}", __package__).command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(VERSION, prog_name="gputrace")
@click.pass_context
def gputrace(context: click.Context) -> None:
    """See where each request to a GPU service spent its time, and what it waited behind."""
    # Nothing that we create may be writable by everybody. `run` gives its command the umask that we were given.
    context.obj = given = os.umask(0o022)
    os.umask(given if given & 0o002 else given | 0o022)


def _refuse(message: str) -> int:
    # After a space in place of a comma, a destination is taken for an argument, which messages repeat.
    message = re.sub(r"(https?:/+)(?:\S*@)?([^\s?]*)(?:\?\S*)?", r"\1\2", message)
    say(message)
    return 2


def _run() -> int:
    try:
        status = gputrace.main(prog_name="gputrace", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        return 2
    except click.ClickException as error:
        return _refuse(" ".join(error.format_message().split()))
    except (ConfigError, InputError) as error:
        return _refuse(str(error))
    except click.Abort:
        return 130
    except MemoryError:
        return _refuse("There is not enough memory.")
    except OSError as error:
        return _refuse(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error))
    return status if isinstance(status, int) else 0


def main() -> None:
    """Run a command. Bad usage or input gives status 2 and one line."""
    sys.exit(_run())
