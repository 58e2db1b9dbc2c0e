"""The extension cuts the text of spans as NumPy does, and is safe whatever the text."""

import sys
from pathlib import Path

import pytest

from support import sanitizers

PROGRAM = Path(__file__).with_name("programs") / "shapes.py"


@pytest.mark.parametrize("sanitized", [False, pytest.param(True, marks=pytest.mark.full)])
def test_both_paths_cut_spans_alike(run, sanitized):
    environment = sanitizers.environment() if sanitized else {"GPUTRACE_NATIVE": 1}
    assert run(sys.executable, PROGRAM, 200, env=environment).stdout == "checked\n"
