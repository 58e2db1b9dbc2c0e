import json
import re
import sys

import pytest

from support.paths import ROOT

FETCH = """
from huggingface_hub import hf_hub_download
for name in ("config.json", "model.safetensors", "tokenizer.json"):
    hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", name)
"""


@pytest.mark.full
@pytest.mark.alone
@pytest.mark.timeout(400)
def test_the_report_matches_the_pytorch_servers_own_figures(cli, run):
    if (fetched := run(sys.executable, "-c", FETCH, status=None, timeout=200)).returncode:
        pytest.skip(f"the model cannot be fetched: {fetched.stderr.strip().splitlines()[-1]}")

    server = [sys.executable, ROOT / "examples" / "torch_server.py"]
    own = cli("run", "-o", "traces", "--", *server, env={"OMP_NUM_THREADS": 1}, timeout=180).stdout

    requests, batches = map(int, re.search(r"(\d+) requests in (\d+) batches", own).groups())
    report = json.loads(cli("report", "traces", "--json").stdout)
    groups = {group["action"]: group for group in report["groups"]}
    assert set(groups) == {"embed", "warm_up"}
    assert (groups["embed"]["count"], groups["embed"]["batches"], report["failed"]) == (120, batches, 0)
    assert requests == 120
    latencies_ms = dict(re.findall(r"(mean|p50|max) ([\d.]+) ms", own))
    for figure in ("mean", "p50", "max"):
        assert groups["embed"]["total_ns"][figure] / 1e6 == pytest.approx(float(latencies_ms[figure]), rel=0.05, abs=2)
