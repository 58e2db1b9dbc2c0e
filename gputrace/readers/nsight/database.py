"""Open an SQLite file without changing it, and select from tables and columns that may be absent."""

import contextlib
import gzip
import sqlite3
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gputrace.readers.context import ReadContext
from gputrace.readers.files import File
from gputrace.readers.limits import LONGEST_VALUE

_ROWS = 1000
_LONGEST_TEXT = 4096
_MOST_INFLATION, _PIECE_BYTES = 100, 1 << 20


class Unreadable(Exception):
    """The database cannot be opened. The message says why."""


class Database:
    def __init__(self, connection: sqlite3.Connection, file: File, context: ReadContext) -> None:
        self._connection, self._file, self._context = connection, file, context
        # Views and virtual tables have no root page. Selecting from one would run what the file's author wrote.
        self.tables = {
            name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage")
        }

    def columns(self, table: str) -> set[str]:
        if table not in self.tables:
            return set()
        return {row[1] for row in self._connection.execute(f"PRAGMA table_info({table})")}

    def select(self, table: str, numbers: str, texts: str = "", where: str = "1") -> Iterator[tuple[Any, ...]]:
        """The named columns of each row. What is absent or of the wrong type is None, and long text is cut."""
        if not (present := self.columns(table)):
            return
        wanted = [
            (name, f"CASE WHEN typeof([{name}]) IN ('integer', 'real') THEN CAST([{name}] AS INTEGER) END")
            for name in numbers.split()
        ]
        wanted += [(name, f"substr(CAST([{name}] AS TEXT), 1, {_LONGEST_TEXT})") for name in texts.split()]
        listed = ", ".join(expression if name in present else "NULL" for name, expression in wanted)
        cursor = self._connection.execute(f"SELECT {listed} FROM {table} WHERE {where}")
        while rows := cursor.fetchmany(_ROWS):
            self._context.events += len(rows)
            self._context.check_memory(self._file)
            yield from rows

    def strings(self, table: str, column: str) -> dict[int, str]:
        """The entries of `StringIds` that a column refers to. The whole table can have millions."""
        if column not in self.columns(table):
            return {}
        return dict(self.select("StringIds", "id", "value", f"id IN (SELECT [{column}] FROM {table})"))

    def least(self, table: str, column: str) -> int:
        if column not in self.columns(table):
            return 0
        return self._connection.execute(f"SELECT CAST(min([{column}]) AS INTEGER) FROM {table}").fetchone()[0] or 0


@contextlib.contextmanager
def opened(file: File, context: ReadContext) -> Iterator[Database]:
    # As `immutable`, it is opened with no lock and no journal, so its directory may be read-only and gains no file.
    with _unpacked(file) as path:
        uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            connection.text_factory = lambda data: data.decode(errors="replace")
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, LONGEST_VALUE)
            connection.execute("PRAGMA trusted_schema = OFF")
            yield Database(connection, file, context)


@contextlib.contextmanager
def _unpacked(file: File) -> Iterator[Path]:
    with file.open() as raw:
        if not raw.peek(2).startswith(b"\x1f\x8b"):
            yield file.path
            return
        with tempfile.NamedTemporaryFile(prefix="gputrace-") as copy, gzip.GzipFile(fileobj=raw) as packed:
            try:
                while piece := packed.read(_PIECE_BYTES):
                    if copy.tell() > _MOST_INFLATION * file.size + LONGEST_VALUE:
                        raise Unreadable(f"it unpacks to over {_MOST_INFLATION} times its size; unpack it yourself")
                    copy.write(piece)
            except (EOFError, zlib.error, gzip.BadGzipFile):
                raise Unreadable("its gzip stream is damaged or cut short") from None
            copy.flush()
            yield Path(copy.name)
