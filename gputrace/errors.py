"""The errors that gputrace raises, each with one line that names the cause, and how users' text is made safe in one."""


class ConfigError(ValueError):
    """A setting or a destination is wrong."""


class InputError(ValueError):
    """A recording cannot be read."""


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that it neither starts a line nor drives a terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
