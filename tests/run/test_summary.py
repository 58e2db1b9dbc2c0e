"""The summary of `gputrace run` never changes the command's status, and never holds the wrapper."""

import contextlib
import os
import signal
import subprocess

import pytest

from support.hooked_cases import GPUTRACE
from support.paths import ROOT
from support.waiting import wait_until

RECORDING = ROOT / "tests/fixtures/format-1/recording.jsonl"


@pytest.fixture
def wrapper(script, tmp_path):
    """Start `gputrace run` on a shell command. `summary` is source that runs in place of the summary's imports."""
    (tmp_path / "out").mkdir()
    (tmp_path / "out/gputrace-1.jsonl").write_bytes(RECORDING.read_bytes())
    with contextlib.ExitStack() as stack:

        def start(command, *flags, summary=None, **options):
            if summary:
                script(summary, "broken/numpy.py")
            process = subprocess.Popen(
                [GPUTRACE, "run", "--append", "-o", "out", *flags, "--", "sh", "-c", command],
                cwd=tmp_path,
                env=os.environ | {"PYTHONPATH": "broken"},
                **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


HANGS = "import time; open('summarising', 'w').close(); time.sleep(600)"
SPINS = "while True: pass"
SERVES = "trap 'exit 7' TERM HUP QUIT; echo; while :; do sleep 0.02; done"


@pytest.mark.parametrize(
    "summary",
    [
        "raise MemoryError",
        pytest.param("import os; os.kill(os.getpid(), 9)", marks=pytest.mark.full),
        pytest.param("raise SystemExit(0)", marks=pytest.mark.full),
        pytest.param(HANGS, marks=pytest.mark.full),
    ],
)
def test_a_summary_that_fails_or_hangs_is_one_line(wrapper, summary):
    process = wrapper("exit 7", summary=summary)
    (line,) = process.communicate(timeout=60)[1].splitlines()
    assert process.returncode == 7 and line.startswith("gputrace: No summary") and line.endswith("gputrace report out")


@pytest.mark.parametrize("name", ["TERM", *(pytest.param(name, marks=pytest.mark.full) for name in ("HUP", "QUIT"))])
def test_after_a_signal_to_stop_the_summary_is_not_waited_for(wrapper, name):
    number = signal.Signals[f"SIG{name}"]
    process = wrapper(
        SERVES, "--exit-timeout", "0.1", summary=SPINS, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    process.stdout.readline()
    process.send_signal(number)
    process.communicate(timeout=60)
    assert process.returncode == 7


@pytest.mark.full
def test_after_a_signal_to_stop_a_large_recording_is_not_read(wrapper, tmp_path):
    os.truncate(tmp_path / "out/gputrace-1.jsonl", 10**8)
    process = wrapper("kill $$", "--exit-timeout", "10m", summary=HANGS)
    assert "the recording is large" in process.communicate(timeout=60)[1] and process.returncode == -signal.SIGTERM


@pytest.mark.parametrize("name", ["TERM", *(pytest.param(name, marks=pytest.mark.full) for name in ("INT", "USR1"))])
def test_a_signal_ends_the_summary_and_the_status_is_the_commands(wrapper, tmp_path, name):
    number = signal.Signals[f"SIG{name}"]
    process = wrapper(
        "exit 7", "--exit-timeout", "10m", summary=HANGS, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    wait_until((tmp_path / "summarising").exists)
    process.send_signal(number)
    assert process.communicate(timeout=60)[1] == "" and process.returncode == 7


@pytest.mark.full
@pytest.mark.parametrize("stderr", ["closed", "unread", "full pipe", "full disk"])
def test_the_status_is_the_commands_whatever_stderr_is(wrapper, stderr):
    reader, writer = os.pipe()
    with open(reader, "rb") as unread, open("/dev/full" if stderr == "full disk" else writer, "wb", 0) as file:
        if stderr == "unread":
            unread.close()
        elif stderr == "full pipe":
            os.set_blocking(writer, False)
            while file.write(bytes(4096)):
                pass
            os.set_blocking(writer, True)
        process = wrapper("exit 7", stderr=file, preexec_fn=(lambda: os.close(2)) if stderr == "closed" else None)
        assert process.wait(60) == 7


@pytest.mark.full
def test_a_deleted_directory_is_said(wrapper):
    process = wrapper("rm -r out; exit 7")
    assert "out is no longer there" in process.communicate(timeout=60)[1] and process.returncode == 7


@pytest.mark.parametrize("flags", [[], pytest.param(["-o", "a/b"], marks=pytest.mark.full)])
def test_under_a_umask_of_0_the_command_keeps_it_and_others_can_write_nothing_of_ours(cli, tmp_path, flags):
    assert int(cli("run", *flags, "--", "sh", "-c", "umask", umask=0).stdout, 8) == 0
    made = list(tmp_path.rglob("*"))
    assert len(made) >= 4 and [path for path in made if path.stat().st_mode & 0o022] == []
