"""The errors that gputrace raises. Each message is one line that names the cause."""


class ConfigError(ValueError):
    """A setting or a destination is wrong."""


class InputError(ValueError):
    """A recording cannot be read."""
