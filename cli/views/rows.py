"""What the report's tables share: the columns that name a group, and the line for rows that are left out."""

from collections.abc import Sequence

from gputrace.analysis.groups import Group
from gputrace.analysis.report import Report
from gputrace.analysis.table.short_names import short_names
from gputrace.analysis.table.table import shorten

from .terminal import Terminal, TextColumn


def by_column(by: str, values: Sequence[object]) -> TextColumn:
    short = short_names(map(str, values))
    return TextColumn(by, ["-" if value is None else short[str(value)] for value in values], left=True)


def group_columns(report: Report, groups: Sequence[Group]) -> list[TextColumn]:
    columns = [
        TextColumn("model", [shorten(group.label.model or "-") for group in groups], left=True),
        TextColumn("action", [shorten(group.label.action or "-") for group in groups], left=True),
    ]
    if report.by is not None:
        columns.append(by_column(report.by, [group.by_value for group in groups]))
    return columns


def say_hidden(terminal: Terminal, count: int, shown: int) -> None:
    if count > shown:
        terminal.line(f"... and {count - shown:,} more", "dim")
