"""The report's section on failures, in the terminal."""

from gputrace.analysis.failures import FailureRow
from gputrace.analysis.report import Report
from gputrace.analysis.table.table import shorten
from gputrace.analysis.wording import counted

from .terminal import Terminal, TextColumn

_SHORT_ID = 12  # digits, which `--trace-id` takes too


def error_name(row: FailureRow) -> str:
    if row.error_type is None or row.error_type == "_OTHER":  # OpenTelemetry's word for no known type
        return "unknown"
    return f"HTTP {row.error_type}" if row.kind == "request" and row.error_type.isdigit() else shorten(row.error_type)


def print_failures(terminal: Terminal, report: Report, most: int) -> None:
    if not (rows := report.failures[:most]):
        return
    kinds = " or ".join(dict.fromkeys(row.kind for row in rows))
    figures = [TextColumn("count", [f"{'about ' * row.estimated}{row.count:,}" for row in rows])]
    if any(row.never_ran for row in rows):
        figures.append(TextColumn("never ran", ["-" if r.never_ran is None else f"{r.never_ran:,}" for r in rows]))
    terminal.heading("Failures")
    terminal.table(
        [
            TextColumn(kinds, [row.name for row in rows], left=True),
            TextColumn("error", [error_name(row) for row in rows], left=True),
        ],
        [*figures, TextColumn("first trace", [row.trace_ids[0][:_SHORT_ID] for row in rows])],
    )
    if more := len(report.failures) - len(rows):
        terminal.sentence(f"... and {counted(more, 'rarer failure')}; `gputrace report --rows N` shows more.", "dim")
