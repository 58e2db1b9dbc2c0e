"""Keep credentials out of what a server says, as it may repeat a request in any encoding, and only in part."""

import base64
import contextlib
import html
import re
from urllib.parse import unquote

_LONGEST_TEXT = 300
_HEAD, _PIECE = 4, 6  # how many characters give a secret away: from its start, and from anywhere in it
_SHORTEST_TOKEN = 16  # a user name this long is taken for a token
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2}))?")
_SCHEME = re.compile(r"(?:basic|bearer|apikey) +", re.IGNORECASE)


class Secrets:
    """The credentials that go with a request."""

    def __init__(self) -> None:
        self._values: list[str] = []

    def add(self, *values: str) -> None:
        self._values += filter(None, values)

    def include(self, other: "Secrets") -> None:
        self.add(*other._values)

    def add_header(self, value: str) -> None:
        """Add a header's value, and the password or key inside it, which the server may have decoded."""
        self.add(token := _SCHEME.sub("", value, count=1))
        if token == value:
            return
        with contextlib.suppress(ValueError):
            user, _, password = base64.b64decode(token, validate=True).decode(errors="replace").partition(":")
            self.add(password, user if not password or len(user) >= _SHORTEST_TOKEN else "")

    def redact(self, text: str) -> str:
        """Return the text as one short line, which ends before the first word with a piece of a secret."""
        line = _unescaped(text[: 8 * _LONGEST_TEXT])[: _LONGEST_TEXT + _PIECE]
        forms = {_folded(_unescaped(form)) for value in self._values for form in _encodings(value)}
        pieces = {form[at : at + _PIECE] for form in forms for at in range(len(form) - _PIECE + 1)}
        pieces |= {form[:_HEAD] for form in forms if len(form) >= _HEAD}
        folded = _folded(line)
        found = [at for at in range(len(line)) if {folded[at : at + _HEAD], folded[at : at + _PIECE]} & pieces]
        # A very short secret counts only as a whole word, or every text would have one.
        for short in (form for form in forms if 0 < len(form) < _HEAD):
            found += [match.start() for match in re.finditer(rf"(?<!\w){re.escape(short)}(?!\w)", folded)]
        shown = line[: line.rfind(" ", 0, min(found)) + 1] + "***" if found else line[:_LONGEST_TEXT]
        return "".join(char if char.isprintable() else "?" for char in shown)


def _encodings(secret: str) -> list[str]:
    """Return the secret as it is, misread as Latin-1, in hex, and in base64 at each offset within a longer text."""
    data = secret.encode(errors="replace")
    forms = [secret, data.decode("latin-1")]
    if len(data) >= _HEAD:
        forms.append(data.hex())
        forms += [base64.b64encode(data[skipped:]).decode().rstrip("=") for skipped in range(3)]
    return forms


def _unescaped(text: str) -> str:
    """Undo the escapes of URLs, JSON, Python and HTML, which may be nested, and make the text one line."""
    for _ in range(4):
        text = _ESCAPE.sub(lambda match: chr(int(code, 16)) if (code := match[1] or match[2]) else "", text)
        text = html.unescape(unquote(text))
    return " ".join(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").split())


def _folded(text: str) -> str:
    """Return a text of the same length that hides differences of case, and the + that a form makes of a space."""
    return "".join(char.lower()[0] for char in text.replace("+", " "))
