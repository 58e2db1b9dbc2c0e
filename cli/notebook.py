"""`gputrace.report`, which gives the report of the command to a script or a notebook."""

import html
import io
import json
import os
from typing import Any

from gputrace.analysis.report import Report, analyse
from gputrace.analysis.table.builder import build_table
from gputrace.analysis.wording import counted
from gputrace.readers.recording import Recording

from .views.html.page import render_html
from .views.json import report_json
from .views.report import print_report
from .views.terminal import Terminal


class RecordingReport:
    """The report on a recording. `str()` gives its text, and a notebook shows its page."""

    def __init__(self, analysed: Report) -> None:
        self._report = analysed

    def to_dict(self) -> dict[str, Any]:
        """What `gputrace report --json` prints."""
        plain: dict[str, Any] = json.loads(json.dumps(report_json(self._report)))  # with lists in place of tuples
        return plain

    def __str__(self) -> str:
        text = io.StringIO()
        print_report(Terminal(file=text), self._report)
        return text.getvalue().rstrip("\n")

    def __repr__(self) -> str:
        return f"<gputrace report on {counted(self._report.tasks, 'task')}>"

    def _repr_html_(self) -> str:
        # In a frame, the page's ids, styles and scripts meet neither the notebook's nor another report's.
        page = html.escape(render_html(self._report).decode())
        style = "width: 100%; height: 900px; border: 0; resize: vertical"
        return f'<iframe title="gputrace report" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def report(path: str | os.PathLike[str], *more_paths: str | os.PathLike[str]) -> RecordingReport:
    """Analyse files or directories in any format that `gputrace report` reads. Raises `InputError`."""
    recording = Recording([os.path.expanduser(each) for each in (path, *more_paths)], bounded=False)
    table = build_table(recording)  # in this process, as a worker would import the caller's script again
    return RecordingReport(analyse(table, skipped=recording.skipped, notes=recording.notes))
