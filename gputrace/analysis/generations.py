"""The figures of a group's generations: their tokens, the first of them, and the gaps between the rest."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gputrace.analysis.causes import Share, shares_of
from gputrace.analysis.intervals import ranges
from gputrace.analysis.statistics import Figures, figures
from gputrace.analysis.table.generation_columns import SHARE_UNIT
from gputrace.analysis.table.table import KEPT, Floats, Ints, Table
from gputrace.schema.causes import Cause, prefill_parts

_SLOW, _SLOW_NS = 3, 50_000_000  # times the median gap, and beyond it, at which the longest 1% are a stall
_GLARING, _GLARING_NS = 10, 250_000_000  # the same for gaps that are fewer than that
_FEWEST_GAPS = 20
_LONG_PROMPT = 128  # tokens; engines process more than this in one chunk


@dataclass(frozen=True, slots=True)
class TokenStall:
    """Gaps that are far longer than the usual one."""

    causes: tuple[Share, ...]
    lost_ns: float  # by them all
    row: int  # the generation with the longest
    long_prompts: dict[int, float]  # their shares of its time, by size


@dataclass(frozen=True, slots=True)
class GenerationFigures:
    iterations: int  # that each took part in, added up
    output_tokens: int | None  # None if the tasks produce none, as the steps of a diffusion do
    tokens_per_second: float | None  # of the whole group, from its first start to its last end
    gpu_ns_per_1000_tokens: int | None  # of output, with the time of the prompts
    first_token: Figures | None
    token_gap: Figures | None  # over every gap
    token_gap_causes: tuple[Share, ...]  # of the longest 1% of gaps
    stall: TokenStall | None


def own_entries(entries: Ints, rows: Ints) -> Ints:
    """The entries of one of the generation tables that are of these rows."""
    first, stop = (np.searchsorted(entries[:, 0], rows.astype(np.int64) + step) for step in (0, 1))
    found: Ints = entries[ranges(first, stop)]
    return found


def gap_values(table: Table, rows: Ints) -> tuple[Ints, Floats, Ints]:
    """The gaps of these generations by bucket: the length, how many gaps it stands for, and the generation's row."""
    owner, gaps, sum_ns, _ = own_entries(table.generations.buckets, rows).T
    return sum_ns // gaps, gaps * table.weight[owner], owner


def summarise_generations(table: Table, rows: Ints) -> GenerationFigures | None:
    """The figures of those of `rows` that are generations, or `None` if none is."""
    if not len(table.generations.figures) or not len(own := own_entries(table.generations.figures, rows)):
        return None
    rows, iterations, tokens, first_ns, longest_ns = own.T
    weights = table.weight[rows]
    output = float((tokens.clip(0) * weights).sum())
    period_ns = int(table.end_ns(rows).max() - table.start_ns[rows].min())
    timed = weights * (table.gpu_share_ns[rows] >= 0)  # `gpu_timing=sampled` may have left some out
    timed_tokens = float((tokens.clip(0) * timed).sum())
    gap = figures(*gap_values(table, rows)[:2])
    if gap is not None and longest_ns.max() >= 0:  # which is exact, and known of those kept as slow too
        gap = replace(gap, max=max(int(longest_ns.max()), gap.p99))
    causes, stall = _longest_gaps(table, rows, gap)
    return GenerationFigures(
        iterations=round(float((iterations.clip(0) * weights).sum())),
        output_tokens=round(output) if (tokens >= 0).any() else None,
        tokens_per_second=output / period_ns * 1e9 if output and period_ns else None,
        gpu_ns_per_1000_tokens=round(1000 * float(table.gpu_share_ns[rows] @ timed) / timed_tokens)
        if timed_tokens
        else None,
        first_token=figures(first_ns, weights),
        token_gap=gap,
        token_gap_causes=causes,
        stall=stall,
    )


def _longest_gaps(table: Table, rows: Ints, gap: Figures | None) -> tuple[tuple[Share, ...], TokenStall | None]:
    """The causes of the longest 1% of gaps, and the stall if there is one."""
    buckets = own_entries(table.generations.buckets, rows)
    buckets = buckets[np.argsort(-(buckets[:, 2] // buckets[:, 1]), kind="stable")]
    owner, gaps, sum_ns, mixes = buckets.T
    # Every generation beyond the threshold of `keep_slow` was exported, so there each stands for itself alone.
    kept_slow = table.total_ns[rows][table.kept[rows] == KEPT.index("slow")]
    is_whole = table.total_ns[owner] >= (kept_slow.min() if len(kept_slow) else np.inf)
    counts, length_ns = gaps * np.where(is_whole, 1.0, table.weight[owner]), sum_ns // gaps
    if not counts.any():
        return (), None
    wanted = math.ceil(round(gap.count if gap else float(counts.sum())) / 100)
    longest = np.minimum(counts, wanted - (np.cumsum(counts) - counts)).clip(0)
    causes = shares_of(_times(table, mixes, longest * length_ns), float(longest @ length_ns))
    usual = gap or figures(length_ns, counts)
    if usual is None or counts.sum() < _FEWEST_GAPS:
        return causes, None
    stalled = longest
    if longest @ length_ns / max(longest.sum(), 1) < max(_SLOW * usual.p50, usual.p50 + _SLOW_NS):
        stalled = counts * (length_ns >= max(_GLARING * usual.p50, _GLARING_NS))
    if not stalled.any():
        return causes, None
    lost_ns = float(stalled @ (length_ns - usual.p50))
    times, total_ns = _times(table, mixes, stalled * length_ns), float(stalled @ length_ns)
    row = int(owner[np.flatnonzero(stalled)[0]])
    return causes, TokenStall(shares_of(times, total_ns), lost_ns, row, _long_prompts(times, total_ns))


def _long_prompts(times: dict[Cause, float], total_ns: float) -> dict[int, float]:
    shares: dict[int, float] = {}
    for cause, time_ns in times.items():
        words = prefill_parts(cause.name)[1] if cause.kind == "prefill" else None
        if words and (size := int("0" + words.split()[0].replace(",", "")[:18])) >= _LONG_PROMPT:
            shares[size] = shares.get(size, 0) + time_ns / total_ns
    return shares


def _times(table: Table, mixes: Ints, time_ns: Floats) -> dict[Cause, float]:
    """Divide the time of some buckets, each by its own mix."""
    tables, taken = table.generations, time_ns > 0
    numbers, at = np.unique(mixes[taken], return_inverse=True)
    mix, cause, share = own_entries(tables.mixes, numbers).T
    sums = np.bincount(cause, np.bincount(at, time_ns[taken])[np.searchsorted(numbers, mix)] * share / SHARE_UNIT)
    return {tables.causes[code]: float(sums[code]) for code in np.flatnonzero(sums).tolist()}
