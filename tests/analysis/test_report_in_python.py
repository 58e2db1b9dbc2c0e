"""`gputrace.report`."""

import pytest

import gputrace

from support.saving import save
from support.unit_scenes import LOOP, service


def test_it_gives_what_the_command_prints(gputrace_command, tmp_path, capsys):
    path = save(tmp_path / "traces", service({LOOP: 500}))
    report = gputrace.report(path)
    text, data = str(report), report.to_dict()
    assert capsys.readouterr() == ("", "")
    assert data == gputrace_command("report", path, "--json")
    assert text == gputrace_command("report", path).partition("\nNext: ")[0]
    assert "blocks the event loop" in text
    with pytest.raises(gputrace.InputError, match="missing"):
        gputrace.report(path, tmp_path / "missing")
