"""Users' text stays text in a log or a terminal."""


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that it neither starts a line nor drives a terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
