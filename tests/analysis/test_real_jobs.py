"""Idle devices and late ranks, in real GPU traces and in programs that run."""

import json
import sys

import pytest

pytestmark = pytest.mark.full


@pytest.mark.parametrize(("job", "late"), [("dlrm", [7]), ("two", [])])
def test_real_ranks_have_their_true_figures(gputrace_command, shared, job, late):
    folder = shared / "data" / "ranks"
    truth = [each for each in json.loads((folder / "truth.json").read_text())[job].values() if "rank" in each]
    found = gputrace_command("report", folder / job, "--json")
    assert [finding["rank"] for finding in found["findings"] if finding["kind"] == "straggler"] == late
    assert found["tasks"] == sum(each["work"] for each in truth)
    assert [(rank["rank"], rank["collective_ns"], rank["device_busy_ns"]) for rank in found["ranks"]] == [
        (each["rank"], each["collective_ns"], sum(each["busy_ns"].values())) for each in truth
    ]
    for device in found["devices"]:
        own = truth[device["ranks"][0]]
        assert device["busy_ns"] == sum(own["busy_ns"].values())
        assert sum(kernel["gpu_ns"] for kernel in device["kernels"]) == own["work_ns"]
        assert sum(cause["share"] for cause in device["idle_causes"]) == pytest.approx(1)
    assert "workers" not in gputrace_command("report", folder / job)


def test_a_slow_copy_on_a_simulated_driver_is_named(cli, shared, tmp_path):
    cli("run", "-o", tmp_path / "out", "--", sys.executable, shared / "workloads/training/sim_pipeline.py", "copy")
    found = json.loads(cli("report", tmp_path / "out", "--json").stdout)
    assert "copy_bound" in [finding["kind"] for finding in found["findings"]]
    steps = found["critical_paths"][0]["slowest"]["steps"]
    assert max(steps, key=lambda step: step["critical_ns"])["action"] == "copy_in"


def test_nsight_exports_have_their_true_figures(gputrace_command, shared):
    folder = shared / "data" / "nsys"
    for name, truth in json.loads((folder / "truth.json").read_text()).items():
        found = gputrace_command("report", folder / name, "--json")
        assert {
            each["name"]: (sum(k["count"] for k in each["kernels"]), each["busy_ns"]) for each in found["devices"]
        } == {f"cuda:{device}": (each["work"], each["busy_ns"]) for device, each in truth["devices"].items()}


TWO_RANKS = """
    import sys, time, torch
    rank = int(sys.argv[1])
    torch.distributed.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for _ in range(15):
        time.sleep(0.2 * rank)
        net(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    torch.distributed.destroy_process_group()
"""


def test_the_late_one_of_two_real_ranks_is_named_with_its_line(cli, script, tmp_path):
    program = script(TWO_RANKS)
    line = program.read_text().splitlines().index("    time.sleep(0.2 * rank)") + 1
    both = 'RANK=0 "$0" "$1" 0 "$2" & RANK=1 "$0" "$1" 1 "$2"; wait'
    command = ("sh", "-c", both, sys.executable, program, tmp_path / "store")
    done = cli("run", "-o", tmp_path / "out", "--", *command, env={"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": 2})
    summary = " ".join(done.stderr.split())
    assert "Rank 1 is the straggler" in summary
    assert f"in its own code, at program.py:{line} " in summary
