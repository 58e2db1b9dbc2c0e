"""NVML's readings of a real GPU agree with CUDA, and with the work that was done."""

import json

import pytest

pytestmark = pytest.mark.gpu


def _report(cli):
    result = json.loads(cli("report", "out", "--json").stdout)
    [health] = result["health"]
    if health["uuid"].startswith("MIG-"):
        pytest.skip("a MIG instance gives no utilisation")
    return result, health


@pytest.mark.parametrize("framework", ["CuPy"])
def test_a_busy_device_reads_as_busy_and_has_no_finding(under_run, cli):
    source = """
        stream, taken = gpu.stream(), gpu.cupy.zeros(1 << 30, "uint8")
        with gpu.using(stream):
            gpu.spin(0.01)
            stream.synchronize()
            until = time.monotonic() + 5
            while time.monotonic() < until:
                spin(0.05)
                stream.synchronize()
    """
    tasks = under_run(source)
    result, health = _report(cli)
    assert (
        health["uuid"] == tasks[-1].device_uuid
        and 1 << 30 <= health["memory_used_bytes"] <= health["memory_total_bytes"]
    )
    assert max(point["utilization"] for point in health["series"]) >= 0.9
    assert 0 < health["clock_mhz"] <= 1.1 * health["clock_max_mhz"]
    if health["energy_j"] is not None:  # two separate counters of the driver's
        assert health["energy_j"] == pytest.approx(health["power_w"] * health["measured_ns"] / 1e9, rel=0.3)
    assert [each for each in result["findings"] if each["kind"] in ("launch_bound", "throttled")] == []


@pytest.mark.parametrize("framework", ["CuPy"])
def test_calls_that_launch_little_are_found(under_run, cli):
    source = """
        stream = gpu.stream()
        with gpu.using(stream):
            gpu.spin(0.001)
            for _ in range(110):
                with gputrace.trace(model="sparse"):
                    for _ in range(10):
                        gpu.spin(0.0001)
                        time.sleep(0.005)
    """
    under_run(source)
    result, health = _report(cli)
    if health["other_processes"]:
        pytest.skip("other processes use this GPU")
    assert "launch_bound" in [each["kind"] for each in result["findings"]], health
