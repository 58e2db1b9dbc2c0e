import shutil
import sys

import pytest

import gputrace

from support import simulated_cuda
from support.paths import ROOT

pytestmark = pytest.mark.full


@pytest.mark.timeout(600)
def test_a_git_url_builds_a_wheel_that_runs_outside_the_checkout(run, script, tmp_path):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("this is not a git checkout")
    run(sys.executable, "-m", "venv", "env")
    bin_ = tmp_path / "env/bin"
    run(bin_ / "pip", "install", "--quiet", "--no-compile", f"git+{ROOT.as_uri()}", timeout=500)
    assert "behind rerank" in " ".join(run(bin_ / "gputrace", "demo").stdout.split())
    run(bin_ / "gputrace", "report", "--html", "report.html")
    run(bin_ / "gputrace", "dashboards")
    program = script("import concurrent.futures as f; f.ThreadPoolExecutor().submit(print).result()")
    assert "1 task" in run(bin_ / "gputrace", "run", "--", bin_ / "python", program).stderr
    assert list(tmp_path.glob("env/lib/*/site-packages/gputrace/py.typed"))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("has_compiler", [True, False], ids=["native", "no compiler"])
def test_an_installed_wheel_times_cupys_work(run, script, tmp_path, has_compiler):
    pytest.importorskip("cupy")
    if reason := simulated_cuda.why_unavailable("strict"):
        pytest.skip(reason)
    leave_out = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "tests")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=leave_out)
    pip, compiler = [sys.executable, "-m", "pip", "--quiet"], {} if has_compiler else {"CC": "/no/such/compiler"}
    run(*pip, "wheel", "--no-deps", source, env=compiler, timeout=400)
    [wheel] = tmp_path.glob("*-abi3-*.whl")
    run(*pip, "install", "--no-deps", "--target", "site", wheel)
    env = {"PYTHONPATH": f"{tmp_path / 'site'}:{ROOT / 'tests'}", "GPUTRACE_NATIVE": ""}
    program = script("""
        import sys
        import gputrace
        from support import simulated_cuda

        sim, on_sim = simulated_cuda.load("strict"), simulated_cuda.strict_module("cupy_on_sim")
        with on_sim.install(sim).cuda.Stream(non_blocking=True):
            gputrace.trace(model="m")(on_sim.launch)(sim, 0.02)
        assert gputrace.flush(30) and sim.counter("syncs") == sim.counter("violations") == 0
        print(gputrace.__file__, getattr(sys.modules.get("gputrace.native._extension"), "__file__", None))
    """)
    command = [sys.executable, "-m", "gputrace"]
    package, extension = run(*command, "run", "-o", "out", "--", sys.executable, program, env=env).stdout.split()
    assert package.startswith(str(tmp_path)) and extension.startswith(str(tmp_path) if has_compiler else "None")
    assert [task.gpu_ns >= 19.99e6 for task in gputrace.load(tmp_path / "out")] == [True]
    assert ("it was not built" in run(*command, "doctor", env=env).stdout) != has_compiler


def test_a_type_checker_sees_through_the_decorators(run, script):
    pytest.importorskip("mypy")
    program = script("""
        import gputrace

        @gputrace.trace(model="m", size=lambda x: x)
        def labelled(x: int) -> str: return ""
        @gputrace.trace
        def bare(x: int) -> str: return ""
        @gputrace.phases().exec(request="x")
        def phase(x: int) -> str: return ""

        reveal_type(labelled)
        reveal_type(bare)
        reveal_type(phase)
    """)
    checked = run(sys.executable, "-m", "mypy", "--follow-imports=silent", program, env={"MYPYPATH": ROOT})
    assert checked.stdout.replace("builtins.", "").count('Revealed type is "def (x: int) -> str"') == 3
