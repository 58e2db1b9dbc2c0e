"""Readings of a GPU, taken through NVIDIA's own bindings from a simulated library."""

import json
import os
import subprocess
import sys
import textwrap
import time

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

import gputrace
from gputrace.readers.recording import Recording

from support.paths import ROOT
from support.receivers import OtlpStub
from support.scraping import scrape
from support.servers import free_ports
from support.simulated_nvml import GIB, HEALTHY, UUIDS
from support.waiting import wait_until

START = """
import ctypes, dataclasses, json, os, pathlib, sys, time
import gputrace
from gputrace.probes.device_health import latest
from support import simulated_cuda
from support.waiting import wait_until
sim = simulated_cuda.load()
figures = pathlib.Path(os.environ["SIMULATED_NVML"])

def read():
    return [dataclasses.asdict(device) for device in latest() if device.memory_used_bytes]

def recorded():
    return sum(path.read_bytes().count(b"gputrace.memory_used_bytes") for path in pathlib.Path("out").glob("*.jsonl"))

def work(device=0):
    sim.use(device)
    stream = sim.stream(device)
    with gputrace.trace(model="net", stream=stream):
        stream.launch(0.001)
"""


def program(source):
    return START + textwrap.dedent(source)


def readings(directory):
    return sorted((each for each in Recording([directory]) if each.kind == "device"), key=lambda each: each.end_ns)


def points(stub):
    """The last push's metrics, by name."""
    [push] = [each for each in stub.requests if each.path.endswith("/v1/metrics")][-1:]
    processes = ExportMetricsServiceRequest.FromString(push.body).resource_metrics
    return {metric.name: metric for each in processes for scope in each.scope_metrics for metric in scope.metrics}


def test_the_device_in_use_is_read_for_recordings_and_metrics_and_not_for_a_store_of_traces(nvml, python, tmp_path):
    nvml.set(**{"utilization.0": 3, "utilization.1": 41}, field_74=250_000_000, reasons=0x48, clock=1200, processes=3)
    source = """
        time.sleep(0.15)  # long enough for the writer to have looked
        assert "pynvml" not in sys.modules and latest() == []
        began = time.monotonic()
        work(device=1)
        print(json.dumps(wait_until(read)))
        wait_until(lambda: recorded() >= 2)  # exit takes one more only if that is quick
        gputrace.shutdown()
        library = ctypes.CDLL("libnvidia-ml.so.1")
        wait_until(lambda: library.simulated_users() == 0)
        assert library.simulated_lists() <= 1 + (time.monotonic() - began) // 10 and read() == []
        assert gputrace.stats()["exported"] == 1
    """
    with OtlpStub() as stub:
        settings = {"GPUTRACE_EXPORT": f"file:out,ndjson:documents,otlp:{stub.url}", "GPUTRACE_METRICS": "otlp"}
        done = python(program(source), env=nvml.env | settings | {"GPUTRACE_EXIT_TIMEOUT": "60s"})
        assert not any(b"gputrace.power_mw" in request.body for request in stub.requests)
        metrics = points(stub)
    [shown] = json.loads(done.stdout)
    assert (shown["device"], shown["device_uuid"], done.stderr) == ("cuda:1", UUIDS[1], "")
    [first, second, *_], [*_, before, last] = [readings(tmp_path / "out")] * 2
    assert readings(tmp_path / "documents") == readings(tmp_path / "out") and len(gputrace.load(tmp_path / "out")) == 1
    assert (last.device, last.device_uuid, last.start_ns) == ("cuda:1", UUIDS[1], before.end_ns)
    assert last.attributes == {"hw.model": "Simulated H100"}
    assert (last.utilization_percent, last.memory_used_bytes, last.memory_total_bytes) == (41, 20 * GIB, 80 * GIB)
    assert (last.power_mw, last.power_limit_mw, last.clock_mhz, last.clock_max_mhz) == (400_000, 700_000, 1200, 1980)
    assert (last.throttled_heat_ns, last.throttled_hardware_ns, last.device_processes) == (last.total_ns, 0, 3)
    energy_j = (last.energy_mj - first.energy_mj) / 1e3
    # The counter says a quarter of the time, and is read a little after the clock. The bits would say none of it.
    assert second.throttled_power_ns == pytest.approx(second.total_ns / 4, rel=0.9)

    [utilization], [energy] = metrics["hw.gpu.utilization"].gauge.data_points, metrics["hw.energy"].sum.data_points
    labels = {pair.key: pair.value.string_value for pair in energy.attributes}
    assert (utilization.as_double, labels["hw.id"], labels["hw.type"]) == (0.41, UUIDS[1], "gpu")
    assert energy.as_double == pytest.approx(energy_j) and energy_j > 0  # since the start time, not since the driver's
    memory = metrics["hw.gpu.memory.usage"]
    assert (memory.unit, memory.sum.is_monotonic, memory.sum.data_points[0].as_int) == ("By", False, 20 * GIB)
    assert UUIDS[1] in str(metrics["gputrace.device.time"])


def test_what_a_mig_instance_or_an_old_driver_does_not_give_is_absent(nvml, python, tmp_path):
    nvml.set(**dict.fromkeys(HEALTHY) | {"mig": 1, "memory_used": GIB, "memory_total": 10 * GIB, "processes": 0})
    source = """
        work()
        print(json.dumps(wait_until(read)))
        (figures / "old_reasons").write_text("4")
        gputrace.probes.device_health._LAST_READING_S = 60  # so that exit waits for its reading on any machine
    """
    settings = {"SIMULATED_MIG": 1, "GPUTRACE_EXPORT": "file:out", "GPUTRACE_EXIT_TIMEOUT": "60s"}
    done = python(program(source), env=nvml.env | settings)
    [shown] = json.loads(done.stdout)
    assert shown["device_uuid"].startswith("MIG-") and done.stderr == ""
    measured = {key for key, value in shown.items() if value is not None}
    assert measured == {"device", "device_uuid", "throttled", "memory_used_bytes", "memory_total_bytes"}
    last = readings(tmp_path / "out")[-1]
    assert last.throttled_power_ns == last.total_ns > 0


@pytest.mark.full
@pytest.mark.parametrize("trouble", [{"init_error": 9}, {"error": 15}, {"hang": 1}, {"mig": 1}, "off"], ids=str)
def test_with_no_readings_the_program_is_traced_in_silence_and_exits(nvml, python, tmp_path, trouble):
    settings = {"GPUTRACE_EXPORT": "file:out", "GPUTRACE_DEVICE_METRICS": "off" if trouble == "off" else "auto"}
    nvml.set(**{} if trouble == "off" else trouble)
    source = """
        work()
        wait_until(lambda: "pynvml" in sys.modules or os.environ["GPUTRACE_DEVICE_METRICS"] == "off")
        time.sleep(0.4)  # in which a reading or a warning would come
        assert ("pynvml" in sys.modules) == (os.environ["GPUTRACE_DEVICE_METRICS"] == "auto")
    """
    assert python(program(source), env=nvml.env | settings, timeout=30).stderr == ""
    assert readings(tmp_path / "out") == [] and gputrace.load(tmp_path / "out")[0].gpu_ns


@pytest.mark.full
def test_a_port_gives_one_figure_for_a_device_that_two_workers_read_and_needs_no_other_setting(nvml, script, tmp_path):
    [port], began = free_ports(1), time.monotonic()
    path = script(program("work(); wait_until(read); print(flush=True); input()"))
    settings = {"GPUTRACE_METRICS": f"prometheus:{port}", "TMPDIR": str(tmp_path), "PYTHONPATH": str(ROOT / "tests")}
    options = {"env": os.environ | nvml.env | settings, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def served(name):
        page = wait_until(lambda: scrape(port))
        return [value for (own, labels), value in page.samples.items() if own == name and ("hw_id", UUIDS[0]) in labels]

    with (
        subprocess.Popen([sys.executable, path], **options) as one,
        subprocess.Popen([sys.executable, path], **options) as two,
    ):
        assert one.stdout.readline() == two.stdout.readline() == b"\n"
        wait_until(lambda: (page := scrape(port)) and page.sum("tasks_total") == 2)
        nvml.set(power=400_000, utilization=20)  # a fall, which the greater of two readings would hide
        wait_until(lambda: served("hw_gpu_utilization_ratio") == [0.2])
        assert served("hw_gpu_memory_utilization_ratio") == [0.25] and served("hw_power_watts") == [400]
        [before] = served("hw_energy_joules_total")
        assert began <= before / 400 <= time.monotonic()  # the simulated device has drawn 400 W since the clock began
        one.kill()
        one.wait()
        assert served("hw_energy_joules_total")[0] >= before and served("gputrace_device_clock_hertz") == [1.98e9]
        nvml.set(error=15)  # the GPU is lost
        wait_until(lambda: time.sleep(0.2) or served("hw_power_watts") == [])
        assert served("hw_energy_joules_total")[0] >= before
        two.kill()


@pytest.mark.full
def test_run_takes_the_readings_for_an_environment_without_the_bindings(nvml, cli, run, script, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", "bare")
    source = """
        work(device=1)
        wait_until(lambda: recorded() >= 2)
        assert "libnvidia-ml" not in open("/proc/self/maps").read()
        print(os.getpid())
    """
    done = cli("run", "-o", "out", "--", "bare/bin/python", script(program(source)), env=nvml.env)
    found = readings(tmp_path / "out")
    assert len(found) >= 2 and "Warning" not in done.stderr
    assert {(each.device, each.power_mw, each.resource["process.pid"]) for each in found} == {
        ("cuda:1", 400_000, int(done.stdout))
    }


@pytest.mark.full
def test_doctor_says_what_each_gpu_gives_or_why_there_is_nothing(nvml, cli):
    nvml.set(power=None)
    lines = [line for line in cli("doctor", env=nvml.env, status=None).stdout.splitlines() if line.startswith("Health")]
    assert [line.partition("): ")[2] for line in lines] == [
        "NVML gives utilisation, memory, clock, throttling, processes; not power, energy."
    ] * 2
    nvml.set(init_error=9)
    done = cli("doctor", env=nvml.env | {"SIMULATED_DEVICES": 1}, status=None)
    assert "no readings, as NVML cannot be used: Driver Not Loaded." in done.stdout


@pytest.mark.full
def test_run_says_why_there_are_readings_and_no_tasks(nvml, cli, script, tmp_path):
    command = sys.executable, script(program("work(); wait_until(read)"))
    done = cli("run", "-o", "out", "--sample-rate", "0", "--", *command, env=nvml.env)
    assert readings(tmp_path / "out") and "sampling skipped every task" in done.stderr


@pytest.mark.full
@pytest.mark.parametrize("setting", ["auto", "off"])
def test_top_shows_the_device_and_reads_it_itself_if_the_program_does_not(nvml, python, setting):
    nvml.set(reasons=0x4)
    source = """
        import subprocess
        work()
        wait_until(lambda: gputrace.stats()["processed"] and (read() or os.environ["GPUTRACE_DEVICE_METRICS"] == "off"))
        top = [sys.executable, "-m", "gputrace", "top", str(os.getpid()), "--once"]
        subprocess.run(top, env=os.environ | {"GPUTRACE_DISABLED": "1"})
    """
    done = python(program(source), env=nvml.env | {"GPUTRACE_EXPORT": "file:out", "GPUTRACE_DEVICE_METRICS": setting})
    assert done.stdout.splitlines()[-1].split()[:6] == ["cuda:0", UUIDS[0][:12], "97%", "20.0/80.0", "400", "W"]
