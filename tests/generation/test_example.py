"""The example engine, under `gputrace run`."""

import sys

import pytest

from support.paths import ROOT


@pytest.mark.full
@pytest.mark.alone
def test_the_long_prefill_is_named_and_chunking_it_leaves_nothing_to_say(cli):
    def said(*flags):
        done = cli("run", "-o", f"out{len(flags)}", "--", sys.executable, ROOT / "examples" / "engine_loop.py", *flags)
        return " ".join(done.stderr.split())

    stalled, chunked = said(), said("--chunk", "128")
    assert "40 tasks, 0 failed" in stalled and "another request's prefill, of 6,000 tokens. Try:" in stalled
    assert "Nothing stands out" in chunked and "Try:" not in chunked
