import pytest

from gputrace.cli.commands.report import command

from support.saving import save


@pytest.fixture
def html_of(tmp_path_factory, tmp_path):
    """Write the page for some records or a file with `gputrace report`, in this process, and return its path."""

    def write(records, *flags):
        recording = records if hasattr(records, "exists") else save(tmp_path_factory.mktemp("traces"), records)
        command.main([str(recording), "--html", str(tmp_path / "report.html"), *flags], standalone_mode=False)
        return tmp_path / "report.html"

    return write
