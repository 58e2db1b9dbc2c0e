"""`gputrace top`, on real processes and in a real terminal."""

import contextlib
import fcntl
import json
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pyte
import pytest

from support.hooked_cases import GPUTRACE
from support.raw_spans import raw_spans
from support.receivers import OtlpStub
from support.waiting import wait_until

SERVICE = Path(__file__).with_name("programs") / "hung_service.py"
LINE = "hung_service.py:13 in load"


@contextlib.contextmanager
def serving(directory, **variables):
    settings = {"GPUTRACE_EXPORT": "file:out", "GPUTRACE_STUCK_AFTER": "300ms", "TMPDIR": str(directory)} | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, SERVICE], cwd=directory, env=os.environ | settings, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.kill()


def tell(process, line):
    print(line, file=process.stdin, flush=True)
    process.stdout.readline()


@pytest.fixture
def top(cli):
    return lambda *target: json.loads(cli("top", *target, "--once", "--json").stdout)


def once_stuck(look):
    return wait_until(lambda: (view := look())["open"][1:] and view["open"][0]["stuck_on"] and view)


def open_files(process):
    """What each of its descriptors refers to, less those that it closes meanwhile."""
    links = {}
    for path in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links[path] = os.readlink(path)
    return links


def brief(rows):
    return [(row["model"], row["phase"], row["count"], row["where"]) for row in rows]


def test_a_python_that_lacks_memfd_create_as_those_of_conda_do_is_shown_too(top, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; vars(os).pop('memfd_create', None)")
    with serving(tmp_path, PYTHONPATH=str(tmp_path)) as process:
        assert once_stuck(lambda: top(process.pid))["processes"][0]["pid"] == process.pid


def test_a_process_is_shown_whatever_its_destination_and_rate_and_keeps_to_itself(top, tmp_path):
    with OtlpStub() as stub, serving(tmp_path, GPUTRACE_EXPORT=f"otlp:{stub.url}", GPUTRACE_SAMPLE_RATE="0") as process:
        view = once_stuck(lambda: top(process.pid))
        links = open_files(process)
        assert [path.stat().st_mode & 0o777 for path, link in links.items() if "memfd" in link] == [0o600]
        sockets = [
            line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()
        ]
        assert {f"socket:[{each[9]}]" for each in sockets if each[3] == "0A"}.isdisjoint(links.values())  # listening
        wait_until(lambda: any(LINE.encode() in body for body in stub.accepted))
    assert list(tmp_path.iterdir()) == []
    assert brief(view["open"]) == [("loader", "exec", 1, LINE), ("rerank", "queue", 19, None)]
    assert [(each["pid"], each["name"], each["status"]) for each in view["processes"]] == [
        (process.pid, "hung_service.py", "running")
    ]
    queue, served = view["rates"]
    assert (queue["model"], queue["queued"], served["count"], served["failed"]) == ("rerank", 19, 200, 5)
    assert served["per_second"] == pytest.approx(200e9 / max(view["window_ns"], 1e9))
    assert 0.98e6 < served["p50_ns"] < 49e6 < served["p99_ns"]
    assert (view["threads"][0]["name"], view["threads"][0]["task"], view["threads"][0]["where"]) == (
        "gpu_0",
        "loader/load",
        LINE,
    )


@pytest.mark.parametrize("kill", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.full)])
def test_after_a_kill_the_report_leads_with_the_hung_call_and_top_reads_the_recording(top, cli, tmp_path, kill):
    with serving(tmp_path) as process:
        wait_until(lambda: {span["model"] for span in raw_spans(tmp_path / "out", "open")} == {"loader", "rerank"})
        process.send_signal(kill)
        process.wait()
    text = cli("report", "out", env={"COLUMNS": 200}).stdout
    assert text.startswith(f"Stuck on the host: loader/load in process {process.pid} made no progress for ")
    assert LINE in text.splitlines()[0]
    assert "Waiting: 19 tasks of rerank" in text
    assert "Nothing stands out" not in text
    view = top("out")
    assert brief(view["open"]) == [("loader", "exec", 1, LINE), ("rerank", "queue", 19, None)]
    assert [each["status"] for each in view["processes"]] == ["recorded"]
    [served] = [row for row in view["rates"] if row["count"]]
    assert (served["count"], served["failed"], served["cause"]["kind"]) == (200, 5, "work")


@pytest.mark.full
def test_a_process_that_cannot_answer_is_said_to_and_its_recording_is_stale(top, cli, tmp_path):
    with serving(tmp_path) as process:
        once_stuck(lambda: top("out"))
        assert process.pid in [each["pid"] for each in top()["processes"]]
        process.send_signal(signal.SIGSTOP)
        assert [each["status"] for each in top(process.pid)["processes"]] == ["stopped"]
        process.send_signal(signal.SIGCONT)
        tell(process, "hold the GIL")
        view = top("out")
        assert [each["status"] for each in view["processes"]] == ["not answering"]
        assert view["open"][0]["where"] == LINE
        wait_until(lambda: "The recording is stale" in cli("report", "out").stdout)
    assert "stale" not in cli("report", "out").stdout


@pytest.mark.full
def test_a_program_that_closes_every_descriptor_is_found_again_and_its_files_are_left_alone(top, tmp_path):
    with serving(tmp_path) as process:
        top(process.pid)
        tell(process, "become a daemon")
        wait_until(lambda: any("memfd" in link for link in open_files(process).values()))
        once_stuck(lambda: top(process.pid))
    assert {path.stat().st_size for path in tmp_path.glob("own-*")} == {0}


@pytest.mark.full
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_sees_nothing_and_cannot_open_the_file(python, tmp_path):
    source = """
        import glob, os, sys
        from gputrace.readers import live
        [file] = [each.file for each in live.traced_processes() if each.pid == int(sys.argv[1])]
        os.setuid(65534)
        assert int(sys.argv[1]) not in [each.pid for each in live.traced_processes()]
        try:
            open(file)
        except PermissionError:
            print("refused")
    """
    with serving(tmp_path) as process:
        assert python(source, process.pid).stdout == "refused\n"


@pytest.mark.parametrize(
    ("target", "cause"),
    [("99999999", "There is no process"), ("1", "rocess 1"), ("x", "neither"), (".", "No recording")],
)
@pytest.mark.full
def test_a_bad_target_is_refused_with_its_cause(cli, target, cause):
    with subprocess.Popen(["sleep", "60"]) as untraced:
        target, cause = (untraced.pid, "Tracing is not on") if target == "1" else (target, cause)
        refusal = cli("top", target, "--once", status=2).stderr
        untraced.kill()
    assert cause in refusal


class Screen:
    """A command on a pseudo-terminal, and what an emulator of one makes of its output."""

    def __init__(self, *command):
        self.ours, self.theirs = pty.openpty()
        self._screen = pyte.Screen(80, 24)
        self._stream, self.output = pyte.ByteStream(self._screen), b""
        self.resize(80, 24)
        env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs)
        self.process = subprocess.Popen(command, env=env | {"TERM": "xterm"}, **streams)

    def resize(self, columns, lines):
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
        self._screen.resize(lines, columns)

    def text(self):
        while select.select([self.ours], [], [], 0)[0]:
            self._stream.feed(data := os.read(self.ours, 65536))
            self.output += data
        return "\n".join(line.rstrip() for line in self._screen.display)


def test_in_a_terminal_of_80_columns_it_refreshes_follows_the_size_and_quits_cleanly(tmp_path):
    with serving(tmp_path) as process:
        screen = Screen(GPUTRACE, "top", str(process.pid))
        try:
            # A frame may be read half drawn. The line is in the sentence, the open work and the threads.
            parts = {"gputrace top: 1 process": 1, "exec, stuck": 1, LINE: 3, r"embed\x1b[2J/[red]": 1, "MainThread": 1}
            text = wait_until(lambda: [*map((text := screen.text()).count, parts)] == [*parts.values()] and text)
            assert text.startswith("gputrace top")
            assert not termios.tcgetattr(screen.theirs)[3] & termios.ECHO
            screen.resize(80, 12)
            wait_until(lambda: "thread (1 of 2)" in (text := screen.text()) and text.startswith("gputrace top"))
            process.kill()
            wait_until(lambda: "No traced process" in screen.text())
            os.write(screen.ours, b"q")
            wait_until(lambda: screen.text() is None or screen.process.poll() is not None)
        finally:
            screen.process.kill()
    screen.text()
    assert screen.process.wait() == 0
    assert termios.tcgetattr(screen.theirs)[3] & termios.ECHO
    assert b"\x1b[?1049l" in screen.output[-30:]  # it left the alternate screen
