"""Find the row of each span's parent, and of each span that it ran after, from their ids."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gputrace.analysis.table.table import ABSENT, Ints, Sparse

Ids: TypeAlias = NDArray[np.uint64]


def _salt(trace_ids: Ids) -> Ids:
    """A number for each trace that makes its span ids unique. The multipliers keep sequential ids from cancelling."""
    return (trace_ids[:, 0] * np.uint64(0x9E3779B97F4A7C15) + trace_ids[:, 1]) * np.uint64(0xBF58476D1CE4E5B9)


def has_duplicates(trace_ids: Ids, span_ids: Ids) -> bool:
    keys = np.sort(span_ids + _salt(trace_ids))
    return bool((keys[1:] == keys[:-1]).any())


def _find(keys: Ids, wanted: Ids) -> Ints:
    if not len(wanted):
        return np.empty(0, int)
    order = np.argsort(keys)
    rows = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
    return np.where(keys[rows] == wanted, rows, ABSENT)


def relation_columns(trace_ids: Ids, span_ids: Ids, parent_ids: Ids, followers: Ints, linked: Ids) -> dict[str, Any]:
    """A table's `parent` and `after`. Each row in `followers` ran after the span at its position in `linked`."""
    children = np.flatnonzero(parent_ids)
    if not len(children) and not len(followers):
        return {"parent": np.broadcast_to(np.int32(ABSENT), len(span_ids)), "after": Sparse(followers, followers)}
    keys = _salt(trace_ids)
    parent_ids, link_ids = parent_ids[children] + keys[children], linked + keys[followers]
    keys += span_ids
    parent = np.full(len(span_ids), ABSENT, np.int32)
    parent[children], earlier = _find(keys, parent_ids), _find(keys, link_ids)
    earlier[earlier < 0] = _find(span_ids, linked[earlier < 0])  # a link may lead to another trace
    return {"parent": parent, "after": Sparse(followers[earlier >= 0], earlier[earlier >= 0])}
