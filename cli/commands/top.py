"""`gputrace top`: watch running programs."""

import sys
import time

import click

from ..views.json import print_json
from ..views.terminal import Terminal
from ..views.top import print_top
from ..views.top_json import top_json
from ..watching import Watched

_REFRESH_S = 1.0


@click.command("top")
@click.argument("given", metavar="[PID | DIR]", required=False)
@click.option("--once", is_flag=True, help="Print one screen and exit, as it does into a pipe")
@click.option("--json", "as_json", is_flag=True, help="Print JSON: with --once one object, or else a line each second")
def command(given: str | None, once: bool, as_json: bool) -> None:
    """Watch running programs: rates and latencies, queues, what is stuck, each thread's line, and the devices.

    It shows all your traced processes, or a process with its children, or those that write a recording. q quits.
    """
    target = Watched(given)
    target.check()
    if as_json and once:
        print_json(top_json(target.look()))
    elif as_json:
        while True:
            began = time.monotonic()
            print_json(top_json(target.look()), one_line=True)
            time.sleep(max(0.0, began + _REFRESH_S - time.monotonic()))
    elif once or not sys.stdout.isatty():
        print_top(Terminal(), target.look())
    else:
        from ..views.full_screen import show

        show(target.look, print_top, _REFRESH_S)
