"""A cursor over text that arrives in pieces, for JSON that is too large to load whole, or that is not quite JSON."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from gputrace.readers.limits import LONGEST_VALUE, excess

_LOOKAHEAD = 4096  # no pattern that is searched for needs more than this to match
_STRIDE = 8 << 20  # the most that is read between two looks at the limits
_DECODER = json.JSONDecoder(parse_float=Decimal, strict=False)
_SURROGATE = re.compile("[\ud800-\udfff]")


class Malformed(ValueError):
    """The text at the cursor is not a JSON value."""


class OverLimit(Malformed):
    """The value at the cursor is too large, or nested too deeply, to read. The message says which."""


class TooLarge(OverLimit):
    """The value at the cursor would take too much memory."""


class Scanner:
    """A cursor over pieces of text. `text[at:]` has been read and not yet used; callers move `at` forward."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self._pieces = iter(pieces)
        self._dropped = 0
        self.text = ""
        self.at = 0

    @property
    def position(self) -> int:
        """How many characters lie before the cursor."""
        return self._dropped + self.at

    def fill(self, wanted: int) -> bool:
        """Read until `wanted` characters lie after the cursor, and return whether there are that many."""
        have = len(self.text) - self.at
        if have >= wanted:
            return True
        more = []
        while have < wanted and (piece := next(self._pieces, None)) is not None:
            more.append(piece)
            have += len(piece)
        if more:
            self.text, self._dropped, self.at = "".join([self.text[self.at :], *more]), self.position, 0
        return have >= wanted

    def put_back(self, text: str) -> None:
        """Move back over the text that was passed last, which the caller has kept."""
        self.text, self._dropped, self.at = text + self.text[self.at :], self.position - len(text), 0

    def seek(self, position: int) -> None:
        """Move forward to a `position`, or to the end."""
        while self._dropped + len(self.text) < position:
            self.at = len(self.text)
            if not self.fill(1):
                return
        self.at = position - self._dropped

    def find(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Move to the start of the next match, or to the end. What is passed is not kept, however long."""
        while not (match := pattern.search(self.text, self.at)):
            self.at = max(self.at, len(self.text) - _LOOKAHEAD)
            if not self.fill(len(self.text) - self.at + 1):
                self.at = len(self.text)
                return None
        self.at = match.start()
        return match

    def line_end(self) -> int:
        """The index in `text` at which the cursor's line ends, or is cut off for its size."""
        while (end := self.text.find("\n", self.at)) < 0:
            have = len(self.text) - self.at
            if not excess(self.text, self.at, len(self.text)):
                self.fill(have + 1 + min(have, _STRIDE))
            if len(self.text) - self.at == have:
                return len(self.text)
        return end

    def value(self, limit: int = LONGEST_VALUE) -> tuple[Any, str]:
        """Take the JSON object, array or string at the cursor, and return it with its text. Fractions are exact."""
        # The decoder gets a slice, since it counts every line before an error: quadratic in a file full of them.
        size = 1024
        while True:
            more = self.fill(size)
            end = min(self.at + size, len(self.text))
            if problem := excess(self.text, self.at, end):  # the value may end before the limit is reached
                ends = range(self.at, end, _LOOKAHEAD)
                end = ends[bisect_left(ends, True, key=lambda at: bool(excess(self.text, self.at, at))) - 1]
            window = self.text[self.at : end]
            try:
                value, length = _DECODER.raw_decode(window)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(window) - 16
                if not ((more or problem) and cut_short):
                    raise Malformed from None
            except RecursionError:
                raise OverLimit("its JSON is nested too deeply") from None
            except (ValueError, ArithmeticError):  # a number with thousands of digits
                raise Malformed from None
            else:
                self.at += length
                return value, window[:length]
            if problem or size >= limit:
                raise TooLarge(problem or f"one record is longer than {limit >> 20} MiB")
            size = min(size * 8, size + _STRIDE, limit)


def valid_text(text: str) -> str:
    """The text without lone surrogates, which JSON escapes can spell and UTF-8 cannot."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
