"""With no path, a command finds the latest run."""

import os
import tempfile
from pathlib import Path

import pytest

from gputrace.cli.latest_run import latest_run, new_run_directory, remember_run
from gputrace.errors import InputError


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_runs_stay_out_of_git_and_the_latest_is_found_wherever_it_went(tmp_path):
    with pytest.raises(InputError, match="gputrace run"):
        latest_run()
    remember_run(first := new_run_directory())
    assert (latest_run(), Path(".gputrace/.gitignore").read_text()) == (first, "*\n")
    remember_run(tmp_path)
    assert latest_run() == tmp_path


def test_where_nothing_can_be_written_a_private_directory_stands_in(tmp_path):
    Path(".gputrace").write_text("in the way")  # permissions would not stop root
    remember_run(directory := new_run_directory())
    assert (latest_run(), directory.parent, os.stat(directory).st_mode & 0o777) == (directory, tmp_path, 0o700)
