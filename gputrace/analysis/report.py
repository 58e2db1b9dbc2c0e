"""Analyse a recording once. The terminal, JSON and HTML views only format the result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gputrace.analysis.blame import Blame
from gputrace.analysis.causes import Causes
from gputrace.analysis.critical_path import CriticalPath, critical_paths
from gputrace.analysis.device_findings import with_devices
from gputrace.analysis.devices import DeviceDetail, device_details
from gputrace.analysis.explanation import Explanation, Sentence, explain
from gputrace.analysis.failures import FailureRow, summarise_failures
from gputrace.analysis.findings import Finding, find_causes
from gputrace.analysis.groups import Group, summarise_groups
from gputrace.analysis.health import DeviceHealth, device_health
from gputrace.analysis.health_findings import health_verdicts
from gputrace.analysis.iterations import IterationRow, summarise_iterations
from gputrace.analysis.memory import with_memory_findings
from gputrace.analysis.occupancy import DeviceUse, ExecutorUse, device_use, executor_use
from gputrace.analysis.open_work import OpenRow, staleness, still_open
from gputrace.analysis.ranks import RankRow, summarise_ranks
from gputrace.analysis.readings import reading_series
from gputrace.analysis.refusals import is_refused
from gputrace.analysis.reservations import with_reservations
from gputrace.analysis.starvation import with_starvation
from gputrace.analysis.steps import outside_loops
from gputrace.analysis.stragglers import Straggler, find_straggler
from gputrace.analysis.table.builder import build_table
from gputrace.analysis.table.selection import EVERYTHING, Selection
from gputrace.analysis.table.table import ABSENT, GROUP, REQUEST, RESULTS, Ints, Table, shorten
from gputrace.analysis.units import UnitRow, summarise_units
from gputrace.analysis.wording import counted
from gputrace.schema.record import Record

_MOST_NAMED = 3


@dataclass(frozen=True, slots=True)
class Report:
    tasks: int
    failed: int
    dropped: int
    hidden: int
    skipped_records: int
    estimated: bool
    start_ns: int  # the period that is reported, since the Unix epoch
    end_ns: int
    by: str | None
    open: tuple[OpenRow, ...]  # what was stuck when the recording ended, and what waited
    units: tuple[UnitRow, ...]
    groups: tuple[Group, ...]
    failures: tuple[FailureRow, ...]
    iterations: tuple[IterationRow, ...]
    executors: tuple[ExecutorUse, ...]
    devices: tuple[DeviceUse, ...]
    device_details: tuple[DeviceDetail, ...]  # one for each of `devices`
    health: tuple[DeviceHealth, ...]  # of the devices that were read
    ranks: tuple[RankRow, ...]
    straggler: Straggler | None
    critical_paths: tuple[CriticalPath, ...]
    warnings: tuple[str, ...]  # what is missing from the recording; shown first
    notes: tuple[str, ...]  # what was assumed
    sentences: tuple[Sentence, ...]  # on what is slow, the most telling last
    advice: str | None
    findings: tuple[Finding, ...]  # the costliest first
    rows: Ints = field(repr=False, compare=False)  # the tasks that are reported
    blame: Blame = field(repr=False, compare=False)
    causes: Causes = field(repr=False, compare=False)

    @property
    def leading_rows(self) -> Ints:
        """What `--slowest` chooses among: the requests and steps, and the tasks outside them."""
        if not (requests := [unit.rows for unit in self.units if unit.kind != "group"]):
            return self.rows
        rows = np.concatenate(requests)
        return np.concatenate((rows, self.rows[~np.isin(self.causes.members.unit_of(self.rows), rows)]))

    @property
    def is_job(self) -> bool:
        """Whether several ranks ran steps or kernels, so that a row for each rank says most."""
        return sum(bool(rank.steps or any(each.kernels for each in rank.devices)) for rank in self.ranks) > 1

    @property
    def is_profile(self) -> bool:
        """Whether the tasks are all kernels and copies."""
        return bool(len(self.rows) and (self.blame.table.kernel[self.rows] != ABSENT).all())

    def telling_ranks(self, count: int) -> list[RankRow]:
        """The late ranks, and others from the shortest time in collectives to the longest, in their given order."""
        late = (self.straggler.rank, *self.straggler.also[: count // 2]) if self.straggler else ()
        others = [rank for rank in self.ranks if rank.rank not in late]
        others.sort(key=lambda rank: (rank.collective_ns or 0, rank.device_busy_ns or 0))
        spread = np.linspace(0, len(others) - 1, max(0, min(count - len(late), len(others)))).round()
        chosen = {*late, *(others[int(at)].rank for at in spread)}
        return [rank for rank in self.ranks if rank.rank in chosen]

    @property
    def has_engine_generations(self) -> bool:
        """Whether some generations are timed from their arrival at an engine, which is what a person waited for."""
        return any(group.generation and group.phases["queue"] for group in self.groups)

    @property
    def scope(self) -> str | None:
        """A warning against taking a task's time for what a person waited."""
        if self.groups and not self.causes.members.is_unit.any() and not self.has_engine_generations:
            return "Only model calls and other tasks were seen, so the figures leave out the time around them."
        return None


def heaviest_units(units: Sequence[UnitRow], count: int) -> list[UnitRow]:
    """The units that took most time, requests and steps first, and the most frequent first among those."""
    chosen = sorted(units, key=lambda unit: -(unit.total.sum if unit.total else 0))[:count]
    return sorted(chosen, key=lambda unit: (unit.kind == "group", -unit.count))


def heaviest(groups: Sequence[Group], count: int) -> list[Group]:
    """The groups with the largest share of either the tasks' time or the work, in their given order."""
    measured = [(group.total, group.phases["exec"], group.phases["gpu"]) for group in groups]
    times = np.array([[figures.sum if figures else 0 for figures in each] for each in measured]).reshape(-1, 3)
    shares = (times / times.sum(axis=0).clip(min=1)).max(axis=1)
    return [groups[at] for at in sorted(np.argsort(-shares, kind="stable")[:count])]


def loss_warnings(table: Table, skipped: int) -> Iterator[str]:
    if table.dropped:
        reasons = ", ".join(f"{shorten(reason)}: {count:,}" for reason, count in sorted(table.dropped.items()))
        yield f"{counted(sum(table.dropped.values()), 'task')} dropped ({reasons}). The figures leave them out."
    if table.hidden:
        yield (
            f"{'About ' * table.weighted}{counted(table.hidden, 'task')} hidden by OpenTelemetry parents that were not "
            "sampled. The figures leave them out. Set parent_sampling=ignore (GPUTRACE_PARENT_SAMPLING) to record them."
        )
    if skipped:
        yield f"{counted(skipped, 'torn or corrupt record')} skipped."


def _notes(table: Table, rows: Ints, serving_rows: Ints) -> Iterator[str]:
    if table.weighted:
        requests = int((table.kind == REQUEST).sum())
        also = f" and {counted(requests, 'request')}" if requests else ""
        yield f"Sampled: counts and figures are estimated from {counted(len(rows), 'recorded task')}{also}."
    for reason in table.no_watchdog[:1]:
        yield f"There was no watchdog, so more of the time is unknown: {shorten(reason, 200).rstrip('.')}."
    if len(refused := rows[is_refused(table, rows)]):
        count = counted(max(len(refused), round(float(table.weight[refused].sum()))), "refused task")
        yield f"The latencies leave out {count}, which failed at once without running."
    if inferred := int(table.queue_inferred[serving_rows].sum()):
        yield (
            f"The queue time of {counted(inferred, 'task')} is inferred: the items that a consumer took from a queue "
            "were assigned to the next traced work it did."
        )
    if len(overlapped := rows[table.gpu_overlapped[rows]]):
        labels = sorted({str(table.labels[label]) for label in np.unique(table.label[overlapped]).tolist()})
        names = ", ".join(labels[:_MOST_NAMED]) + ", ..." * (len(labels) > _MOST_NAMED)
        yield (
            f"The device time of {counted(len(overlapped), 'task')} ({names}) is a guess: execs of different threads "
            "overlapped on one stream, so gpu may include another thread's work, and the shares may be split wrongly. "
            "Give each thread its own stream to tell them apart."
        )


def _explain_tasks(
    causes: Causes, units: Sequence[UnitRow], groups: Sequence[Group], findings: Sequence[Finding]
) -> Explanation:
    """Explain all but a profiler's kernels, to which talk of tails and queues does not apply."""
    table = causes.table
    if table.kernels:
        profiled = np.unique(table.process[table.kernel != ABSENT])
        units = [unit for unit in units if table.process[unit.rows[0]] not in profiled]
    return explain(causes, units, _without_kernels(table, groups), findings)


def _without_kernels(table: Table, groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if table.kernel[group.rows[0]] == ABSENT]


def analyse(
    source: Table | Iterable[Record], selection: Selection = EVERYTHING, *, skipped: int = 0, notes: Iterable[str] = ()
) -> Report:
    """Make the report on the selected tasks. `skipped` and `notes` come from the reader of the recording."""
    table = source if isinstance(source, Table) else build_table(source)
    selection.check(table)
    rows, period = selection.rows(table), selection.period_ns(table)
    blame = Blame(table)
    causes = Causes(blame)
    units, groups = summarise_units(causes, selection), summarise_groups(causes, rows)
    readings = list(reading_series(table, period))
    health = tuple(device_health(table, series) for series in readings)
    energies_j = {each.code: each.energy_j for each in health}
    devices = device_use(blame, rows, replace(selection, models=(), actions=()).rows(table), period, energies_j)
    details = device_details(causes, devices, period)
    ranks = summarise_ranks(causes, details, period)
    straggler = find_straggler(causes, ranks)
    serving_groups, serving_rows = outside_loops(causes, groups, rows)
    serving_rows = serving_rows[table.kernel[serving_rows] == ABSENT]
    findings = find_causes(blame, _without_kernels(table, serving_groups), serving_rows, period)
    explanation = with_starvation(_explain_tasks(causes, units, groups, findings), blame, serving_rows)
    verdicts = {series.code: health_verdicts(table, series) for series in readings}
    explanation = with_devices(explanation, table, details, straggler, verdicts)
    explanation = with_memory_findings(explanation, causes, selection)
    weights, open_rows = table.weight[rows], still_open(table, selection)
    explanation = explanation.without_calm() if open_rows else with_reservations(explanation, table, units, groups)
    iterations = summarise_iterations(table, rows, period)
    return Report(
        tasks=round(float(weights.sum())),
        failed=round(float(weights[table.result[rows] == RESULTS.index("failed")].sum())),
        dropped=sum(table.dropped.values()),
        hidden=table.hidden,
        skipped_records=skipped,
        estimated=table.estimated,
        start_ns=period[0],
        end_ns=period[1],
        by=table.by,
        open=open_rows,
        units=units,
        groups=groups,
        failures=summarise_failures(causes, selection),
        devices=devices,
        device_details=details,
        health=health,
        ranks=ranks,
        straggler=straggler,
        iterations=iterations,
        executors=executor_use(blame, np.concatenate([rows, *(each.rows for each in iterations)]), period),
        critical_paths=critical_paths(table, selection.rows(table, GROUP)),
        warnings=(*staleness(table), *loss_warnings(table, skipped)),
        notes=(*notes, *_notes(table, rows, serving_rows)),
        sentences=explanation.sentences,
        advice=explanation.advice,
        findings=tuple(sorted(explanation.findings, key=lambda finding: -finding.cost_ns)),
        rows=rows,
        blame=blame,
        causes=causes,
    )
