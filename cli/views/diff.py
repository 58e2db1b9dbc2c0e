"""A comparison, in the terminal and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from gputrace.analysis.diff import Change, Comparison, Diff, Profile
from gputrace.analysis.groups import group_name
from gputrace.analysis.wording import counted, duration

from .json import VERSION
from .terminal import Terminal, TextColumn

_VERDICTS = {"same": "within noise", "too_few": "too few tasks", "unmeasured": "one side only"}


def diff_json(diff: Diff, by: str | None, warnings: Sequence[str]) -> dict[str, Any]:
    def named(profile: Profile) -> dict[str, Any]:
        return {**profile.label._asdict(), **({} if by is None else {"by": profile.by_value})}

    def counts(profile: Profile) -> dict[str, Any]:
        return {"count": profile.count, "failed": profile.failed}

    groups = [
        {
            **named(group.before),
            "before": counts(group.before),
            "after": counts(group.after),
            "regression": group.regression,
            "changes": [asdict(change) | {"metric": str(change.metric)} for change in group.changes],
        }
        for group in diff.groups
    ]
    return {
        "version": VERSION,
        "regression": diff.regression,
        "fail_over": diff.fail_over,
        "gates": list(map(str, diff.gates)),
        "by": by,
        "groups": groups,
        "added": [named(profile) | counts(profile) for profile in diff.added],
        "removed": [named(profile) | counts(profile) for profile in diff.removed],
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
    terminal.heading(f"{name}: {_tasks(group.before)} tasks before, {_tasks(group.after)} after")
    terminal.table(
        [TextColumn("metric", [f"{change.metric}{' *' * change.gated}" for change in changes], left=True)],
        [
            TextColumn("before", [duration(change.before_ns) for change in changes]),
            TextColumn("after", [duration(change.after_ns) for change in changes]),
            TextColumn("change", [_signed(change.change) for change in changes]),
        ],
        [TextColumn("interval", [_interval(change) for change in changes]), TextColumn("verdict", verdicts, left=True)],
    )


def _importance(group: Comparison) -> tuple[bool, float]:
    """A sort key: regressions first, then the gated time that moved most in all."""
    moved = (abs((c.after_ns or 0) - (c.before_ns or 0)) for c in group.changes if c.gated)
    return not group.regression, -max(moved, default=0) * group.after.count


def print_diff(terminal: Terminal, diff: Diff, by: str | None, warnings: Sequence[str], most: int) -> None:
    def name(profile: Profile) -> str:
        return group_name(profile.label, by, profile.by_value)

    gates, limit = " or ".join(map(str, diff.gates)), f"{diff.fail_over * 100:g}%"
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
    lists = {"New": diff.added, "Gone": diff.removed, "Not judged, for too few measurements": unjudged}
    for title, profiles in lists.items():
        if profiles:
            names = ", ".join(f"{name(profile)} ({counted(profile.count, 'task')})" for profile in profiles[:most])
            more = f", and {len(profiles) - most:,} more" if len(profiles) > most else ""
            terminal.sentence(f"{title}: {names}{more}.")
    for group in groups[:most]:
        for change in (change for change in group.changes if change.regression):
            times = f"from {duration(change.before_ns)} to {duration(change.after_ns)} ({_signed(change.change)})"
            terminal.sentence(f"Regression: {name(group.before)} {change.metric} went {times}.", "bold red")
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
