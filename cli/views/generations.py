"""The report's tables of generations and of the engines' iterations, in the terminal."""

import math
from collections.abc import Sequence

from gputrace.analysis.iterations import IterationRow
from gputrace.analysis.report import Report, heaviest
from gputrace.analysis.statistics import Figures
from gputrace.analysis.wording import duration, percent

from .rows import group_columns, say_hidden
from .terminal import Terminal, TextColumn

# The first stands for a period with no recorded iteration.
_LEVELS, _PLAIN_LEVELS = "·▁▂▃▄▅▆▇█", "_.:-=+*#@"
_STEPS_IN_A_CELL = 2


def rate(per_second: float | None) -> str:
    if per_second is None:
        return "-"
    return f"{per_second:,.0f}" if per_second >= 99.95 else f"{per_second:.3g}"


def _times(over: str, figures: Sequence[Figures | None], *names: str) -> list[TextColumn]:
    cells = {name: [duration(getattr(each, name, None)) for each in figures] for name in names}
    return [TextColumn("longest" if name == "max" else name, cells[name], over=over) for name in names]


def print_generations(terminal: Terminal, report: Report, most: int) -> None:
    having = [group for group in report.groups if group.generation and group.generation.output_tokens is not None]
    if not (groups := heaviest(having, most)):
        return
    figures = [group.generation for group in groups if group.generation]
    output = [
        TextColumn("tokens", [f"{each.output_tokens:,}" for each in figures]),
        TextColumn("tokens/s", [rate(each.tokens_per_second) for each in figures]),
        TextColumn("gpu/1k tokens", [duration(each.gpu_ns_per_1000_tokens) for each in figures]),
    ]
    waits = _times("first token", [each.first_token for each in figures], "p50", "p99")
    waits += _times("gap between tokens", [each.token_gap for each in figures], "p50", "p99", "max")
    terminal.line()
    terminal.table(group_columns(report, groups), waits, [column for column in output if not column.is_empty])
    say_hidden(terminal, len(having), most)


def _sparkline(row: IterationRow, levels: str) -> str:
    """The batch size over the report's period, on a scale from 0 to the largest batch."""
    steps, largest, cells = row.batch_size_over_time, max(1, row.batch_size.max if row.batch_size else 0), []
    for at in range(0, len(steps), _STEPS_IN_A_CELL):
        sizes = [size for size in steps[at : at + _STEPS_IN_A_CELL] if size is not None]
        height = min(1, sum(sizes) / len(sizes) / largest) if sizes else 0
        cells.append(levels[math.ceil(height * (len(levels) - 1))])
    return "".join(cells)


def busiest_iterations(report: Report, count: int) -> list[IterationRow]:
    """The rows that took most time, in their given order. Those that only `keep_slow` kept have no figures."""
    rows = [row for row in report.iterations if row.duration]
    chosen = {row.label for row in sorted(rows, key=lambda row: -(row.duration.sum if row.duration else 0))[:count]}
    return [row for row in rows if row.label in chosen]


def print_iterations(terminal: Terminal, report: Report, most: int) -> None:
    if not (rows := busiest_iterations(report, most)):
        return
    counts = [
        TextColumn("count", [f"{row.count:,}" for row in rows]),
        TextColumn("failed", [f"{row.failed:,}" if row.failed else "-" for row in rows]),
        TextColumn("p50", [duration(row.duration.p50 if row.duration else None) for row in rows]),
        TextColumn("prefill", [percent(row.prefill_share) for row in rows]),
    ]
    levels = _LEVELS if terminal.can_print(_LEVELS) else _PLAIN_LEVELS
    sizes = [
        TextColumn("mean", [f"{r.batch_size.mean:,.1f}" if r.batch_size else "-" for r in rows], over="batch size"),
        TextColumn("max", [f"{r.batch_size.max:,}" if r.batch_size else "-" for r in rows], over="batch size"),
        TextColumn("over time", [_sparkline(row, levels) for row in rows], over="batch size"),
    ]
    names = TextColumn("iterations", [str(row.label) for row in rows], left=True)
    terminal.line()
    terminal.table([names], [column for column in counts if not column.is_empty], sizes)
    say_hidden(terminal, sum(row.duration is not None for row in report.iterations), most)
