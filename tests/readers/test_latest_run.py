"""With no path, a command finds the latest run."""

import json
import sys

import pytest

pytestmark = pytest.mark.full  # each test starts several processes


@pytest.fixture
def record(cli, tmp_path):
    """Run a program that records one task of this model, and return the models that a bare `report` then shows."""
    (tmp_path / "temporary").mkdir()
    env = {"TMPDIR": tmp_path / "temporary"}

    def record(model, *flags):
        program = f"import gputrace\nwith gputrace.trace(model={model!r}): pass"
        cli("run", *flags, "--", sys.executable, "-c", program, env=env)
        return [group["model"] for group in json.loads(cli("report", "--json", env=env).stdout)["groups"]]

    return record


def test_runs_stay_out_of_git_and_the_latest_is_found_wherever_it_went(cli, record, tmp_path, tmp_path_factory):
    assert "gputrace run" in cli("report", env={"TMPDIR": tmp_path / "temporary"}, status=2).stderr
    assert record("first") == ["first"]
    assert (tmp_path / ".gputrace/.gitignore").read_text() == "*\n"
    assert record("second", "-o", tmp_path_factory.mktemp("elsewhere")) == ["second"]


def test_where_nothing_can_be_written_a_private_directory_stands_in(record, tmp_path):
    (tmp_path / ".gputrace").write_text("in the way")  # permissions would not stop root
    assert record("first") == ["first"]
    [file] = (tmp_path / "temporary").glob("*/*.jsonl")
    assert file.parent.stat().st_mode & 0o777 == 0o700
