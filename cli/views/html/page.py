"""The report as one HTML file that needs no network."""

from datetime import UTC, datetime
from pathlib import Path

import jinja2
from markupsafe import Markup

from gputrace.analysis.cause_words import cause_cell
from gputrace.analysis.device_work import summed_times
from gputrace.analysis.idle_words import idle_cell, idle_name
from gputrace.analysis.report import Report, heaviest, heaviest_units
from gputrace.analysis.table.table import shorten
from gputrace.analysis.tail import TAIL_PHASES
from gputrace.analysis.wording import counted, duration, percent
from gputrace.schema.record import HOST_PHASES, STREAM_PHASES
from gputrace.version import VERSION

from ..generations import busiest_iterations, rate
from .charts import batch_sizes, latency, phase_shares, queue_depth
from .generations import batch_size_over_time
from .names import Names
from .timeline import timeline

_ASSETS = Path(__file__).with_name("assets")
_LARGEST_PAGE = 4_800_000
_MOST_GROUPS = 200
_MOST_SUBJECTS = 5  # groups, on whose slowest tasks the timeline may open
_TIMELINE_BUDGETS = (24_000, 8_000, 2_000, 200)  # rows; the later ones are for recordings with very many long names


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
        asset=lambda name: Markup((_ASSETS / name).read_text(encoding="utf-8")),
        HOST_PHASES=HOST_PHASES,
        STREAM_PHASES=STREAM_PHASES,
        TAIL_PHASES=TAIL_PHASES,
        VERSION=VERSION,
    )
    return environment.get_template("report.html.j2")


def render_html(report: Report) -> bytes:
    table = report.blame.table
    names, template = Names(report, table), _template()
    charts = {"latency": latency(report, table), "depth": queue_depth(report, table, names)}
    charts["batch_size"] = batch_size_over_time(report, names)
    sentences = report.sentences[::-1]  # the most telling, which a terminal ends on, is first
    subjects = [sentence.task for sentence in sentences if sentence.task is not None and sentence.task in report.rows]
    subjects += [int(group.tail.rows[0]) for group in heaviest(report.groups, _MOST_SUBJECTS)]
    groups = sorted(report.groups, key=lambda group: -(group.total.sum if group.total else 0))[:_MOST_GROUPS]
    context = {
        "report": report,
        "names": names,
        "units": heaviest_units(report.units, _MOST_GROUPS),
        "groups": groups,
        "generations": [each for each in groups if each.generation and each.generation.output_tokens is not None],
        "iterations": busiest_iterations(report, _MOST_GROUPS),
        "shares": [phase_shares(table, group) for group in groups],
        "sentences": sentences,
        "batches": batch_sizes(report, table),
        "started": datetime.fromtimestamp(report.start_ns // 10**9, UTC),
        "span_ns": max(1, report.end_ns - report.start_ns),
    }
    for budget in _TIMELINE_BUDGETS:
        data = charts | {"span_ns": context["span_ns"], "timeline": timeline(report, table, names, subjects, budget)}
        page = template.render(context, data=data).encode(errors="replace")
        if len(page) <= _LARGEST_PAGE:
            break
    return page
