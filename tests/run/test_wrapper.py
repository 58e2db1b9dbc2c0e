"""`gputrace run` as a wrapper: what passes through it, and what it says."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import gputrace

from support.hooked_cases import GPUTRACE

pytestmark = pytest.mark.full  # each test starts several processes

ONE_TASK = "import gputrace; gputrace.trace(model='net', action='infer')(int)()"

CLEANS_UP = """
    import asyncio, signal, gputrace
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    @gputrace.trace(model="net")
    async def main():
        try:
            print("ready")
            while True:  # a signal that comes just before the loop blocks is handled only when that wakes
                await asyncio.sleep(0.02)
        finally:
            await asyncio.sleep(0.3)  # a second SIGINT would cut this short
            print("cleaned up")

    asyncio.run(main())
"""


def test_streams_descriptors_arguments_and_status_pass_through(traced, script):
    reader, writer = os.pipe()
    program = script(f"""
        {ONE_TASK}
        import os, sys
        os.write({writer}, b"inherited")
        print(sys.stdin.read(), sys.argv[1:])
        sys.exit(3)
    """)
    done = traced([sys.executable, program, "-o", "--", "a b"], input="in", pass_fds=[writer], status=3)
    os.close(writer)
    with open(reader) as pipe:
        assert pipe.read() == "inherited"
    assert done.stdout == "in ['-o', '--', 'a b']\n"
    assert "1 task, 0 failed" in done.said and done.said.endswith("Next: gputrace report out --html report.html")


@pytest.mark.parametrize("send", [os.kill, pytest.param(os.killpg, marks=pytest.mark.full)])
def test_one_sigint_arrives_whether_it_was_sent_to_the_wrapper_or_the_group(started, tmp_path, send):
    process = started(CLEANS_UP)
    send(process.pid, signal.SIGINT)
    out, err = process.communicate(timeout=60)
    assert (out, process.returncode) == ("cleaned up\n", -signal.SIGINT) and "1 task" in err
    assert [task.result for task in gputrace.load(tmp_path / "out")] == ["cancelled"]


def test_the_program_has_the_terminal_and_ctrl_c_reaches_it_once(script, tmp_path):
    program = script("    import os; assert os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp()" + CLEANS_UP)
    master, terminal = pty.openpty()

    def take_terminal():
        os.login_tty(terminal)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [GPUTRACE, "run", "--", sys.executable, program]
    with subprocess.Popen(command, cwd=tmp_path, preexec_fn=take_terminal, pass_fds=[terminal]) as process:
        os.close(terminal)
        with open(master, "r+b", buffering=0) as screen:
            assert screen.readline() == b"ready\r\n"
            screen.write(b"\x03")
            assert screen.readline().endswith(b"cleaned up\r\n")
            while b"Next:" not in screen.readline():
                pass
            assert process.wait(60) == -signal.SIGINT


def test_sigterm_is_passed_on_and_the_wrapper_dies_as_the_program_did(started):
    process = started(f"{ONE_TASK}; import time; print('ready'); time.sleep(60)", "--exit-timeout", "1m")
    process.terminate()
    assert "1 task" in process.communicate(timeout=60)[1] and process.returncode == -signal.SIGTERM


def test_killing_the_wrapper_leaves_no_program_behind(started):
    process = started("import time; print('ready'); time.sleep(600)")
    process.kill()
    process.communicate(timeout=60)  # returns only once every holder of the pipes has gone


def test_closing_stdout_is_seen_at_once(started):
    process = started("import os, sys; print('ready'); os.close(1); sys.stdin.read(); os._exit(0)")
    assert process.stdout.read() == "" and process.poll() is None
    process.communicate(timeout=60)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--", "no-such-command"], "no-such-command: command not found"),
        (["--", "./program.py"], "gputrace run -- python ./program.py"),
        ([], "Give a command to run"),
        (["--sample-rate", "100", "--", "touch", "ran"], "1/100"),
        (["--export", "nowhere:x", "--", "touch", "ran"], "not a kind of destination"),
        (["--trace", "model.predict", "--", "touch", "ran"], "package.module:function"),
        (["-o", "program.py", "--", "touch", "ran"], "not a directory"),
    ],
)
def test_bad_usage_is_one_line_and_nothing_runs(cli, script, tmp_path, arguments, said):
    script("")
    (line,) = cli("run", *arguments, status=2).stderr.splitlines()
    assert said in line and not (tmp_path / "ran").exists() and not list(tmp_path.glob(".gputrace/[0-9]*"))


def test_a_second_run_neither_mixes_with_the_first_nor_destroys_it(traced, cli):
    traced(ONE_TASK)
    refused = traced(ONE_TASK, status=2)
    assert "already holds a recording" in refused.said and len(refused.tasks) == 1
    assert len(traced(ONE_TASK, "--append").tasks) == 2
    assert "2 tasks" in cli("report").stdout


@pytest.mark.parametrize(
    ("command", "env", "said"),
    [
        (["true"], {}, "started no Python"),
        ([sys.executable, "-c", "pass"], {}, "--trace __main__:Model.predict"),
        ([sys.executable, "-c", ONE_TASK], {"GPUTRACE_DISABLED": 1}, "GPUTRACE_DISABLED is set"),
    ],
)
def test_a_run_that_recorded_nothing_says_why(traced, command, env, said):
    (line,) = traced(command, env=env).stderr.splitlines()
    assert line.startswith("gputrace: Nothing was recorded") and said in line


def test_a_program_that_is_killed_gives_its_signal(traced):
    done = traced("import os; os.kill(os.getpid(), 9)", status=-signal.SIGKILL)
    assert "killed by signal 9" in done.said


def test_flags_beat_configure_and_the_recording_is_added_to_the_programs_own(traced, tmp_path):
    source = f"import gputrace; gputrace.configure(export='file:own', sample_rate=0); {ONE_TASK}"
    assert len(traced(source, "--sample-rate", "1").tasks) == len(gputrace.load(tmp_path / "own")) == 1


def test_a_shell_script_a_python_in_a_python_and_a_run_in_a_run_are_each_traced_once(traced, script, tmp_path):
    script(ONE_TASK, "inner.py")
    script(f"{ONE_TASK}; import subprocess, sys; subprocess.run([sys.executable, '-m', 'inner'])", "outer.py")
    done = traced(["sh", "-c", f"{sys.executable} outer.py && {GPUTRACE} run -o nested -- {sys.executable} inner.py"])
    assert len({task.resource["process.pid"] for task in done.tasks}) == len(done.tasks) == 3
    assert len(gputrace.load(tmp_path / "nested")) == 1 and done.said.count("Next:") == 2


def test_the_programs_own_sitecustomize_path_and_modules_are_as_they_were(traced, script, run):
    script("print('customised')", "second/sitecustomize.py")
    script("MINE = True", "uuid.py")
    source = """
        import sitecustomize, sys, uuid
        print(sitecustomize.__file__, sys.path, uuid.MINE)
        print({"ssl", "urllib3", "grpc", "numpy", "torch", "cupy", "asyncio", "queue"} & set(sys.modules))
    """
    env = {"PYTHONPATH": "first:second"}
    in_the_wrapper = "customised\n"
    assert traced(source, env=env).stdout == in_the_wrapper + run(sys.executable, script(source), env=env).stdout


def test_a_process_that_outlives_the_command_is_mentioned(traced, script):
    script(f"{ONE_TASK}; import sys; gputrace.flush(); print(flush=True); sys.stdin.read()", "daemon.py")
    reader, writer = os.pipe()
    source = f"""
        import sys
        from subprocess import DEVNULL, PIPE, Popen
        daemon = Popen([sys.executable, "daemon.py"], stdin={reader}, stdout=PIPE, stderr=DEVNULL)
        daemon.stdout.readline()
    """
    with open(reader), open(writer, "w"):
        assert "still recording" in traced(source, pass_fds=[reader]).said


def test_no_auto_turns_the_hooks_off(traced):
    source = f"{ONE_TASK}; from concurrent.futures import ThreadPoolExecutor; ThreadPoolExecutor().submit(int)"
    assert [task.model for task in traced(source, "--no-auto").tasks] == ["net"]


def other_python(version):
    found = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python")) or [Path(f"/usr/bin/python{version}")]
    if not found[-1].exists():
        pytest.skip(f"Python {version} is not installed")
    return found[-1]


@pytest.mark.parametrize("version", ["2.7", "3.6", "3.10"])
def test_an_old_python_runs_as_it_did_and_one_line_says_so(traced, script, version):
    script("print('customised')", "own/sitecustomize.py")
    env = {"PYTHONPATH": "own", "PYTHONDONTWRITEBYTECODE": 1}
    child = f"{other_python(version)} -c 'import sys; print(1); sys.exit(4)'"
    done = traced(["sh", "-c", f"{child} 2>&1; {child} 2>&1"], env=env, status=4)
    assert done.stdout == "customised\n" + "customised\n1\n" * 2  # the first is the wrapper's own Python
    assert done.said.count("needs Python 3.11") == 1 and "Traceback" not in done.said


@pytest.mark.parametrize("version", [None, *(pytest.param(v, marks=pytest.mark.full) for v in ("3.12", "3.13"))])
def test_an_environment_with_nothing_installed_is_traced_and_gains_only_gputrace(
    traced, run, script, tmp_path, version
):
    run(other_python(version) if version else sys.executable, "-m", "venv", "--without-pip", "bare")
    program = script("""
        import importlib.util, queue
        from concurrent.futures import ThreadPoolExecutor
        def infer(item): pass
        inbox = queue.Queue()
        inbox.put(1)
        infer(inbox.get())
        ThreadPoolExecutor().submit(int)
        print([name for name in ("numpy", "opentelemetry", "click") if importlib.util.find_spec(name)])
    """)
    flags = "--trace", "__main__:infer", "--export", "ndjson:documents"
    done = traced(["bare/bin/python", program], *flags, env={"OTEL_SERVICE_NAME": "api"})
    assert done.stdout == "[]\n" and list((tmp_path / "documents").glob("*.ndjson"))
    assert [(t.action, bool(t.queue_ns), t.resource["service.name"]) for t in done.tasks] == [
        ("infer", True, "api"),
        ("int", True, "api"),
    ]


def test_a_setting_that_needs_a_missing_package_says_what_to_install(traced, run):
    run(sys.executable, "-m", "venv", "--without-pip", "bare")
    done = traced(["bare/bin/python", "-c", "print(1)"], "--metrics", "otlp")
    assert done.stdout == "1\n" and "install gputrace in the program's environment" in done.said
    assert "No module named 'opentelemetry'" in done.said and "Traceback" not in done.said


def test_a_program_that_patches_with_gevent_first_is_traced_quietly(traced):
    pytest.importorskip("gevent")
    done = traced(f"""
        from gevent import monkey; monkey.patch_all()
        import queue, threading
        from concurrent.futures import ThreadPoolExecutor
        inbox = queue.Queue()
        threading.Thread(target=inbox.put, args=[1]).start()
        print(inbox.get(), ThreadPoolExecutor().submit(abs, -2).result())
        {ONE_TASK}
    """)
    assert done.stdout == "1 2\n" and done.stderr.startswith("gputrace: 2 tasks")
