"""The sections of the report that follow its first screen: phases, marks, executors, devices and critical paths."""

from collections import Counter
from collections.abc import Sequence

from gputrace.analysis.critical_path import CriticalPath
from gputrace.analysis.groups import Group
from gputrace.analysis.occupancy import HOUR_NS, DeviceUse, ExecutorUse, bill
from gputrace.analysis.report import Report, heaviest
from gputrace.analysis.table.table import PHASES, Device, ExecutorId, Label, shorten
from gputrace.analysis.wording import counted, duration, energy, percent, three_figures

from .devices import print_device_details, print_ranks
from .health import health_columns
from .rows import by_column, group_columns, say_hidden
from .terminal import Terminal, TextColumn

_MOST_PATHS, _MOST_STEPS = 3, 8
_LONGEST_TITLE = 15


def _print_medians(terminal: Terminal, report: Report, groups: Sequence[Group]) -> None:
    columns = [
        TextColumn(phase, [duration(f.p50 if (f := g.phases[phase]) else None) for g in groups]) for phase in PHASES
    ]
    if measured := [column for column in columns if not column.is_empty]:
        terminal.heading("Median time in each phase")
        terminal.table(group_columns(report, groups), measured)


def _print_marks(terminal: Terminal, report: Report, groups: Sequence[Group], most: int) -> None:
    rows = [(group, name, figures) for group in groups for name, figures in group.marks.items()]
    if not rows:
        return
    groups, names, shown = zip(*rows[:most], strict=True)
    terminal.heading("Time to each mark")
    terminal.table(
        [*group_columns(report, groups), TextColumn("mark", [shorten(name) for name in names], left=True)],
        [
            TextColumn("count", [f"{figures.count:,.0f}" for figures in shown]),
            TextColumn("p50", [duration(figures.p50) for figures in shown]),
            TextColumn("p99", [duration(figures.p99) for figures in shown]),
        ],
    )
    say_hidden(terminal, len(rows), most)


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
    terminal.table(group_columns(report, groups), *(columns[at : at + 3] for at in range(0, len(columns), 3)))
    say_hidden(terminal, len(names), most)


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
    say_hidden(terminal, len(busy), most)


def _print_devices(terminal: Terminal, report: Report, most: int) -> None:
    if not (shown := report.devices[:most]):
        return
    terminal.heading("Devices (stream time, which includes the gaps between kernels)")
    terminal.table(_identity_columns("device", [use.device for use in shown]), _busy_columns(shown))
    say_hidden(terminal, len(report.devices), most)
    rows = [(use.device, model) for use in shown for model in use.models[: max(1, most // len(shown))]]
    if rows:
        devices, models = zip(*rows, strict=True)
        terminal.heading("Device time by model")
        names = [TextColumn("model", [shorten(model.model or "-") for model in models], left=True)]
        if report.by is not None:
            names.append(by_column(report.by, [model.by_value for model in models]))
        figures = _share_columns([(model.gpu_ns, model.share) for model in models])
        terminal.table([*_identity_columns("device", devices), *names], figures)
        say_hidden(terminal, sum(len(use.models) for use in shown), len(rows))


def _print_bill(terminal: Terminal, report: Report, most: int) -> None:
    if report.by is None or not (rows := bill(report.devices)):
        return
    shown = rows[:most]
    figures = _share_columns([(row.gpu_ns, row.share) for row in shown])
    figures.append(TextColumn("GPU-hours", [three_figures(row.gpu_ns / HOUR_NS) for row in shown]))
    if any(row.energy_j is not None for row in shown):
        figures.append(TextColumn("energy", [energy(row.energy_j) for row in shown]))
    terminal.heading(f"Device time by {shorten(report.by)}")
    terminal.table([by_column(report.by, [row.by_value for row in shown])], figures)
    say_hidden(terminal, len(rows), most)


def _print_health(terminal: Terminal, report: Report, most: int) -> None:
    if shown := report.health[:most]:
        terminal.heading("GPU health (of the whole device, read once a second)")
        terminal.table(_identity_columns("device", [each.device for each in shown]), *health_columns(shown))
        say_hidden(terminal, len(report.health), most)


def path_rows(path: CriticalPath) -> list[tuple[Label | None, str, int]]:
    """A critical path with each label once: the label, its name, and its time. The times add up to the whole."""
    times: Counter[Label] = Counter()
    for step in path.steps:
        times[step.label] += step.critical_ns
    longest = dict(times.most_common(_MOST_STEPS))
    rows: list[tuple[Label | None, str, int]] = [
        (label, f"{label}{f' x{repeats:,}' if repeats > 1 else ''}", times[label])
        for label, repeats in Counter(step.label for step in path.steps).items()
        if label in longest
    ]
    if len(times) > len(longest):
        rows.append((None, counted(len(times) - len(longest), "other step"), times.total() - sum(longest.values())))
    return [*rows, (None, "outside any step", path.outside_ns)] if path.outside_ns else rows


def _print_path(terminal: Terminal, path: CriticalPath) -> None:
    median = f"{counted(path.count, 'run')}, p50 {duration(path.total.p50 if path.total else None)}"
    terminal.heading(f"Critical path of the slowest {path.label} ({duration(path.total_ns)}; {median})")
    rows = [row[1:] for row in path_rows(path)]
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
    if not report.is_job:  # among ranks, the busiest is the one that waits longest
        if not report.is_profile:  # whose executors are its streams
            _print_executors(terminal, report, most_rows)
        _print_devices(terminal, report, most_rows)
    _print_bill(terminal, report, most_rows)
    _print_health(terminal, report, most_rows)
    print_device_details(terminal, report, most_rows)
    paths = [path for path in report.critical_paths if path.steps and not report.is_job]
    for path in paths[:_MOST_PATHS]:
        _print_path(terminal, path)
    if len(paths) > _MOST_PATHS:
        terminal.sentence(f"... and {counted(len(paths) - _MOST_PATHS, 'more critical path')} in --json", "dim")
