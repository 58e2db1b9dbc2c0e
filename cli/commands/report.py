"""`gputrace report`: explain a recording."""

import sys
from pathlib import Path

import click

from gputrace.analysis.blame import Blame
from gputrace.analysis.causes import Causes
from gputrace.analysis.report import analyse
from gputrace.analysis.requests import find_trace, slowest_requests, waterfall
from gputrace.analysis.table.parallel import read_table
from gputrace.analysis.table.selection import Selection
from gputrace.errors import InputError, printable
from gputrace.readers.context import ReadOptions
from gputrace.readers.recording import Recording

from ..reading import filter_flags, open_recording, read_flags
from ..views.json import print_json, report_json, requests_json
from ..views.report import MOST_ROWS, as_argument, print_report
from ..views.terminal import Terminal
from ..views.waterfall import print_waterfall

_MOST_SPANS, _MOST_SPANS_IN_JSON = 50, 10_000


def _is_recording(path: Path) -> bool:
    """Whether the path is a recording: `--html trace.json` is an easy slip for `--html page.html trace.json`."""
    try:
        return path.is_file() and any(Recording([path]))
    except InputError:
        return False


@click.command("report")
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Write a page that works offline")
@filter_flags
@click.option("--slowest", type=click.IntRange(1, 10_000), metavar="N", help="List the N slowest requests or tasks")
@click.option("--trace-id", metavar="ID", help="Draw one request, with what it waited behind")
@click.option("--rows", type=click.IntRange(1), metavar="N", help=f"The most rows in a table [{MOST_ROWS}]")
@read_flags
def command(
    paths: tuple[str, ...],
    as_json: bool,
    html: Path | None,
    selection: Selection,
    by: str | None,
    slowest: int | None,
    trace_id: str | None,
    rows: int | None,
    read_options: ReadOptions,
) -> None:
    """Explain a recording: where the time went, and what the slow requests waited behind.

    PATH is a file or a directory of traces by gputrace, Triton, PyTorch or Nsight. With none, it is the latest run.
    """
    if html and _is_recording(html):
        raise click.UsageError(f"--html {html} would overwrite the recording in that file. Name another one.")
    with open_recording(paths, read_options) as recording:
        table = read_table(recording, by)
    terminal = Terminal()
    trace = None if trace_id is None else find_trace(table, trace_id)
    if trace is not None and not (as_json or html or slowest):
        print_waterfall(terminal, waterfall(Causes(Blame(table)), trace, rows or _MOST_SPANS))
        return

    report = analyse(table, selection, skipped=recording.skipped, notes=recording.notes)
    requests = slowest_requests(report.causes, report.leading_rows, slowest) if slowest else []
    if html:
        from ..views.html.page import render_html

        html.parent.mkdir(parents=True, exist_ok=True)
        html.write_bytes(render_html(report))
    if as_json:
        result = report_json(report)
        if slowest:
            result["slowest"] = requests_json(requests)
        if trace is not None:
            result["trace"] = requests_json(waterfall(report.causes, trace, rows or _MOST_SPANS_IN_JSON).spans)
        print_json(result)
    else:
        print_report(terminal, report, rows, requests, whole=not (by or selection.models or selection.actions))
        if trace is not None:
            terminal.line()
            print_waterfall(terminal, waterfall(report.causes, trace, rows or _MOST_SPANS))
        elif requests and not html and "-" not in paths:
            terminal.next_step("gputrace", "report", *map(as_argument, paths), "--trace-id", requests[0].lookup_id)
        elif len(report.leading_rows) and not html and not {"-", "--"} & set(sys.argv):
            terminal.next_step("gputrace", *sys.argv[1:], "--slowest", "10")  # with the same filters
    if html:
        click.echo(f"Wrote {printable(str(html))}", err=as_json)
