"""The settings: their table, their parsers, and where their values come from."""

from gputrace.settings.table import TABLE, Settings, parse

__all__ = ["TABLE", "Settings", "parse"]
