"""The GPU kit runs with no network, changes nothing, and says truly what passed. The driver here is simulated."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path

import pytest

from support import simulated_cuda
from support.paths import ROOT
from support.waiting import wait_until

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("gpu_kit"), pytest.mark.timeout(600)]

OFFLINE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
OUTPUTS = ["log.txt", "recordings.tar.gz", "results.json"]
# The suite shares its cores, so no step but the one under test may come near its limit.
PATIENT = [f"--limit={step}=120" for step in ("driver", "setup", "doctor", "demo", "server")]

# A benchmark that never ends, with a child that ignores SIGINT.
ENDLESS = """
    import os, signal
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if child := os.fork():
        print("child", child)
    signal.pause()
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built") / "gpu-kit"
    subprocess.run([sys.executable, ROOT / "gpu_kit/build.py", folder], check=True)
    return folder


@pytest.fixture
def kit(built, tmp_path):
    """A copy, in which a test may replace programs."""
    return shutil.copytree(built, tmp_path / "the kit")


@pytest.fixture
def machine(tmp_path):
    """The variables of a machine with a simulated GPU, and with a home and a temporary directory of its own."""
    if reason := simulated_cuda.why_unavailable():
        pytest.skip(reason)
    for name in ("home", "temporary files"):
        (tmp_path / name).mkdir()
    return {
        "LD_LIBRARY_PATH": str(simulated_cuda.build().parent),
        "SIMULATED_DEVICES": "1",
        "HOME": str(tmp_path / "home"),
        "TMPDIR": str(tmp_path / "temporary files"),
        "PYTHONDONTWRITEBYTECODE": "",
    }


@pytest.fixture
def run_kit(run, kit, machine, tmp_path):
    """Run the kit in a namespace with no network, and return its results."""
    if not shutil.which("unshare") or run(*OFFLINE, "true", status=None).returncode:
        pytest.skip("network namespaces are not allowed here, or `unshare` or `ip` is missing")

    def run_kit(*options, status, python=sys.executable, **env):
        run(*OFFLINE, python, kit / "run", "out", *PATIENT, *options, env=machine | env, status=status, timeout=400)
        assert sorted(os.listdir(tmp_path / "out")) == OUTPUTS
        results = json.loads((tmp_path / "out/results.json").read_text())
        assert results["status"] == status
        return results

    return run_kit


@pytest.fixture
def bare_python(run, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", "bare")
    return tmp_path / "bare/bin/python"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def replace(path, source):
    path.write_text(textwrap.dedent(source))


def replace_tests(kit, source):
    shutil.rmtree(kit / "tests/gpu")
    (kit / "tests/gpu").mkdir()
    replace(kit / "tests/gpu/test_some.py", source)


def endless_child(log):
    lines = log.read_text().splitlines() if log.exists() else []
    return next((int(line.split()[1]) for line in lines if line.startswith("child ")), None)


def has_ended(pid):
    try:
        return "zombie" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_the_kit_is_under_20_mb_and_its_command_is_executable(built, run):
    assert sum(path.stat().st_size for path in built.rglob("*")) < 20_000_000
    assert "OUTPUT_DIR" in run(built / "run", status=2).stderr
    assert "'all' is not one of" in run(built / "run", "out", "--only", "all", status=2).stderr


def test_the_build_replaces_no_folder_but_a_kit(run, script, tmp_path):
    notes = script("", "mine/notes.txt")
    assert "is not a kit" in run(sys.executable, ROOT / "gpu_kit/build.py", "mine", status=2).stderr
    assert notes.exists()


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"LD_LIBRARY_PATH": ""}, "there is no CUDA driver"),
        ({"SIMULATED_INIT_ERROR": 34}, "the CUDA library is only a stub"),
        ({"SIMULATED_DEVICES": 0}, "the CUDA driver sees no device"),
    ],
)
def test_no_gpu_gives_3_on_an_interpreter_with_no_packages(run_kit, run, bare_python, env, reason):
    load = [bare_python, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"]
    if "LD_LIBRARY_PATH" in env and run(*load, env=env, status=None).returncode == 0:
        pytest.skip("this machine has a CUDA driver")
    results = run_kit(python=bare_python, status=3, **env)
    assert (results["outcome"], results["reason"]) == ("no_gpu", reason)
    assert results["steps"]["setup"]["outcome"] == "not_run"


def test_the_time_limits_sum_to_under_eight_minutes(run, kit, machine, tmp_path):
    run(sys.executable, kit / "run", "out", env=machine | {"SIMULATED_DEVICES": 0}, status=3)
    steps = json.loads((tmp_path / "out/results.json").read_text())["steps"]
    assert sum(step["limit_s"] for step in steps.values()) < 480


def test_a_broken_driver_is_a_failure(run_kit):
    results = run_kit(SIMULATED_INIT_ERROR=803, status=1)
    assert "cuInit gave CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in results["reason"]


def test_doctor_passes_from_the_wheel_and_missing_packages_are_named(run_kit, bare_python):
    results = run_kit(python=bare_python, status=1, GPUTRACE_EXPORT="nonsense:")
    steps = results["steps"]
    assert results["machine"]["gpus"] == ["Simulated GPU"] and not results["partial"]
    assert steps["doctor"]["outcome"] == "passed"
    assert steps["demo"]["reason"] == "this interpreter lacks NumPy, CuPy"
    assert steps["server"]["reason"] == "this interpreter lacks NumPy, PyTorch"


def test_work_on_the_cpu_is_counted_exactly_but_fails_and_the_machine_is_unchanged(run_kit, kit, tmp_path):
    before = contents(kit)
    results = run_kit("--only", "demo,server", status=1, CUDA_VISIBLE_DEVICES="")
    demo, server = results["steps"]["demo"], results["steps"]["server"]
    assert results["partial"] and results["steps"]["doctor"]["outcome"] == "not_run"
    assert "no device times" in demo["reason"] and "ran on the CPU" in server["reason"]
    own, recorded = server["figures"]["own"], server["figures"]["recorded"]
    assert (recorded["requests"], recorded["batches"]) == (own["requests"], own["batches"])
    with tarfile.open(tmp_path / "out/recordings.tar.gz") as archive:
        assert {"demo", "demo.html", "server"} <= {name.split("/")[1] for name in archive.getnames()}
    assert contents(kit) == before
    assert contents(tmp_path / "home") == contents(tmp_path / "temporary files") == {}
    assert str(tmp_path) not in json.dumps(results)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("", None),
        ("own['requests'] += 1", "has 5 requests, and the server counted 6"),
        ("own['inside_forward_ms'] = 2 * own['around_forward_ms']", "gpu_share_ns sums to"),
        ("own['around_forward_ms'] = 25", "gpu_share_ns sums to"),
        ("serve(stream=False); own.update(requests=6, batches=6)", "1 of 6 batches have no device time"),
    ],
)
def test_the_recording_must_agree_with_the_server(run_kit, kit, change, reason):
    source = f"""
        import json, sys, time
        sys.path.append("tests")
        import gputrace
        from support import simulated_cuda
        work = simulated_cuda.load().stream()

        def serve(stream=work):
            with gputrace.trace(model="m", stream=stream):
                work.launch(0.01)
            work.synchronize()

        serve()
        started = time.monotonic()
        for _ in range(5):
            serve()
        own = dict(device="cuda", warm_up_calls=1, requests=5, batches=5, inside_forward_ms=50)
        own["around_forward_ms"] = 1000 * (time.monotonic() - started)
        {change}
        print(json.dumps(own))
    """
    replace(kit / "examples/unchanged_torch_server.py", source)
    results = run_kit("--only", "server", status=1 if reason else 0)
    assert reason in results["reason"] if reason else results["outcome"] == "passed"


def test_tests_are_counted_and_a_run_in_which_none_passed_fails(run_kit, kit):
    source = """
        import pytest
        pytestmark = [pytest.mark.gpu, pytest.mark.timeout(60)]

        def test_good(python, cli):
            assert "/venv/lib/" in python("import gputrace.cli; print(gputrace.cli.__file__)").stdout
            assert python("import os; print(os.environ['GPUTRACE_NATIVE'])").stdout == "0\\n"
            cli("--version")
        def test_bad(): assert False
        def test_skipped(): pytest.skip()
        @pytest.mark.slow
        def test_slow(): assert False
    """
    replace_tests(kit, source)
    figures = run_kit("--only=tests", status=1, GPUTRACE_NATIVE=0)["steps"]["tests"]["figures"]
    assert (figures["passed"], figures["failed"], figures["skipped"]) == (1, 1, 1)
    assert figures["failed_tests"] == ["tests/gpu/test_some.py::test_bad"]
    assert run_kit("--only=tests", "-k", "not bad", status=0, GPUTRACE_NATIVE=0)["selection"]["k"] == "not bad"
    assert "no test passed" in run_kit("--only=tests", "-k", "skipped", status=1)["reason"]


def test_the_real_gpu_tests_can_be_collected_with_what_the_kit_holds(run_kit, tmp_path):
    results = run_kit("--only=tests", "-k", "no_such_test", status=1)
    assert results["steps"]["tests"]["figures"]["failed_tests"] == []
    assert "deselected" in (tmp_path / "out/log.txt").read_text()


def test_tests_that_run_out_of_time_keep_their_outcomes_so_far(run_kit, kit, tmp_path):
    replace_tests(kit, "import signal\ndef test_bad(): assert 6 * 7 == 41\ndef test_endless(): signal.pause()")
    step = run_kit("--only=tests", "--limit=tests=20", status=1)["steps"]["tests"]
    assert step["outcome"] == "timed_out" and step["figures"]["failed"] == 1
    assert step["figures"]["unfinished_tests"] == ["tests/gpu/test_some.py::test_endless"]
    assert "== 41" in (tmp_path / "out/log.txt").read_text()


def test_the_benchmarks_figures_are_kept_even_if_it_fails(run_kit, kit):
    replace(kit / "benchmarks/gpu.py", """import sys; open(sys.argv[2], "w").write('{"us": [4, NaN]}'); sys.exit(1)""")
    step = run_kit("--only=benchmark", status=1)["steps"]["benchmark"]
    assert step["outcome"] == "failed" and step["figures"] == {"benchmark": {"us": [4, None]}}


def test_a_step_that_outlasts_its_limit_is_killed_with_its_children_and_the_next_runs(run_kit, kit, tmp_path):
    replace(kit / "benchmarks/gpu.py", ENDLESS)
    steps = run_kit("--only=benchmark,demo", "--limit=benchmark=6", status=1)["steps"]
    assert steps["benchmark"]["outcome"] == "timed_out" and steps["demo"]["figures"]["tasks"] > 0
    child = endless_child(tmp_path / "out/log.txt")
    assert child and has_ended(child)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_step_and_leaves_results(kit, machine, tmp_path, number):
    replace(kit / "benchmarks/gpu.py", ENDLESS)
    out = tmp_path / "out"
    command = [sys.executable, kit / "run", out, "--only=benchmark", *PATIENT]
    with subprocess.Popen(command, env=os.environ | machine) as process:
        child = wait_until(lambda: endless_child(out / "log.txt"), 120)
        meanwhile = json.loads((out / "results.json").read_text())
        process.send_signal(number)
    assert (meanwhile["status"], meanwhile["outcome"]) == (1, "unfinished")
    assert meanwhile["steps"]["setup"]["outcome"] == "passed"
    assert process.returncode == 1 and number.name in json.loads((out / "results.json").read_text())["reason"]
    assert sorted(os.listdir(out)) == OUTPUTS and contents(tmp_path / "temporary files") == {}
    wait_until(lambda: has_ended(child))


def test_a_python_that_has_no_wheels_is_a_named_failure(run_kit, kit):
    index = json.loads((kit / "wheels/index.json").read_text())
    (kit / "wheels/index.json").write_text(json.dumps(index | {"pythons": {"3.0": []}}))
    assert "has wheels for CPython 3.0" in run_kit(status=1)["reason"]


@pytest.mark.parametrize("name", ["python3.11", "python3.12", "python3.13"])
def test_the_wheels_record_and_report_on_each_python(run_kit, run, script, tmp_path, name):
    if not shutil.which(name) or run(name, "-m", "venv", "env", status=None).returncode:
        pytest.skip(f"{name} is not on PATH")
    run(tmp_path / "env/bin/pip", "install", "--quiet", "--no-compile", "numpy", timeout=300)
    stand_in = script("", "packages/cupy.py")  # the demo then falls back on NumPy
    results = run_kit("--only=doctor,demo", python=tmp_path / "env/bin/python", status=1, PYTHONPATH=stand_in.parent)
    assert results["machine"]["python"].startswith(name.removeprefix("python"))
    assert results["steps"]["doctor"]["outcome"] == "passed"
    assert results["reason"] == "demo: the report has no device times for embed or rerank"
