import pytest

from gputrace.analysis.report import analyse
from gputrace.analysis.table.builder import build_table
from gputrace.cli.views.html.page import write_html


@pytest.fixture
def html_of(tmp_path):
    """Write the page for some records, and return its path."""

    def write(records, *selection):
        table = build_table(records)
        write_html(tmp_path / "report.html", analyse(table, *selection), table)
        return tmp_path / "report.html"

    return write
