"""The report in the terminal: the tables of units and models, the sections after them, and the explanation."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from gputrace.analysis.cause_words import cause_cell
from gputrace.analysis.critical_path import CriticalPath
from gputrace.analysis.groups import Group
from gputrace.analysis.occupancy import DeviceUse, ExecutorUse
from gputrace.analysis.report import Report, analyse, heaviest, heaviest_units
from gputrace.analysis.table.builder import build_table
from gputrace.analysis.table.table import PHASES, Device, ExecutorId, Label, shorten
from gputrace.analysis.units import UnitRow
from gputrace.analysis.wording import counted, duration, percent
from gputrace.schema.record import HOST_PHASES, STREAM_PHASES

from ..reading import open_recording
from .devices import MOST_RANKS, print_device_details, print_ranks
from .terminal import Terminal, TextColumn

MOST_ROWS = 20
_MOST_FINDINGS = 5
_MOST_PATHS, _MOST_STEPS = 3, 8
_LONGEST_TITLE = 15


def usual_rows(report: Report) -> int:
    """The most rows in a table, unless `--rows` is given. A job or a profile has more tables, so each is shorter."""
    return MOST_RANKS if report.is_job or report.is_profile else MOST_ROWS


def _group_columns(report: Report, groups: Sequence[Group]) -> list[TextColumn]:
    columns = [
        TextColumn("model", [shorten(group.label.model or "-") for group in groups], left=True),
        TextColumn("action", [shorten(group.label.action or "-") for group in groups], left=True),
    ]
    if report.by is not None:
        values = ["-" if group.by_value is None else shorten(str(group.by_value)) for group in groups]
        columns.append(TextColumn(report.by, values, left=True))
    return columns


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
    leading = [unit.tail.causes[0] for unit in units]
    causes = TextColumn(
        "most of its slowest 1%", [cause_cell(each._replace(name=each.subject[1])) for each in leading], left=True
    )
    terminal.line()
    terminal.table([names], _latency_columns(units, [unit.failed for unit in units]), [causes])
    _say_hidden(terminal, len(report.units), most)


def _unit_counts(report: Report) -> str:
    counts: Counter[str] = Counter()
    for unit in report.units:
        counts[unit.kind] += unit.count
    kinds = " and ".join(counted(count, kind) for kind, count in counts.items())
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
    about = "about " if report.blame.table.weighted else ""
    counts = _unit_counts(report) if report.units else _task_counts(report)
    terminal.sentence(f"gputrace: {about}{counts}, over {duration(report.end_ns - report.start_ns)}", "bold")
    for warning in report.warnings:
        terminal.sentence(f"Warning: {warning}", "yellow")
    for note in filter(None, (*report.notes, report.scope)):
        terminal.sentence(note, "dim")
    if report.units:
        _print_units(terminal, report, most_rows)
    if not (groups := heaviest(report.groups, most_rows)):
        return
    latency = _latency_columns(groups, [group.results["failed"] for group in groups])
    shares = [
        TextColumn(phase, [percent(group.share(phase)) for group in groups], over=over)
        for over, phases in (("host, share of total", HOST_PHASES), ("stream", STREAM_PHASES))
        for phase in phases
    ]
    terminal.line()
    if report.units:
        terminal.sentence(f"{about.capitalize()}{_task_counts(report)}", "bold")
    terminal.table(_group_columns(report, groups), latency, shares)
    if hidden := len(report.groups) - len(groups):
        terminal.sentence(f"... and {hidden:,} more that took less time; `gputrace report --rows N` shows more.", "dim")


def print_explanation(terminal: Terminal, report: Report, most_findings: int = _MOST_FINDINGS) -> None:
    terminal.line()
    for finding in report.findings[:most_findings]:
        terminal.sentence(finding.text)
    if len(report.findings) > most_findings:
        terminal.sentence(f"... and {counted(len(report.findings) - most_findings, 'more finding')}.", "dim")
    for sentence in report.sentences:
        terminal.sentence(sentence.text)
    if report.advice:
        terminal.sentence(f"Try: {report.advice}", "bold")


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
    print_overview(terminal, report)
    print_ranks(terminal, report)
    print_explanation(terminal, report)
    terminal.next_step("gputrace", "report", as_argument(directory), "--html", "report.html")


def _say_hidden(terminal: Terminal, count: int, shown: int) -> None:
    if count > shown:
        terminal.line(f"... and {count - shown:,} more", "dim")


def _print_medians(terminal: Terminal, report: Report, groups: Sequence[Group]) -> None:
    columns = [
        TextColumn(phase, [duration(f.p50 if (f := g.phases[phase]) else None) for g in groups]) for phase in PHASES
    ]
    if measured := [column for column in columns if not column.is_empty]:
        terminal.heading("Median time in each phase")
        terminal.table(_group_columns(report, groups), measured)


def _print_marks(terminal: Terminal, report: Report, groups: Sequence[Group], most: int) -> None:
    rows = [(group, name, figures) for group in groups for name, figures in group.marks.items()]
    if not rows:
        return
    groups, names, shown = zip(*rows[:most], strict=True)
    terminal.heading("Time to each mark")
    terminal.table(
        [*_group_columns(report, groups), TextColumn("mark", [shorten(name) for name in names], left=True)],
        [
            TextColumn("count", [f"{figures.count:,.0f}" for figures in shown]),
            TextColumn("p50", [duration(figures.p50) for figures in shown]),
            TextColumn("p99", [duration(figures.p99) for figures in shown]),
        ],
    )
    _say_hidden(terminal, len(rows), most)


def _print_timings(terminal: Terminal, report: Report, groups: Sequence[Group], most: int) -> None:
    if not (groups := [group for group in groups if group.timings]):
        return
    names = sorted({name for group in groups for name in group.timings})
    prefixes = {name[: name.rfind(".") + 1] for name in names}
    shared = prefixes.pop() if len(prefixes) == 1 else ""
    columns = [
        TextColumn(
            shorten(name.removeprefix(shared).removesuffix("_ns"), _LONGEST_TITLE),
            [duration(group.timings[name].p50 if name in group.timings else None) for group in groups],
        )
        for name in names[:most]
    ]
    terminal.heading(f"Median of each attribute {shared}*_ns")
    terminal.table(_group_columns(report, groups), *(columns[at : at + 3] for at in range(0, len(columns), 3)))
    _say_hidden(terminal, len(names), most)


def _identity_columns(title: str, places: Sequence[ExecutorId] | Sequence[Device]) -> list[TextColumn]:
    """The columns that name executors or devices, with whatever else it takes to tell the rows apart."""
    columns = [TextColumn(title, [shorten(place.name) for place in places], left=True)]
    for part in ("host", "pid", "uuid", "instance"):
        cells = [str(getattr(place, part, None) or "-") for place in places]
        ambiguous = len(set(zip(*(column.cells for column in columns), strict=True))) < len(set(places))
        if len(set(cells)) > 1 and (ambiguous or part == "host"):
            columns.append(TextColumn(part, cells, left=True))
    return columns


def _busy_columns(uses: Sequence[ExecutorUse] | Sequence[DeviceUse]) -> list[TextColumn]:
    busy = TextColumn("busy", [duration(use.busy_ns) for use in uses])
    return [busy, TextColumn("of the time", [percent(use.busy_share) for use in uses])]


def _share_columns(parts: Sequence[tuple[int, float]]) -> list[TextColumn]:
    times = TextColumn("time", [duration(time_ns) for time_ns, _ in parts])
    return [times, TextColumn("share", [percent(share) for _, share in parts])]


def _print_executors(terminal: Terminal, report: Report, most: int) -> None:
    busy = [use for use in report.executors if use.busy_ns]
    if not (shown := busy[:most]):
        return
    figures = _busy_columns(shown)
    if any(use.workers > 1 for use in shown):
        figures.append(TextColumn("workers", [str(use.workers) for use in shown]))
    terminal.heading("Executors")
    terminal.table(_identity_columns("executor", [use.executor for use in shown]), figures)
    _say_hidden(terminal, len(busy), most)


def _print_devices(terminal: Terminal, report: Report, most: int) -> None:
    if not (shown := report.devices[:most]):
        return
    terminal.heading("Devices (stream time, which includes the gaps between kernels)")
    terminal.table(_identity_columns("device", [use.device for use in shown]), _busy_columns(shown))
    _say_hidden(terminal, len(report.devices), most)
    rows = [(use.device, model) for use in shown for model in use.models[: max(1, most // len(shown))]]
    if rows:
        devices, models = zip(*rows, strict=True)
        terminal.heading("Device time by model")
        names = TextColumn("model", [shorten(model.model or "-") for model in models], left=True)
        figures = _share_columns([(model.gpu_ns, model.share) for model in models])
        terminal.table([*_identity_columns("device", devices), names], figures)
        _say_hidden(terminal, sum(len(use.models) for use in shown), len(rows))


def _print_path(terminal: Terminal, path: CriticalPath) -> None:
    median = f"{counted(path.count, 'run')}, p50 {duration(path.total.p50 if path.total else None)}"
    terminal.heading(f"Critical path of the slowest {path.label} ({duration(path.total_ns)}; {median})")
    times: Counter[Label] = Counter()
    for step in path.steps:
        times[step.label] += step.critical_ns
    repeats = Counter(step.label for step in path.steps)
    longest = dict(times.most_common(_MOST_STEPS))
    rows = [(f"{label}{f' x{n:,}' if n > 1 else ''}", times[label]) for label, n in repeats.items() if label in longest]
    if len(times) > len(longest):
        rows.append((counted(len(times) - len(longest), "other step"), times.total() - sum(longest.values())))
    if (between := path.total_ns - times.total()) > 0:
        rows.append(("outside any step", between))
    steps = TextColumn("step" if path.linked else "step (order inferred)", [name for name, _ in rows], left=True)
    terminal.table([steps], _share_columns([(time, time / max(1, path.total_ns)) for _, time in rows]))
    terminal.line(f"trace {path.trace_id}", "dim")


def print_details(terminal: Terminal, report: Report, most_rows: int) -> None:
    groups = heaviest(report.groups, most_rows)
    if not (report.is_job or report.is_profile):
        _print_medians(terminal, report, groups)
    _print_marks(terminal, report, groups, most_rows)
    _print_timings(terminal, report, groups, most_rows)
    print_ranks(terminal, report, most_rows)
    if not report.is_job:  # where the busiest is the one that waits longest
        if not report.is_profile:  # whose executors are its streams
            _print_executors(terminal, report, most_rows)
        _print_devices(terminal, report, most_rows)
    print_device_details(terminal, report, most_rows)
    paths = [path for path in report.critical_paths if path.steps and not report.is_job]
    for path in paths[:_MOST_PATHS]:
        _print_path(terminal, path)
    if len(paths) > _MOST_PATHS:
        terminal.sentence(f"... and {counted(len(paths) - _MOST_PATHS, 'more critical path')} in --json", "dim")
