"""The report in the terminal, and its first screen: the tables of units and models, and the explanation."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from gputrace.analysis.cause_words import cause_cell
from gputrace.analysis.groups import Group
from gputrace.analysis.report import Report, analyse, heaviest, heaviest_units
from gputrace.analysis.requests import SpanDetail
from gputrace.analysis.table.builder import build_table
from gputrace.analysis.units import UnitRow
from gputrace.analysis.wording import counted, duration, percent
from gputrace.schema.record import HOST_PHASES, STREAM_PHASES

from ..reading import open_recording
from .details import print_details
from .devices import MOST_RANKS, print_job_profile, print_ranks
from .failures import print_failures
from .generations import print_generations, print_iterations
from .open_work import print_open_work
from .rows import group_columns, say_hidden
from .terminal import Terminal, TextColumn
from .waterfall import print_slowest

MOST_ROWS = 20
_MOST_FINDINGS = 5


def usual_rows(report: Report) -> int:
    """The most rows in a table, unless `--rows` is given. A job or a profile has more tables, so each is shorter."""
    return MOST_RANKS if report.is_job or report.is_profile else MOST_ROWS


def _latency_columns(rows: Sequence[Group] | Sequence[UnitRow], failed: Sequence[int]) -> list[TextColumn]:
    return [
        TextColumn("count", [f"{row.count:,}" for row in rows]),
        TextColumn("failed", [f"{count:,}" for count in failed]),
        TextColumn("p50", [duration(row.total.p50 if row.total else None) for row in rows]),
        TextColumn("p99", [duration(row.total.p99 if row.total else None) for row in rows]),
    ]


def _print_units(terminal: Terminal, report: Report, most: int) -> None:
    units = heaviest_units(report.units, most)
    names = TextColumn(" or ".join(dict.fromkeys(unit.kind for unit in units)), [u.name for u in units], left=True)
    is_training = all(unit.kind == "step" for unit in units)  # a loop is judged by its whole run
    leading = [unit.causes[0] if is_training else unit.tail.causes[0] for unit in units]
    title = "most of its time" if is_training else "most of its slowest 1%"
    causes = TextColumn(title, [cause_cell(each._replace(name=each.subject[1])) for each in leading], left=True)
    terminal.line()
    terminal.table([names], _latency_columns(units, [unit.failed for unit in units]), [causes])
    say_hidden(terminal, len(report.units), most)


def _unit_counts(report: Report) -> str:
    counts: Counter[str] = Counter()
    for unit in report.units:
        counts[unit.kind] += unit.count
    kinds = " and ".join(counted(count, kind) for kind, count in counts.items())
    if (ranks := sum(bool(rank.steps) for rank in report.ranks)) > 1:
        kinds += f" in all on {ranks:,} ranks"
    return f"{kinds}, {sum(unit.failed for unit in report.units):,} failed"


def _task_counts(report: Report) -> str:
    counts = f"{counted(report.tasks, 'task')}, {report.failed:,} failed, {report.dropped:,} dropped"
    if report.hidden:
        counts += f", {report.hidden:,} more hidden by sampling"
    for result in ("cancelled", "abandoned", "unknown"):
        if count := sum(group.results[result] for group in report.groups):
            counts += f", {count:,} {'of unknown result' if result == 'unknown' else result}"
    return counts


def print_overview(terminal: Terminal, report: Report, most_rows: int = MOST_ROWS) -> None:
    print_open_work(terminal, report.open)
    about = "about " if report.blame.table.weighted else ""
    counts = _unit_counts(report) if report.units else _task_counts(report)
    terminal.sentence(f"gputrace: {about}{counts}, over {duration(report.end_ns - report.start_ns)}", "bold")
    for warning in report.warnings:
        terminal.sentence(f"Warning: {warning}", "yellow")
    for note in filter(None, (*report.notes, report.scope)):
        terminal.sentence(note, "dim")
    if report.units:
        _print_units(terminal, report, most_rows)
    if groups := heaviest(report.groups, most_rows):
        _print_groups(terminal, report, groups, about)
        print_generations(terminal, report, most_rows)
        print_iterations(terminal, report, most_rows)
    print_failures(terminal, report, most_rows)


def _print_groups(terminal: Terminal, report: Report, groups: Sequence[Group], about: str) -> None:
    latency = _latency_columns(groups, [group.results["failed"] for group in groups])
    shares = [
        TextColumn(phase, [percent(group.share(phase)) for group in groups], over=over)
        for over, phases in (("host, share of total", HOST_PHASES), ("stream", STREAM_PHASES))
        for phase in phases
    ]
    terminal.line()
    if report.units:
        terminal.sentence(f"{about.capitalize()}{_task_counts(report)}", "bold")
    terminal.table(group_columns(report, groups), latency, shares)
    if hidden := len(report.groups) - len(groups):
        terminal.sentence(f"... and {hidden:,} more that took less time; `gputrace report --rows N` shows more.", "dim")


def print_explanation(terminal: Terminal, report: Report, most_findings: int = _MOST_FINDINGS) -> None:
    terminal.line()
    shown = [finding for at, finding in enumerate(report.findings) if at < most_findings or finding.is_advised]
    for finding in shown:
        terminal.sentence(finding.text)
        if finding.is_advised and report.advice:
            terminal.sentence(f"Try: {report.advice}", "bold")
    if more := len(report.findings) - len(shown):
        terminal.sentence(f"... and {counted(more, 'more finding')}.", "dim")
    for sentence in report.sentences:
        terminal.sentence(sentence.text)
    if report.advice and not any(finding.is_advised for finding in shown):
        terminal.sentence(f"Try: {report.advice}", "bold")


def print_report(
    terminal: Terminal, report: Report, rows: int | None = None, slowest: Sequence[SpanDetail] = (), whole: bool = True
) -> None:
    """Print all of a report. `whole` says that no label was asked for, so that a job's profile may be brief."""
    most = rows or usual_rows(report)
    if report.is_job and report.is_profile and whole and not rows:
        print_job_profile(terminal, report)
    else:
        print_overview(terminal, report, most)
    print_details(terminal, report, most)
    print_slowest(terminal, slowest)
    print_explanation(terminal, report, most)


def as_argument(path: str | os.PathLike[str]) -> str:
    """A path as one would type it here."""
    full = Path(path).absolute()
    text = str(full.relative_to(Path.cwd()) if full.is_relative_to(Path.cwd()) else full)
    return f"./{text}" if text.startswith("-") else text


def print_summary(directory: str | os.PathLike[str], *, stderr: bool) -> None:
    """Print the first screen of a report. Raises `NothingRecorded`, having printed nothing, if there is no record."""
    with open_recording([directory]) as recording:
        table = build_table(recording)  # in this process alone, which `run` can watch and kill
    report = analyse(table, skipped=recording.skipped, notes=recording.notes)
    terminal = Terminal(stderr=stderr)
    print_overview(terminal, report, usual_rows(report))
    print_ranks(terminal, report)
    print_explanation(terminal, report)
    terminal.next_step("gputrace", "report", as_argument(directory), "--html", "report.html")
