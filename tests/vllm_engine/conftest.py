"""Run vLLM's real engine with a stand-in for its worker. It borrows PyTorch and transformers from this environment."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from gputrace.cli.main import gputrace as cli

from support.installing import packages_beside
from support.paths import ROOT
from support.recorded import spans_of_kind

GPUTRACE = Path(sys.executable).with_name("gputrace")
SCENES = Path(__file__).parent / "programs/scenes.py"
# What the engine imports. Its kernels, which are most of the wheel, are left packed.
PACKAGES = """
    vllm==0.33.0 xgrammar==0.2.8 apache-tvm-ffi==0.1.11 llguidance==1.7.6 openai==3.76.1 oss-harmony==0.0.12 aiohttp
    aiohappyeyeballs aiosignal blake3 cachetools cbor2 distro einops frozenlist ijson jiter multidict orjson
    partial-json-parser pillow propcache py-cpuinfo pybase64 sniffio yarl
""".split()  # noqa: SIM905


def _play(folder, command):
    torch = pytest.importorskip("torch")
    if sys.platform != "linux" or torch.version.cuda:
        pytest.skip("the stand-in for vLLM's worker needs Linux, and PyTorch's build for the CPU")
    site = packages_beside(*PACKAGES, without=("vllm/*.so", "vllm/vllm-rs", "vllm/third_party/*.h*"))
    env = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{ROOT / 'tests'}"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # each process would compile vLLM again
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    said = [line[line.index("gputrace:") :] for line in (done.stdout + done.stderr).splitlines() if "gputrace:" in line]

    def scene(name):
        recording = folder / name
        spans = spans_of_kind(recording, "task", "iteration") if recording.exists() else []
        tasks = [span for span in spans if span.kind == "task"]

        def report(*flags):
            return CliRunner().invoke(cli, ["report", str(recording), *flags], catch_exceptions=False).stdout

        return SimpleNamespace(
            truth=json.loads((folder / f"{name}.json").read_text()),
            tasks=tasks,
            named={task.action_id: task for task in tasks},
            steps=sorted((span for span in spans if span.kind == "iteration"), key=lambda span: span.start_ns),
            text=lambda: " ".join(report().split()),
            report=lambda: json.loads(report("--json")),
            said=said,
            output=done.stdout + done.stderr,
        )

    return scene


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """The scenes of a program that has gputrace installed, and calls `configure` without `instrument`."""
    return _play(tmp_path_factory.mktemp("vllm"), [sys.executable, SCENES])


@pytest.fixture(scope="module")
def lent(tmp_path_factory):
    """A scene under `gputrace run`, in an environment that has this one's libraries but cannot import gputrace."""
    folder, libraries = tmp_path_factory.mktemp("vllm-lent"), Path(pytest.importorskip("torch").__file__).parents[1]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    (next(folder.glob("env/lib/*/site-packages")) / "libraries.pth").write_text(str(libraries))
    command = [GPUTRACE, "run", "-o", "lent", "--", folder / "env/bin/python", SCENES, "lent"]
    return _play(folder, command)("lent")
