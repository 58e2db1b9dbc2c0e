"""Say in plain words what explains a group's tail, or why the recording cannot tell."""

from collections.abc import Sequence
from itertools import zip_longest

from gputrace.analysis.cause_words import because, cause_name
from gputrace.analysis.groups import Group
from gputrace.analysis.table.table import ABSENT, Table
from gputrace.analysis.tail import Blocker, Tail
from gputrace.analysis.units import UnitRow
from gputrace.analysis.wording import percent

FEWEST_FOR_A_TAIL = 100
_WORTH_NAMING = 0.1
_PHASE_WORDS = {
    "queue": "in queue",
    "prepare": "in prepare, between dequeue and exec",
    "exec": "in exec",
    "gpu_wait": "waiting for the stream (gpu_wait)",
    "gpu": "on the device (gpu)",
    "async": "in async, after exec and any timed device work",
}


def has_a_tail(row: Group | UnitRow) -> bool:
    return row.count >= FEWEST_FOR_A_TAIL


def _behind(causes: Sequence[Blocker], group: Group) -> str:
    """The clause that names the blockers, such as `, 70% of that behind a and 20% behind b on worker`."""
    text = ""
    for cause, following in zip_longest(causes, causes[1:]):
        work = "others of the same model and action" if cause.label == group.label else cause.label
        share = percent(cause.share)
        text += f" and {share} behind {work}" if text else f", {share} of that behind {work}"
        if cause.place and (following is None or following.place != cause.place):
            text += f" on {cause.place}"
    return text


def _unexplained(table: Table, tail: Tail) -> str:
    """A sentence on why most of the wait has no blocker."""
    rows, queued = tail.rows, tail.phase == "queue"
    if not tail.complete:
        text = "The recording is sampled, so it cannot tell what was ahead: set keep_slow, or lower it."
        if noted := tail.noted_blocker:
            text += f" The slow tasks' own spans put at least {percent(noted.share)} of the wait behind {noted.label}."
        return text
    if queued and ((table.executor[rows] == ABSENT) & (table.pool[rows] == ABSENT)).all():
        return "No executor is recorded for that wait, so the recording cannot tell what caused it."
    if queued and not table.holds_executor[rows].any():
        return "A coroutine or a generator holds no executor, so the recording cannot tell what caused that wait."
    if table.dropped:
        return "The work ahead may be among the dropped tasks, so the recording cannot tell what it was."
    if queued:
        return "For most of that wait the executor was idle, or busy with work that is not traced."
    return "For most of that wait the stream ran work that is not traced, or waited for another stream."


def tail_sentence(table: Table, group: Group) -> str:
    tail, cause = group.tail, group.tail.causes[0]
    if cause.kind == "prefill":
        return f"The slowest 1% of {group.name} lost {percent(cause.share)} of their time to {cause_name(cause)}."
    if cause.kind in ("gc", "compile"):
        return f"The slowest 1% of {group.name} lost {percent(cause.share)} of their time because {because(cause)}."
    sentence = f"The slowest 1% of {group.name} spent {percent(tail.share)} of their time {_PHASE_WORDS[tail.phase]}"
    if cause.kind == "batching" and tail.phase == "queue":
        return f"{sentence}, mostly waiting for a batch to fill (inferred)."
    if tail.phase not in ("queue", "gpu_wait") or not tail.share:
        return f"{sentence}."
    explained = sum(cause.share for cause in tail.phase_blocked_by)
    named = [cause for cause in tail.phase_blocked_by[:2] if cause.share >= _WORTH_NAMING]
    if not tail.complete and explained < 0.5:
        named = []  # whichever blockers the sample happened to keep would mislead
    elif not named and explained >= 0.5:
        kinds, first = len(tail.phase_blocked_by), tail.phase_blocked_by[0]
        most = f"most of all {first.label} ({percent(first.share)})"
        return f"{sentence}, {percent(explained)} of that behind {kinds:,} kinds of work, {most}."
    sentence += _behind(named, group)
    return f"{sentence}." if explained >= 0.5 else f"{sentence}. {_unexplained(table, tail)}"
