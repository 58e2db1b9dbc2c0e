import gc
import json

import pytest
from click.testing import CliRunner

import gputrace
from gputrace.cli.main import gputrace as cli


@pytest.fixture(autouse=True)
def no_unplanned_collections():
    """A full collection of pytest's heap can take as long as the stall that a test plants."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def recording(tmp_path):
    """Trace this process to a directory. Calling the result ends that, and gives the report's JSON and its text."""
    gputrace.configure(export=f"file:{tmp_path / 'out'}")

    def report(*flags):
        gputrace.shutdown()
        data, text = (
            CliRunner().invoke(cli, ["report", str(tmp_path / "out"), *flags, *more]) for more in (["--json"], [])
        )
        assert data.exit_code == text.exit_code == 0, data.exception or text.exception
        return json.loads(data.stdout) | {"text": " ".join(text.stdout.split())}

    return report
