"""After a span has ended, the extension does what Python does, and is safe."""

import sys
from pathlib import Path

import pytest

from support import sanitizers

PROGRAMS = Path(__file__).with_name("programs")


@pytest.mark.parametrize("build", ["usual", pytest.param("sanitized", marks=pytest.mark.full)])
def test_both_paths_encode_the_same_bytes(run, build):
    env = sanitizers.environment() if build == "sanitized" else {"GPUTRACE_NATIVE": 1}
    assert run(sys.executable, PROGRAMS / "encoders.py", 60, env=env).stdout == "checked\n"
