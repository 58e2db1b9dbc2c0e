import shutil
import sys

import pytest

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
