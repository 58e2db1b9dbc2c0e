"""The report as one HTML file that needs no network."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from gputrace.analysis.cause_words import cause_cell
from gputrace.analysis.device_work import summed_times
from gputrace.analysis.explanation import Sentence
from gputrace.analysis.idle_words import idle_cell, idle_name
from gputrace.analysis.occupancy import HOUR_NS, bill
from gputrace.analysis.open_work import open_sentences
from gputrace.analysis.report import Report, heaviest, heaviest_units
from gputrace.analysis.sentences import FEWEST_FOR_A_TAIL
from gputrace.analysis.table.short_names import short_names
from gputrace.analysis.table.table import shorten
from gputrace.analysis.tail import TAIL_PHASES
from gputrace.analysis.wording import counted, duration, energy, percent, three_figures
from gputrace.schema.record import HOST_PHASES, STREAM_PHASES
from gputrace.version import VERSION

from ..details import path_rows
from ..failures import error_name
from ..generations import busiest_iterations, rate
from ..health import GIB, of_limit, throttling
from .charts import batch_size_over_time, batch_sizes, device_time_ns, latency, phase_shares, queue_depth
from .health import health_charts
from .names import Names
from .subjects import Subjects
from .timeline import PageTimeline
from .timeline_rows import MOST_FAILURE_ROWS

_ASSETS = Path(__file__).with_name("assets")
_LARGEST_PAGE = 4_800_000
_MOST_ROWS = 200  # of a table
_MOST_OPENINGS = 5
# In rows. The later ones are for recordings with very many long names.
_TIMELINE_BUDGETS = (24_000, 16_000, 8_000, 2_000, 200)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(
        duration=duration, percent=percent, counted=counted, shorten=shorten, rate=rate, number="{:,.0f}".format
    )
    environment.globals.update(
        cause_cell=cause_cell,
        idle_cell=idle_cell,
        idle_name=idle_name,
        summed_times=summed_times,
        short_names=short_names,
        open_sentences=open_sentences,
        error_name=error_name,
        path_rows=path_rows,
        bill=bill,
        energy=energy,
        of_limit=of_limit,
        throttling=throttling,
        three_figures=three_figures,
        FEWEST_FOR_A_TAIL=FEWEST_FOR_A_TAIL,
        GIB=GIB,
        HOUR_NS=HOUR_NS,
        MOST_FAILURE_ROWS=MOST_FAILURE_ROWS,
        MOST_ROWS=_MOST_ROWS,
        asset=lambda name: Markup((_ASSETS / name).read_text(encoding="utf-8")),
        HOST_PHASES=HOST_PHASES,
        STREAM_PHASES=STREAM_PHASES,
        TAIL_PHASES=TAIL_PHASES,
        VERSION=VERSION,
    )
    return environment.get_template("report.html.j2")


def _wanted(report: Report, sentences: Sequence[Sentence]) -> list[int]:
    """The rows to which the page's buttons lead, and on which its timeline may open, the most telling first."""
    rows = [sentence.task for sentence in sentences if sentence.task is not None]
    rows += [int(unit.tail.rows[0]) for unit in report.units if unit.kind == "step"][:_MOST_OPENINGS]
    return rows + [int(group.tail.rows[0]) for group in heaviest(report.groups, _MOST_OPENINGS)]


def render_html(report: Report) -> bytes:
    table = report.blame.table
    names, subjects, template = Names(report, table), Subjects(report), _template()
    sentences = report.sentences[::-1]  # the most telling, which a terminal ends on, is first
    device_times = {id(group): device_time_ns(table, group) for group in report.groups}
    # In a profile a task's time includes its wait behind earlier kernels, so only its device time is its own.
    costs = device_times if report.is_profile else {id(g): g.total and round(g.total.sum) for g in report.groups}
    groups = sorted(heaviest(report.groups, _MOST_ROWS), key=lambda group: -(costs[id(group)] or 0))
    context = {
        "report": report,
        "names": names,
        "subjects": subjects,
        "units": heaviest_units(report.units, _MOST_ROWS),
        "groups": groups,
        "generations": [each for each in groups if each.generation and each.generation.output_tokens is not None],
        "iterations": busiest_iterations(report, _MOST_ROWS),
        "shares": [phase_shares(table, group) for group in groups],
        "device_times": [device_times[id(group)] for group in groups],
        "sentences": sentences,
        "batches": batch_sizes(report, table),
        "started": datetime.fromtimestamp(report.start_ns // 10**9, UTC),
        "span_ns": max(1, report.end_ns - report.start_ns),
    }
    data = {
        "span_ns": context["span_ns"],
        "subjects": [latency(report, subject) for subject in subjects.all],
        "depth": queue_depth(report, table, names),
        "health": health_charts(report, names),
        "batch_size": batch_size_over_time(report, names),
    }
    timeline = PageTimeline(report, names, subjects, _wanted(report, sentences)) if groups or report.units else None
    for budget in _TIMELINE_BUDGETS:
        data["timeline"] = timeline and timeline.data(budget)
        if len(page := template.render(context, data=data).encode(errors="replace")) <= _LARGEST_PAGE:
            break
    return page
