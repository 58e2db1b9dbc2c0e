import shutil
import sys

import pytest

from gputrace import native

from support.paths import ROOT


@pytest.mark.skipif(native.extension() is None, reason="the extension is not in use")
def test_a_build_of_earlier_sources_is_left_unused_and_doctor_says_so(run, script, tmp_path):
    """As after `git pull` in an editable install."""
    checkout = tmp_path / "checkout"
    for folder, target in (("gputrace", "gputrace"), ("cli", "gputrace/cli"), ("exporters", "gputrace/exporters")):
        shutil.copytree(ROOT / folder, checkout / target)
    with (checkout / "gputrace/native/twins.c").open("a") as source:
        source.write("/* a new twin */\n")
    with (checkout / "gputrace/core/sites.py").open("a") as source:
        source.write("@twin\ndef new_twin(): ...\n")
    program = script("""
        import gputrace.testing
        from gputrace.cli.main import main

        with gputrace.testing.capture() as captured:
            gputrace.trace(print)()
        print(len(captured), "task")
        main()
    """)
    printed = run(sys.executable, program, "doctor", env={"PYTHONPATH": checkout, "CUDA_VISIBLE_DEVICES": ""}).stdout
    assert "1 task\nNative extension: not in use, as its sources have changed since it was built" in printed
