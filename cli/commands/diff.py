"""`gputrace diff`: compare two recordings, and fail on a regression."""

import math
import re

import click

from gputrace.analysis.diff import DEFAULT_GATES, TIMES, UNIT_GATES, Metric, Profile, compare, profile
from gputrace.analysis.report import loss_warnings
from gputrace.analysis.statistics import STATISTICS
from gputrace.analysis.table.parallel import read_table
from gputrace.analysis.table.selection import Selection
from gputrace.errors import InputError
from gputrace.readers.context import ReadOptions

from ..reading import filter_flags, open_recording, read_flags
from ..views.diff import diff_json, print_diff
from ..views.json import print_json
from ..views.report import MOST_ROWS
from ..views.terminal import Terminal

_UNIT = "unit"  # the total of a request or an outermost group


def _threshold(text: str) -> float:
    number = text.strip().removesuffix("%")
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError("it must be a share such as 10% or 0.1")
    if "%" in text:
        return value / 100
    if value >= 1:
        raise ValueError(f"{value:g} is ambiguous. Write {value:g}% or {value * 100:g}%")
    return value


def _metrics(text: str) -> list[Metric]:
    metrics = []
    for word in text.lower().split(","):
        phase, *rest = re.split(r"[.:]", word.strip(), maxsplit=1)
        metric = Metric(phase.removesuffix("_ns"), rest[0].replace("median", "p50") if rest else "p50")
        if metric.phase not in (*TIMES, _UNIT) or metric.statistic not in STATISTICS:
            raise ValueError(f"write one of {', '.join(TIMES)}, {_UNIT}, then a dot and one of {', '.join(STATISTICS)}")
        metrics.append(metric)
    return metrics


@click.command("diff")
@click.argument("before")
@click.argument("after")
@click.option("--fail-over", type=_threshold, default="10%", metavar="SHARE", help="The slowdown that fails [10%]")
@click.option("--gate", type=_metrics, multiple=True, metavar="METRIC", help="As total.p99 [exec,gpu,unit]")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON")
@filter_flags
@click.option("--rows", type=click.IntRange(1), default=MOST_ROWS, metavar="N", help=f"Groups to show [{MOST_ROWS}]")
@read_flags
def command(
    before: str,
    after: str,
    fail_over: float,
    gate: tuple[list[Metric], ...],
    as_json: bool,
    selection: Selection,
    by: str | None,
    rows: int,
    read_options: ReadOptions,
) -> int:
    """Compare two recordings by request, model, action and phase, and generations by first_token and token_gap.

    The status is 1 if a gated metric grew by more than both --fail-over and the noise.
    """
    asked = dict.fromkeys(metric for metrics in gate for metric in metrics)
    gates = tuple(metric for metric in asked if metric.phase != _UNIT) if asked else DEFAULT_GATES
    unit_gates = (
        tuple(Metric("total", each.statistic) for each in asked if each.phase == _UNIT) if asked else UNIT_GATES
    )
    warnings: list[str] = []
    refusals: list[InputError] = []

    def read(path: str) -> list[Profile]:
        with open_recording([path], read_options) as recording:
            table = read_table(recording, by)
        if not len(table):
            raise InputError(" ".join([f"{path}: the recording holds no task.", *recording.unclosed]))
        warnings.extend(
            f"{path}: {warning}" for warning in (*loss_warnings(table, recording.skipped), *recording.unclosed)
        )
        try:
            selection.check(table)
        except InputError as refusal:
            refusals.append(refusal)
        return profile(table, gates, selection, unit_gates)

    diff = compare(read(before), read(after), gates, fail_over, unit_gates)
    if len(refusals) == 2:  # on one side only, it is a group that appeared or vanished
        raise refusals[0]
    if as_json:
        print_json(diff_json(diff, by, warnings))
    else:
        print_diff(Terminal(), diff, by, warnings, rows)
    return int(diff.regression)
