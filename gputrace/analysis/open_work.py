"""What was still open when a recording ended, in rows and in words."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gputrace.analysis.table.selection import Selection
from gputrace.analysis.table.short_names import distinct_labels
from gputrace.analysis.table.table import RESULTS, Label, Table, shorten
from gputrace.analysis.wording import counted, duration
from gputrace.schema.attributes import RANK_KEY
from gputrace.schema.open_work import OpenWork
from gputrace.schema.record import AttributeValue, Record

_STALE_NS = 5_000_000_000
_MOST_SENTENCES = 3
_WAITING_PHASES = ("queue", "gpu_wait")


class OpenRow(NamedTuple):
    """Open work that is alike, in any number of processes. All but `spans` and `processes` is the oldest's."""

    kind: str
    label: Label
    phase: str
    spans: int
    age_ns: int
    silence_ns: int  # since it last made progress
    where: str | None
    stack: tuple[str, ...]  # innermost first
    stuck_on: str | None
    trace_id: str
    host: AttributeValue | None
    pid: AttributeValue | None
    rank: AttributeValue | None
    processes: int = 1

    @classmethod
    def of(
        cls,
        work: OpenWork,
        now_ns: int,
        host: AttributeValue | None,
        pid: AttributeValue | None,
        rank: AttributeValue | None,
    ) -> "OpenRow":
        return cls(
            work.kind,
            Label(work.model, work.action),
            work.phase,
            work.spans,
            max(0, now_ns - work.start_ns),
            max(0, now_ns - work.progress_ns),
            work.where,
            tuple((work.stack or "").splitlines()),
            work.stuck_on,
            work.trace_id,
            host,
            pid,
            rank,
        )

    @property
    def process(self) -> str | None:
        if self.rank is not None:
            return f"rank {self.rank}"
        return None if self.pid is None else f"process {self.pid}"


def combine(rows: Iterable[OpenRow]) -> tuple[OpenRow, ...]:
    """Add up the rows of several processes. Stuck work comes first, that on a device before the rest, then by age."""
    alike: dict[object, OpenRow] = {}
    for row in sorted(rows, key=lambda row: -row.age_ns):
        key = row.kind, row.label, row.phase, row.where, row.stuck_on
        first = alike.setdefault(key, row)
        if first is not row:
            alike[key] = first._replace(spans=first.spans + row.spans, processes=first.processes + 1)
    return tuple(sorted(alike.values(), key=lambda row: (row.stuck_on is None, row.stuck_on != "device")))


def row_of(record: Record) -> OpenRow:
    host, pid, rank = map(record.resource.get, ("host.name", "process.pid", RANK_KEY))
    return OpenRow.of(OpenWork.from_record(record), record.end_ns, host, pid, rank)


def still_open(table: Table, selection: Selection) -> tuple[OpenRow, ...]:
    """The last report of each process, unless its stuck work has since ended. One that exit abandoned has not."""
    rows: list[OpenRow] = []
    behind_others: list[OpenRow] = []  # in processes that only wait for the workers of their pools
    for report in table.open_reports.values():
        left = [record for record in report if record.open_count and not _has_ended(table, record)]
        if any(record.stuck_on and selection.admits(table, record) for record in left):
            rows += map(row_of, left)
        elif any(record.stuck_on for record in left) and (chosen := [r for r in left if selection.admits(table, r)]):
            rows += map(row_of, [record for record in left if record.stuck_on] + chosen)  # and what they wait behind
        elif not any(record.stuck_on for record in report):
            behind_others += [row_of(record) for record in left if selection.admits(table, record)]
    hosts = {row.host for row in rows}
    rows += [row for row in behind_others if row.host in hosts]
    labels = distinct_labels([row.label for row in rows])
    return combine([row._replace(label=label) for row, label in zip(rows, labels, strict=True)])


def _has_ended(table: Table, record: Record) -> bool:
    if record.open_count != 1 or not record.stuck_on or not record.parent_span_id:
        return False
    rows = np.flatnonzero(table.span_ids == np.uint64(int(record.parent_span_id, 16)))
    return bool((table.result[rows] != RESULTS.index("abandoned")).any())


def staleness(table: Table) -> Iterator[str]:
    """A warning if processes are still recording, but nothing has ended in them lately."""
    if table.written_at_ns is not None and len(table):
        silence_ns = table.written_at_ns - int((table.start_ns + table.total_ns).max())
        if silence_ns >= _STALE_NS:
            yield (
                f"The recording is stale: its program is running, but the last recorded work ended "
                f"{duration(silence_ns)} ago. It is idle or hung; `gputrace top` shows which."
            )


def open_sentences(rows: Sequence[OpenRow]) -> list[str]:
    """A sentence for each of the first rows that are stuck, and one for all that waits."""
    stuck, waiting = [row for row in rows if row.stuck_on], [row for row in rows if not row.stuck_on]
    sentences = [stuck_sentence(row) for row in stuck[:_MOST_SENTENCES]]
    if more := sum(row.spans for row in stuck[_MOST_SENTENCES:]):
        sentences.append(f"{more:,} more {'is' if more == 1 else 'are'} stuck; --json lists them.")
    if waiting := [row for row in waiting if row.phase in _WAITING_PHASES or row.kind == "task"]:
        parts = [
            f"{counted(row.spans, row.kind)} {'in' if row.kind == 'item' else 'of'} {row.label}"
            for row in waiting[:_MOST_SENTENCES]
        ]
        if others := sum(row.spans for row in waiting[_MOST_SENTENCES:]):
            parts.append(f"{others:,} more")
        sentences.append(f"Waiting: {', '.join(parts)}, for up to {duration(max(row.age_ns for row in waiting))}.")
    return sentences


def stuck_sentence(row: OpenRow) -> str:
    name = f"the {row.label} {row.kind}" if row.kind in ("request", "step", "group", "iteration") else str(row.label)
    count = f" ({row.spans:,} of them)" * (row.spans > 1)
    whose = f"{row.processes:,} processes" if row.processes > 1 else row.process
    state = {
        "queue": "nothing has taken it from its queue",
        "prepare": "it was dequeued, and its exec has not begun",
        "async": "its exec has ended, and nothing has completed it",
        "gpu": "its work was launched, and the stream has not finished it",
    }.get(row.phase)
    place = f": {state}" if state else ""
    if row.where:
        place += f"{', and its worker is' if state else ','} at {shorten(row.where, 120)}"
    within = f" in {whose}" if whose else ""
    return f"Stuck on the {row.stuck_on}: {name}{count}{within} made no progress for {duration(row.silence_ns)}{place}."
