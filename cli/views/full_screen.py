"""Redraw a view on the terminal's alternate screen, until `q` or Ctrl-C."""

import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from threading import Thread
from typing import TypeVar

from rich.console import Console
from rich.live import Live
from rich.text import Text

from .terminal import Terminal

_State = TypeVar("_State")
_KEYS_EVERY_S = 0.1


class _Lines(Terminal):
    """Keeps the lines in place of printing them."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[Text] = []

    def write(self, line: Text) -> None:
        self.lines.append(line)


def show(look: Callable[[], _State], draw: Callable[[Terminal, _State, int], None], refresh_s: float) -> None:
    """`draw` is given the screen's height. Looking may take seconds, so keys and a new size do not wait for it."""
    state, console = look(), Console()
    coming: Future[_State] | None = None
    due, drawn_for = time.monotonic() + refresh_s, None
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # so that the terminal is put back
    with (
        contextlib.suppress(KeyboardInterrupt),
        _single_keys() as keys,
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            if drawn_for != console.size:
                drawn_for, screen = console.size, _Lines()
                draw(screen, state, console.height)
                live.update(Text("\n", no_wrap=True).join(screen.lines), refresh=True)
            if select.select(keys, [], [], _KEYS_EVERY_S)[0] and os.read(keys[0], 1) in (b"q", b"Q", b""):
                return
            if coming is None and time.monotonic() >= due:
                coming, due = _in_background(look), time.monotonic() + refresh_s
            if coming is not None and wait([coming], 0).done:
                state, coming, drawn_for = coming.result(), None, None


def _in_background(work: Callable[[], _State]) -> Future[_State]:
    """Call `work` on a daemon thread, as exit would wait for a pool's."""
    future: Future[_State] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


@contextlib.contextmanager
def _single_keys() -> Iterator[list[int]]:
    """Yield the descriptors from which keys come: standard input, if it is a terminal."""
    if not os.isatty(0):
        yield []
        return
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield [0]
    finally:
        with contextlib.suppress(termios.error):  # the terminal has hung up
            termios.tcsetattr(0, termios.TCSAFLUSH, before)
