import pytest

from support.saving import save


@pytest.fixture
def html_of(cli, tmp_path_factory, tmp_path):
    """Write the page for some records with `gputrace report`, and return its path."""

    def write(records, *flags):
        cli("report", save(tmp_path_factory.mktemp("traces"), records), "--html", "report.html", *flags)
        return tmp_path / "report.html"

    return write
