"""Divide a profiler trace into its processes, of which it has several if a tool merged the traces of ranks."""

import dataclasses
import hashlib
import re
from collections import defaultdict

import numpy as np

from gputrace.readers.context import ReadContext
from gputrace.readers.kineto.events import ProfilerTrace, count
from gputrace.readers.profiles.events import ABSENT, CALL_WIDTH, WORK_WIDTH, Events, Rows, column, launches, rows

_NUMBER = re.compile(r"([A-Za-z]*)[\W_]{0,2}([0-9]{1,9})")
_MOST_PIDS = 256


def processes(document: ProfilerTrace, context: ReadContext) -> list[Events]:
    """The processes that have work, each with what is known of its rank."""
    tagged = {tag: events for tag, events in document.by_tag.items() if events.work}
    found = [(tag, process) for tag, events in tagged.items() for process in _by_pid(events, context)]
    for _, events in found:
        events.base_ns = max(0, count(document.about.get("baseTimeNanoseconds")))
        if events.pid is None:
            events.pid = next((count(pid) for pid, _ in events.threads if count(pid) != ABSENT), None)
    if len(found) == 1 and not found[0][0]:  # a merged trace repeats the header of just one of its ranks
        events, rank = found[0][1], count(document.about.get("rank"))
        events.host, events.rank = document.about.get("host_name"), None if rank == ABSENT else rank
    elif found:
        for (_, events), rank in zip(found, _ranks(found, context), strict=True):
            events.rank = rank
    return [events for _, events in found]


def _ranks(found: list[tuple[str, Events]], context: ReadContext) -> list[int]:
    numbers = [{name.upper(): int(digits) for name, digits in _NUMBER.findall(tag)} for tag, _ in found]
    for name in ("RANK", "TP", *numbers[0]):
        if len(set(ranks := [each.get(name, ABSENT) for each in numbers]) - {ABSENT}) == len(found):
            return ranks
    context.note("A merged profiler trace does not give its ranks, so they are numbered by their labels and devices.")
    keys = [
        (each.get("PP", 0), each.get("DP", 0), each.get("TP", 0), *each.values(), count(events.devices()[0]))
        for each, (_, events) in zip(numbers, found, strict=True)
    ]
    ranks_in_order: list[int] = np.argsort(sorted(range(len(keys)), key=keys.__getitem__)).tolist()
    return ranks_in_order


def _by_pid(events: Events, context: ReadContext) -> list[Events]:
    """Work names its device and not its process, so each device goes to the process whose launches fit it best."""
    work, calls = rows(events.work, WORK_WIDTH), rows(events.calls, CALL_WIDTH)
    pids, pid_of_thread = _numbered([pid for pid, _ in events.threads])
    callers = np.unique(pid_of_call := pid_of_thread[calls[:, 2]]).tolist()
    if len(callers) < 2:
        return [events]
    calls_of = {caller: calls[pid_of_call == caller] for caller in callers[:_MOST_PIDS]}
    device_of_work = _numbered([f"{device} {pid}" for device, _, pid in events.streams])[1][work[:, 2]]
    owned: dict[int, list[Rows]] = defaultdict(list)
    for device in np.unique(device_of_work)[:_MOST_PIDS]:
        mine = work[device_of_work == device]
        fits = {caller: _fit(mine, its_calls) for caller, its_calls in calls_of.items()}
        owned[max(fits, key=lambda caller: (fits[caller][0], caller not in owned, fits[caller][1]))].append(mine)
    if len(owned) < 2 or sum(len(table) for tables in owned.values() for table in tables) < len(work):
        context.note("A profiler trace holds several processes that cannot be told apart, so its labels may be wrong.")
        return [events]
    return [
        dataclasses.replace(
            events,
            pid=None if (pid := count(pids[caller])) == ABSENT else pid,
            work=column(np.concatenate(tables)),
            calls=column(calls_of[caller]),
        )
        for caller, tables in owned.items()
    ]


def _numbered(texts: list[str]) -> tuple[list[str], Rows]:
    """The distinct texts, and the place of each text among them."""
    places = {text: at for at, text in enumerate(sorted(set(texts)))}
    return list(places), np.array([places[text] for text in texts], np.int64)


def _fit(work: Rows, calls: Rows) -> tuple[int, int]:
    """How much of the work follows a launch among these calls, and then how closely the closest does."""
    launched_ns = launches(work, calls)[0]
    delays_ns = (work[:, 0] - launched_ns)[(launched_ns != ABSENT) & (launched_ns <= work[:, 0])]
    return len(delays_ns), -int(delays_ns.min()) if len(delays_ns) else 0


def fingerprints(events: Events) -> set[tuple[bytes, str, int | None]]:
    """What a process has in common in its own file and in a merged one, which may have moved its clock or its rank."""
    work = rows(events.work, WORK_WIDTH)
    digest = hashlib.blake2b(work[np.lexsort((work[:, 1], work[:, 3]))][:, [1, 3]].tobytes()).digest()
    return {(digest, "rank", events.rank), (digest, f"start on {events.devices()}", int(work[:, 0].min()) // 1000)}
