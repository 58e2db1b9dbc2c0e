"""The findings on device memory: what ran out of it, and whether the allocator's retries go with slow execs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gputrace.analysis.causes import Causes
from gputrace.analysis.explanation import Explanation
from gputrace.analysis.findings import Finding
from gputrace.analysis.intervals import run_starts, split_by
from gputrace.analysis.memory_words import at_failure, memory_advice
from gputrace.analysis.table.selection import Selection
from gputrace.analysis.table.table import (
    GROUP,
    ITERATION,
    KINDS,
    MOST_ANCESTORS,
    PART,
    REQUEST,
    RESULTS,
    STEP,
    TASK,
    Ints,
    Table,
)
from gputrace.analysis.wording import counted, duration
from gputrace.schema.memory import RETRIES_KEY

_MOST_FINDINGS = 3  # on running out
_FEWEST_RETRIED, _FEWEST_OTHERS = 3, 10
_SLOW, _NOTICEABLE_NS = 2, 1_000_000  # times the median, and more than it


def _selected(table: Table, selection: Selection, *kinds: int) -> Ints:
    return np.concatenate([selection.rows(table, kind) for kind in kinds])


def _innermost(causes: Causes, rows: Ints) -> Ints:
    """Those of the rows that enclose none of the others, as an exception fails every span that it passes through."""
    above = rows
    for _ in range(MOST_ANCESTORS):
        above = causes.members.parent[above]
        above = np.unique(above[above >= 0])
        rows = np.setdiff1d(rows, above)
    return rows


def _usual_size(table: Table, row: int) -> str:
    """How the size of a span compares with those like it that succeeded."""
    size = table.size[row]
    if size < 0 or table.batch_size[row] > 1:  # a member's own size says little of its batch's
        return ""
    like = (table.label == table.label[row]) & (table.kind == table.kind[row]) & (table.size >= 0)
    sizes = table.size[like & (table.result == RESULTS.index("ok"))]
    if not len(sizes):
        return ""
    if size > sizes.max():
        return f" The largest recorded size that succeeded is {sizes.max():,}."
    return " Others as large succeeded."


def _out_of_memory(causes: Causes, selection: Selection) -> Iterator[Finding]:
    table = causes.table
    rows = _innermost(causes, np.array(list(table.out_of_memory)))
    rows = np.intersect1d(rows, _selected(table, selection, TASK, ITERATION, REQUEST, STEP, GROUP))
    rows = rows[np.lexsort((table.span_ids[rows], table.end_ns(rows)))]
    alike = [rows[at] for _, at in split_by(table.label[rows].astype(np.int64) * len(KINDS) + table.kind[rows])]
    for own in sorted(alike, key=lambda own: (-len(own), table.labels[table.label[own[0]]].order))[:_MOST_FINDINGS]:
        first, weights = int(own[0]), causes.members.weight[own]
        count = counted(max(round(float(weights.sum())), len(own)), KINDS[table.kind[first]])
        noted = table.out_of_memory[first]
        yield Finding(
            "out_of_memory",
            f"{table.labels[table.label[first]]} ran out of device memory in {'about ' * bool((weights != 1).any())}"
            f"{count}, {'first ' * (len(own) > 1)}in trace {table.trace_id(first)}. {at_failure(noted)}"
            f"{_usual_size(table, first)}{memory_advice(noted)}",
            float(table.total_ns @ table.weight),  # all the time there is, as a failure outranks any delay
        )


def _execs(table: Table, rows: Ints) -> Ints:
    """One row for each exec that succeeded, which the members of a batch share. One that ran out always retried."""
    rows = rows[(table.phase_ns["exec"][rows] >= 0) & (table.result[rows] == RESULTS.index("ok"))]
    keys = table.process[rows], table.thread[rows], table.interval_ns("exec", rows)[0]
    order = np.lexsort(keys)
    firsts: Ints = rows[order][run_starts(*(key[order] for key in keys))]
    return firsts


def _retries(table: Table, selection: Selection) -> Iterator[Finding]:
    retried_rows = table.allocator[RETRIES_KEY].rows
    rows = _selected(table, selection, TASK, ITERATION, PART)
    for code in np.unique(table.label[retried_rows]).tolist():
        execs = _execs(table, rows[table.label[rows] == code])
        exec_ns, has_retried = table.phase_ns["exec"][execs], np.isin(execs, retried_rows)
        others_ns = exec_ns[~has_retried & (table.weight[execs] > 0)]  # not those kept for being slow
        if has_retried.sum() < _FEWEST_RETRIED or len(others_ns) < _FEWEST_OTHERS:
            continue
        usual_ns, retried_ns = float(np.median(others_ns)), float(np.median(exec_ns[has_retried]))
        if retried_ns < (slow_ns := max(_SLOW * usual_ns, usual_ns + _NOTICEABLE_NS)):
            continue
        is_slow = exec_ns >= slow_ns
        text = (
            f"PyTorch's allocator retried in {(is_slow & has_retried).sum():,} of the {is_slow.sum():,} slow recorded "
            f"execs of {table.labels[code]}. An exec with a retry took {duration(retried_ns)}, against "
            f"{duration(usual_ns)} as a rule. A retry waits for the device and empties the cache, because memory is "
            "nearly full. Use less, or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )
        yield Finding(
            "allocator_retries", text, float(table.weight[execs][has_retried].sum()) * (retried_ns - usual_ns)
        )


def with_memory_findings(explanation: Explanation, causes: Causes, selection: Selection) -> Explanation:
    """Add the findings on memory. A run that has one is not healthy, however even its times are."""
    table = causes.table
    findings = (
        *(_out_of_memory(causes, selection) if table.out_of_memory else ()),
        *(_retries(table, selection) if RETRIES_KEY in table.allocator else ()),
    )
    if not findings:
        return explanation
    sentences = explanation.without_calm().sentences
    return replace(explanation, sentences=sentences, findings=(*findings, *explanation.findings))
