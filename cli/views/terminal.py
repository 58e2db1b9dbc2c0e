"""Text and tables that fit the terminal, in which nothing from a recording can act as markup or a control code."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from gputrace.analysis.table.short_names import short_names
from gputrace.analysis.table.table import shorten
from gputrace.errors import printable

_PIPE_WIDTH = 100
_NARROWEST, _NARROWEST_NAME = 40, 12
_GAP = "  "
_BEFORE_UNIT = re.compile(r"(?<=\d) (?=[nµum]?s\b)")
_GLUE = "\ue000"  # a space at which no line breaks; `printable` keeps it out of other text


def _quote(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    plain = (chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(plain)}'"


@dataclass(slots=True)
class TextColumn:
    title: str
    cells: Sequence[str]
    left: bool = False  # names go left, and are shortened to fit; figures go right
    over: str = ""  # a heading that neighbours share

    @property
    def width(self) -> int:
        return max(map(cell_len, (self.title, *self.cells)))

    @property
    def is_empty(self) -> bool:
        return all(cell == "-" for cell in self.cells)

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(self.width, self.width)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        """Draw the whole column as one cell, since names are shortened so that they still differ from each other."""
        cells, width = [self.title, *self.cells], options.max_width
        if self.left:
            # Names that differ only in their middle or near their end would look alike with their middle cut out.
            ends = [f"...{cell[3 - width :]}" if len(cell) > width else cell for cell in self.cells]
            short = short_names(self.cells, width)
            choices = (self.cells, ends, [short[cell] for cell in self.cells])
            fitted = ([fit(cell, width) for cell in choice] for choice in choices)
            cells = [fit(self.title, width), *max(fitted, key=lambda choice: len(set(choice)))]
        yield Text("\n".join(cells), no_wrap=True)


def fit(name: str, width: int) -> str:
    """The name, shortened in its middle or padded, to fill exactly `width` cells."""
    return set_cell_size(shorten(name, width * len(name) // max(1, cell_len(name))), width)


def _width(columns: Sequence[TextColumn]) -> int:
    return sum(column.width for column in columns) + len(_GAP) * (len(columns) - 1)


class Terminal:
    """Standard output, standard error or a file, with its width, encoding and colour."""

    def __init__(self, *, stderr: bool = False, file: TextIO | None = None) -> None:
        stream = file or (sys.stderr if stderr else sys.stdout)
        self._console = Console(file=stream, highlight=False, soft_wrap=True, force_jupyter=False)
        sized = stream.isatty() or os.environ.get("COLUMNS", "").isdigit()
        self.width = max(_NARROWEST, self._console.width) if sized else _PIPE_WIDTH
        self.lines_written = 0
        self._plain = bool(os.environ.get("NO_COLOR") or file)

    def safe(self, text: str) -> str:
        """The text as it will be printed, so that it can be measured."""
        encoding = self._console.encoding
        text = printable(text if encoding.startswith("utf") else text.replace("µs", "us"))
        return text.encode(encoding, "backslashreplace").decode(encoding)

    def can_print(self, text: str) -> bool:
        return self.safe(text) == text

    def line(self, text: str = "", style: str = "") -> None:
        self.lines_written += 1
        self.write(Text(self.safe(text).rstrip(), "" if self._plain else style))

    def write(self, line: Text) -> None:
        self._console.print(line)

    def sentence(self, text: str, style: str = "") -> None:
        glued = Text(_BEFORE_UNIT.sub(_GLUE, self.safe(text)))
        for number, line in enumerate(glued.wrap(self._console, self.width - len(_GAP))):
            self.line(_GAP * bool(number) + line.plain.replace(_GLUE, " "), style)

    def heading(self, text: str) -> None:
        self.line()
        self.sentence(text, "bold")

    def next_step(self, *words: str | os.PathLike[str]) -> None:
        """Print a command to paste, quoted and never wrapped."""
        self.line("Next: " + " ".join(_quote(os.fspath(word)) for word in words), "cyan")

    def table(self, names: Sequence[TextColumn], *blocks: Sequence[TextColumn]) -> None:
        """Print blocks of columns side by side. If too wide, unmeasured columns go, then each block gets a table."""
        for column in (*names, *(column for block in blocks for column in block)):
            column.title, column.cells = self.safe(column.title), [self.safe(cell) for cell in column.cells]
        figures = [column for block in blocks for column in block]
        if _width([*names, *figures]) > self.width:
            figures = [column for column in figures if not column.is_empty]
        if _width([*names, *figures]) <= self.width:
            self._print([*names, *figures])
            return
        blocks = tuple(kept for block in blocks if (kept := [column for column in block if not column.is_empty]))
        for number, block in enumerate(blocks or [[]]):
            if number:
                self.line()
            self._print([*names, *block])

    def _print(self, columns: Sequence[TextColumn]) -> None:
        table = Table(box=None, show_header=False, padding=(0, len(_GAP), 0, 0))
        for column in columns:
            table.add_column(justify="left" if column.left else "right", no_wrap=not column.left)
        table.add_row(*columns)
        # A line that is too long is better than a figure that is cut.
        least = _width(columns) - sum(max(0, column.width - _NARROWEST_NAME) for column in columns if column.left)
        width = min(_width(columns), max(self.width, least))
        if over := self._headings(columns, width):
            self.line(over, "dim")
        options = self._console.options.update_width(width + len(_GAP))
        for number, line in enumerate(self._console.render_lines(table, options)):
            self.line("".join(segment.text for segment in line), "" if number else "dim")

    def _headings(self, columns: Sequence[TextColumn], width: int) -> str:
        """The line of shared headings. Each starts over its first column, or further left if it must to fit."""
        line, room = "", self.width
        for at in reversed(range(len(columns))):
            if (over := columns[at].over) and (not at or over != columns[at - 1].over):
                offset = max(0, min(width - _width(columns[at:]), room - len(over)))
                line, room = " " * offset + over + line[offset + len(over) :], offset - len(_GAP)
        return line
