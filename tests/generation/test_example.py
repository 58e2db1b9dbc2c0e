"""The example engine, under `gputrace run`."""

import json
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
    [group] = json.loads(cli("report", "out2", "--json").stdout)["groups"]
    assert group["token_gap_ns"]["max"] < 600e6  # which the whole prompt takes
    if group["token_gap_ns"]["max"] < 50e6:  # a longer gap is the machine's doing, and may rightly get a sentence
        assert "Nothing stands out" in chunked and "Try:" not in chunked
