"""The steps of a run. To add a check, write a function that raises `Failed`, and give it a row in `CHECKS`."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpu_kit.installing import install
from gpu_kit.scratch import KIT
from gpu_kit.step_run import Failed, NoGpu, StepRun

PACKAGES = {"gputrace": "gputrace", "torch": "PyTorch", "cupy": "CuPy", "numpy": "NumPy", "pytest": "pytest"}

# The server records one pair of events around each call of its model and one inside it, and gputrace's pair lies
# between them on the stream. So the GIL and the launch gaps need no allowance: this covers only the events'
# resolution of about half a microsecond, and the drift between the device's clock and the host's.
SERVER_TOLERANCE = 0.01


@dataclass(frozen=True)
class Step:
    name: str
    limit_s: float
    function: Callable[[StepRun], None]
    needs: tuple[str, ...] = ()  # keys of PACKAGES


def find_gpus(run: StepRun) -> None:
    found = run.last_json("asking the driver", sys.executable, "-I", "-S", "-B", KIT / "gpu_kit/driver_probe.py")
    if "absent" in found:
        raise NoGpu(found["absent"])
    if "error" in found:
        raise Failed(found["error"])
    run.machine.update(found)


def set_up(run: StepRun) -> None:
    packages = install(run.scratch)
    run.check("compiling", "python", "-m", "compileall", "-q", packages / "gputrace")
    versions = run.last_json("listing packages", "python", "-P", KIT / "gpu_kit/package_versions.py", *PACKAGES)
    run.machine.update(versions)


def doctor(run: StepRun) -> None:
    status, lines = run.capture("gputrace", "doctor")
    run.figures["lines"] = lines
    for line in lines:
        if line.startswith("Native extension:"):
            run.machine["native_extension"] = line.partition(":")[2].strip()
    if faults := [" ".join(line.split()) for line in lines if line.startswith(("FAILED", "No GPU"))]:
        raise Failed(faults[0])
    if status:
        raise Failed(f"gputrace doctor ended with status {status}")


def tests(run: StepRun) -> None:
    selection = ["-m", "not slow", *([f"-k={run.test_filter}"] if run.test_filter else [])]
    temporary = run.scratch.recordings / "tests"  # pytest keeps only the directories of those that fail
    try:
        status = run.call("python", "-P", "-m", "pytest", "tests/gpu", f"--basetemp={temporary}", *selection)
    finally:
        run.figures.update(_test_figures(run))
    if failed := run.figures["failed_tests"]:
        raise Failed(f"{len(failed)} failed, the first being {failed[0]}")
    if not run.figures["passed"]:
        raise Failed(f"no test passed: {run.figures['skipped']} skipped, and pytest ended with status {status}")
    if status:
        raise Failed(f"pytest ended with status {status}")


def _test_figures(run: StepRun) -> dict[str, Any]:
    path = run.scratch.root / "tests/outcomes.jsonl"
    outcomes = dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}
    names = {
        kind: [name for name, outcome in outcomes.items() if outcome == kind]
        for kind in ("passed", "failed", "skipped", "unfinished")
    }
    counts = {kind: len(found) for kind, found in names.items()}
    return counts | {f"{kind}_tests": found for kind, found in names.items() if kind != "passed"}


def benchmark(run: StepRun) -> None:
    path = run.scratch.root / "benchmark.json"
    try:
        run.check("the benchmark", "python", "benchmarks/gpu.py", "--json", path)
    finally:
        if path.exists():
            run.figures["benchmark"] = _json_or_none(path.read_text())
    if not run.figures.get("benchmark"):
        raise Failed("the benchmark wrote no figures")


def _json_or_none(text: str) -> Any:
    """The value, with null for NaN, which JSON lacks. A program that was killed may have left half of it."""
    try:
        return json.loads(text, parse_constant=lambda name: None)
    except ValueError:
        return None


def demo(run: StepRun) -> None:
    run.check("gputrace demo", "gputrace", "demo", "-o", "recordings/demo")
    path = run.scratch.recordings / "demo.json"
    with path.open("w") as file:
        run.check("the report", "gputrace", "report", "recordings/demo", "--json", stdout=file)
    run.check("the HTML report", "gputrace", "report", "recordings/demo", "--html", "recordings/demo.html")
    report = json.loads(path.read_text(encoding="utf-8"))
    gpu_ns = {group["model"]: group["gpu_ns"] for group in report["groups"]}
    run.figures.update({name: report[name] for name in ("tasks", "failed", "dropped")}, gpu_ns=gpu_ns)
    if untimed := [model for model in ("embed", "rerank") if not gpu_ns.get(model)]:
        raise Failed(f"the report has no device times for {' or '.join(untimed)}")


def server(run: StepRun) -> None:
    program, recording = "examples/unchanged_torch_server.py", "recordings/server"
    own = run.figures["own"] = run.last_json("the server", "gputrace", "run", "-o", recording, "--", "python", program)
    reader = ["python", "-P", str(KIT / "gpu_kit/server_figures.py"), recording, str(own["warm_up_calls"])]
    recorded = run.figures["recorded"] = run.last_json("reading the recording", *reader)
    for name in ("requests", "batches"):
        if recorded[name] != own[name]:
            raise Failed(f"the recording has {recorded[name]} {name}, and the server counted {own[name]}")
    if own["device"] != "cuda":
        raise Failed("PyTorch found no GPU that it can use, so the server ran on the CPU")
    if recorded["untimed_batches"]:
        raise Failed(f"{recorded['untimed_batches']} of {recorded['batches']} batches have no device time")
    least, ours, most = own["inside_forward_ms"], recorded["gpu_share_ms"], own["around_forward_ms"]
    if not least * (1 - SERVER_TOLERANCE) <= ours <= most * (1 + SERVER_TOLERANCE):
        raise Failed(f"gpu_share_ns sums to {ours:.1f} ms, and the server measured {least:.1f} to {most:.1f} ms")


# These always run, and a failure of either ends the run. The limits of both tables must sum to under eight minutes.
PRELIMINARIES = (Step("driver", 15, find_gpus), Step("setup", 15, set_up))
CHECKS = (
    Step("doctor", 20, doctor),
    Step("tests", 265, tests, needs=("pytest", "numpy", "torch", "cupy")),
    Step("benchmark", 80, benchmark, needs=("numpy", "cupy")),
    Step("demo", 35, demo, needs=("numpy", "cupy")),
    Step("server", 45, server, needs=("numpy", "torch")),
)
