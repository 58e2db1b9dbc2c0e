"""A comparison, in the terminal and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from gputrace.analysis.cause_words import at_place, cause_name
from gputrace.analysis.diff import Change, Comparison, Diff, Growth, Profile
from gputrace.analysis.groups import group_name
from gputrace.analysis.wording import counted, duration

from .json import VERSION
from .terminal import Terminal, TextColumn

_VERDICTS = {"same": "within noise", "too_few": "too few {}s", "unmeasured": "one side only"}


def _grew(growth: Growth | None) -> dict[str, Any] | None:
    if growth is None:
        return None
    times = {"before_ns": round(growth.before_ns), "after_ns": round(growth.after_ns)}
    return {**growth.cause._asdict(), "within": growth.within, **times}


def diff_json(diff: Diff, by: str | None, warnings: Sequence[str]) -> dict[str, Any]:
    def named(profile: Profile) -> dict[str, Any]:
        kind = {} if profile.kind == "task" else {"kind": profile.kind}
        return {**kind, **profile.label._asdict(), **({} if by is None else {"by": profile.by_value})}

    def counts(profile: Profile) -> dict[str, Any]:
        return {"count": profile.count, "failed": profile.failed}

    def compared(group: Comparison) -> dict[str, Any]:
        return {
            **named(group.before),
            "before": counts(group.before),
            "after": counts(group.after),
            "regression": group.regression,
            "changes": [asdict(change) | {"metric": str(change.metric)} for change in group.changes],
        }

    def listed(profiles: Sequence[Profile], of_tasks: bool) -> list[dict[str, Any]]:
        return [named(profile) | counts(profile) for profile in profiles if (profile.kind == "task") == of_tasks]

    return {
        "version": VERSION,
        "regression": diff.regression,
        "fail_over": diff.fail_over,
        "gates": list(map(str, diff.gates)),
        "by": by,
        "groups": [compared(group) for group in diff.groups if group.after.kind == "task"],
        "added": listed(diff.added, of_tasks=True),
        "removed": listed(diff.removed, of_tasks=True),
        "unit_gates": list(map(str, diff.unit_gates)),
        "units": [compared(each) | {"grew": _grew(each.grew)} for each in diff.groups if each.after.kind != "task"],
        "added_units": listed(diff.added, of_tasks=False),
        "removed_units": listed(diff.removed, of_tasks=False),
        "notes": list(warnings),
    }


def _signed(share: float | None) -> str:
    if share is None:
        return "-"
    return f"x{share + 1:,.0f}" if share >= 9 else f"{round(share * 100):+d}%"


def _interval(change: Change) -> str:
    return "-" if change.low is None else f"{_signed(change.low)} to {_signed(change.high)}"


def _tasks(profile: Profile) -> str:
    return f"{profile.count:,}" + (f" ({profile.failed:,} failed)" if profile.failed else "")


def _print_group(terminal: Terminal, group: Comparison, name: str) -> None:
    changes = group.changes
    verdicts = ["REGRESSION" if c.regression else _VERDICTS.get(c.verdict, c.verdict) for c in changes]
    measured = ["iteration" if c.metric.phase == "token_gap" else group.after.kind for c in changes]
    verdicts = list(map(str.format, verdicts, measured))
    terminal.heading(f"{name}: {_tasks(group.before)} {group.before.kind}s before, {_tasks(group.after)} after")
    terminal.table(
        [TextColumn("metric", [f"{change.metric}{' *' * change.gated}" for change in changes], left=True)],
        [
            TextColumn("before", [duration(change.before_ns) for change in changes]),
            TextColumn("after", [duration(change.after_ns) for change in changes]),
            TextColumn("change", [_signed(change.change) for change in changes]),
        ],
        [TextColumn("interval", [_interval(change) for change in changes]), TextColumn("verdict", verdicts, left=True)],
    )


def _importance(group: Comparison) -> tuple[bool, bool, float]:
    """A sort key: regressions first, then units, then the gated time that moved most in all."""
    moved = (abs((c.after_ns or 0) - (c.before_ns or 0)) for c in group.changes if c.gated)
    return not group.regression, group.after.kind == "task", -max(moved, default=0) * group.after.count


def print_diff(terminal: Terminal, diff: Diff, by: str | None, warnings: Sequence[str], most: int) -> None:
    def name(profile: Profile) -> str:
        return group_name(profile.label, by, profile.by_value)

    gates = " or ".join([*map(str, diff.gates), *(f"a request's or group's {gate}" for gate in diff.unit_gates)])
    limit = f"{diff.fail_over * 100:g}%"
    terminal.sentence(f"gputrace diff: fails if {gates} (*) grows by more than {limit} and the noise", "bold")
    for warning in warnings:
        terminal.sentence(f"Warning: {warning}", "yellow")
    groups = sorted(diff.groups, key=_importance)
    for group in groups[:most]:
        _print_group(terminal, group, name(group.before))
    terminal.line()
    if len(groups) > most:
        terminal.sentence(f"... and {counted(len(groups) - most, 'more group')}; --rows shows more.", "dim")

    judged = [any(change.gated and change.low is not None for change in group.changes) for group in groups]
    unjudged = [group.after for group, was_judged in zip(groups, judged, strict=True) if not was_judged]
    unjudged = [each for each in unjudged if (diff.gates if each.kind == "task" else diff.unit_gates)]
    lists = {"New": diff.added, "Gone": diff.removed, "Not judged, for too few measurements": unjudged}
    for title, profiles in lists.items():
        if profiles:
            names = ", ".join(f"{name(each)} ({counted(each.count, each.kind)})" for each in profiles[:most])
            more = f", and {len(profiles) - most:,} more" if len(profiles) > most else ""
            terminal.sentence(f"{title}: {names}{more}.")
    for group in groups[:most]:
        for change in (change for change in group.changes if change.regression):
            times = f"from {duration(change.before_ns)} to {duration(change.after_ns)} ({_signed(change.change)})"
            terminal.sentence(f"Regression: {name(group.before)} {change.metric} went {times}.", "bold red")
        if grew := group.grew:
            whose = f"{'the slowest 1% of ' * (grew.within == 'tail')}{name(group.before)}"
            times = f"from {duration(grew.before_ns)} to {duration(grew.after_ns)} each"
            terminal.sentence(f"What grew most in {whose}, {times}: {cause_name(grew.cause)}{at_place(grew.cause)}.")
    doubts = [(c, g.before) for g in groups for c in g.changes if c.gated and c.verdict == "same"]
    if not diff.regression and (doubts := [each for each in doubts if (each[0].high or 0) > 2 * diff.fail_over]):
        change, profile = doubts[0]
        terminal.sentence(
            f"Noise could hide {_signed(change.high)} in {name(profile)} {change.metric}"
            f"{f', and more than {limit} in {len(doubts) - 1:,} more' if doubts[1:] else ''}. "
            "Record for longer, or on a busy machine use --gate exec.p10,gpu.p10.",
            "yellow",
        )
    if not any(judged):
        terminal.sentence(f"Nothing was judged: no group has enough of {gates} in both recordings.", "yellow")
    elif not diff.regression:
        terminal.sentence("No regression.", "green")
