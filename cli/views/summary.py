"""The first screen of a report: the table of models, and what explains their tails."""

import os
from collections.abc import Sequence
from pathlib import Path

from gputrace.analysis.groups import Group
from gputrace.analysis.report import Report, analyse, heaviest
from gputrace.analysis.table.parallel import read_table
from gputrace.analysis.table.table import Label, shorten
from gputrace.analysis.wording import counted, duration, percent
from gputrace.schema.record import HOST_PHASES, STREAM_PHASES, AttributeValue

from ..reading import open_recording
from .terminal import Column, Terminal

MOST_ROWS = 20
_MOST_FINDINGS = 5


def label_columns(
    labels: Sequence[Label], by: str | None = None, values: Sequence[AttributeValue | None] = ()
) -> list[Column]:
    columns = [
        Column("model", [shorten(label.model or "-") for label in labels], left=True),
        Column("action", [shorten(label.action or "-") for label in labels], left=True),
    ]
    if by is not None:
        columns.append(Column(by, ["-" if value is None else shorten(str(value)) for value in values], left=True))
    return columns


def group_columns(report: Report, groups: Sequence[Group]) -> list[Column]:
    return label_columns([group.label for group in groups], report.by, [group.by_value for group in groups])


def print_overview(terminal: Terminal, report: Report, most_rows: int = MOST_ROWS) -> None:
    about = "about " if report.estimated else ""
    counts = f"{about}{counted(report.tasks, 'task')}, {report.failed:,} failed, {report.dropped:,} dropped"
    for result in ("cancelled", "abandoned", "unknown"):
        if count := sum(group.results[result] for group in report.groups):
            counts += f", {count:,} {'of unknown result' if result == 'unknown' else result}"
    terminal.sentence(f"gputrace: {counts}, over {duration(report.end_ns - report.start_ns)}", "bold")
    for warning in report.warnings:
        terminal.sentence(f"Warning: {warning}", "yellow")
    for note in report.notes:
        terminal.sentence(note, "dim")
    if not (groups := heaviest(report.groups, most_rows)):
        return
    latency = [
        Column("count", [f"{group.count:,}" for group in groups]),
        Column("failed", [f"{group.results['failed']:,}" for group in groups]),
        Column("p50", [duration(group.total.p50 if group.total else None) for group in groups]),
        Column("p99", [duration(group.total.p99 if group.total else None) for group in groups]),
    ]
    shares = [
        Column(phase, [percent(group.share(phase)) for group in groups], over=over)
        for over, phases in (("host, share of total", HOST_PHASES), ("stream", STREAM_PHASES))
        for phase in phases
    ]
    terminal.line()
    terminal.table(group_columns(report, groups), latency, shares)
    if hidden := len(report.groups) - len(groups):
        terminal.sentence(f"... and {hidden:,} more that took less time; `gputrace report --rows N` shows more.", "dim")


def print_explanation(terminal: Terminal, report: Report, most_findings: int = _MOST_FINDINGS) -> None:
    terminal.line()
    for finding in report.findings[:most_findings]:
        terminal.sentence(finding.text)
    if len(report.findings) > most_findings:
        terminal.sentence(f"... and {counted(len(report.findings) - most_findings, 'more finding')}.", "dim")
    for sentence in report.sentences:
        terminal.sentence(sentence)


def as_argument(path: str | os.PathLike[str]) -> str:
    """A path as one would type it here."""
    full = Path(path).absolute()
    text = str(full.relative_to(Path.cwd()) if full.is_relative_to(Path.cwd()) else full)
    return f"./{text}" if text.startswith("-") else text


def print_summary(directory: str | os.PathLike[str], *, stderr: bool) -> None:
    """Raises `NothingRecorded`, having printed nothing, if the directory holds no record."""
    with open_recording([directory]) as recording:
        table = read_table(recording)
    report = analyse(table, skipped=recording.skipped, notes=recording.notes)
    terminal = Terminal(stderr=stderr)
    print_overview(terminal, report)
    print_explanation(terminal, report)
    terminal.next_step("gputrace", "report", as_argument(directory), "--html", "report.html")
