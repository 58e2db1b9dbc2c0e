"""Little CPU, a slow or hung disk, a full stderr and no threads: the program ends, with every task counted."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

from support.delivering import dropped_in
from support.raw_spans import raw_spans
from support.receivers import OtlpStub
from support.waiting import wait_until

pytestmark = pytest.mark.full  # each test starts several processes

# Each use of a path under `directory` waits, as on a sick file server, from when `sicken` is called.
SICKEN = """
def sicken(directory, seconds=3600):
    def wait(event, arguments):
        if event.startswith(("open", "os.")) and arguments and f"/{directory}" in str(arguments[0]):
            time.sleep(seconds)
    sys.addaudithook(wait)
"""
# It exits with more tasks in the buffer than a fast machine can deliver under the quota, and not before that applies.
BURST_TASKS = 200_000
BURST = (
    f"sys.setswitchinterval(60); tasks({BURST_TASKS}); sys.setswitchinterval(0.005); "
    "ready(); os.kill(os.getpid(), signal.SIGSTOP); os._exit(0)"
)


def throttle(process, running_s, stopped_s):
    """Stop and continue the process until it ends, as a CPU quota does, and return its stderr."""
    while process.poll() is None:
        process.send_signal(signal.SIGSTOP)
        time.sleep(stopped_s)
        process.send_signal(signal.SIGCONT)
        time.sleep(running_s)
    return process.communicate()[1]


@pytest.fixture
def refusing():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"otlp:http://127.0.0.1:{closed.getsockname()[1]}"


@pytest.mark.parametrize("exit_timeout", ["0s", "300ms"])
def test_under_a_tight_quota_each_task_is_written_or_in_a_loss_span(start, delivered, cli, tmp_path, exit_timeout):
    errors = throttle(start(f"on(exit_timeout='{exit_timeout}'); {BURST}"), 0.01, 0.06)
    lost = sum(loss["dropped"] for loss in raw_spans(tmp_path / "out", "loss"))
    assert lost and len(delivered()) + lost == BURST_TASKS
    assert f"{lost:,} tasks were not delivered" in errors
    assert json.loads(cli("report", "--json", "out").stdout)["dropped"] == lost


def test_under_a_tight_quota_a_collector_is_told_what_it_missed(start):
    with OtlpStub() as receiver:
        settings = f"export='otlp:{receiver.url}', phase_spans=False, exit_timeout='500ms'"
        throttle(start(f"on({settings}); {BURST}"), 0.02, 0.06)
        wait_until(lambda: dropped_in(receiver.spans))  # the program need not have waited for the answer
        assert len(receiver.tasks) + dropped_in(receiver.spans) >= BURST_TASKS


def test_a_slow_disk_is_given_longer_than_exit_timeout(program, delivered):
    done = program(
        f"""{SICKEN}
on(exit_timeout="1s", max_file_size="100kB", max_disk="off"); sicken("out/", 0.03); tasks(2000)"""
    )
    assert (len(delivered()), done.stderr) == (2000, "")


def test_a_write_that_is_only_short_of_cpu_is_not_taken_for_one_that_hangs(program, delivered, tmp_path):
    program("""
        def compute(event, arguments):
            until = time.thread_time() + 0.4
            while event == "open" and "/out/" in str(arguments[0]) and time.thread_time() < until:
                pass
        on(exit_timeout=0); sys.addaudithook(compute); tasks(5); os._exit(0)
    """)
    assert len(delivered()) + sum(loss["dropped"] for loss in raw_spans(tmp_path / "out", "loss")) == 5


def test_a_write_that_returns_after_it_was_given_up_is_not_counted_as_lost(program, delivered, tmp_path):
    done = program("""
        import threading
        writing, may_return = threading.Event(), threading.Event()
        def hold(event, arguments):
            if event == "open" and "/out/" in str(arguments[0]):
                writing.set(), may_return.wait()
        on(exit_timeout=0); sys.addaudithook(hold); tasks(5); gputrace.stats(); gputrace.flush(0)
        writing.wait(); gputrace.shutdown()
        assert gputrace.stats()["dropped"] == 5
        may_return.set()
        wait_until(lambda: gputrace.stats()["exported"] == 5)
        print(gputrace.stats()["dropped"])
    """)
    assert (len(delivered()), raw_spans(tmp_path / "out", "loss"), done.stdout) == (5, [], "0\n")


@pytest.mark.parametrize("when", ["on(**settings); sicken('sick')", "sicken('sick'); on(**settings)"])
@pytest.mark.parametrize("sick", ["export=['file:out', 'file:sick']", "export=['file:out', url], spool_dir='sick'"])
def test_a_directory_that_hangs_stops_no_start_fork_or_exit(program, delivered, refusing, sick, when):
    source = f"""{SICKEN}
url = "{refusing}"
settings = dict({sick}, exit_timeout="200ms")
{when}
tasks(3); gputrace.flush(0.1)
wait_until(lambda: any(counts["exported"] for counts in gputrace.stats()["destinations"].values()))
if not os.fork():
    os._exit(0)
os.wait()"""
    assert "3 tasks were not delivered" in program(source, timeout=60).stderr
    assert len(delivered()) == 3


def test_a_spool_that_hangs_does_not_hold_up_a_healthy_collector(program):
    with OtlpStub() as receiver:
        program(
            f"""{SICKEN}
on(export="otlp:{receiver.url}", spool_dir="sick", exit_timeout="200ms"); sicken("sick")
for _ in range(2):
    tasks(3)
    assert gputrace.flush(30)"""
        )
        assert len(receiver.tasks) == 6


@pytest.mark.parametrize(
    "logging",
    ["", "import logging; logging.basicConfig()"],
    ids=["last resort", "handler"],
)
@pytest.mark.parametrize("emptied", [False, True])
def test_a_full_stderr_blocks_nothing_and_gets_its_lines_later(script, refusing, logging, emptied):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, bytes(4096))
    os.set_blocking(writer, True)
    source = f"""
        import gputrace, os
        {logging}
        gputrace.configure(export="{refusing}", exit_timeout=0, stats_interval="20ms")
        with gputrace.trace(size="a warning on the program's thread"):
            pass
        gputrace.flush(0.2)
        if not os.fork():
            os._exit(0)
        os.wait()
        print(flush=True); input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": writer}
    with subprocess.Popen([sys.executable, script(source)], **pipes) as process, open(reader, "rb") as errors:
        os.close(writer)
        process.stdout.readline()
        assert not emptied or any(b"size must be a number" in line for line in errors)
        process.communicate(b"\n", timeout=60)
    assert process.returncode == 0


def test_a_log_handler_that_another_thread_is_stuck_in_does_not_block_exit(program, delivered, refusing):
    program(f"""
        import logging, threading
        logging.basicConfig()
        stuck = threading.Event()
        threading.Thread(target=lambda: (logging.root.handlers[0].acquire(), stuck.set(), time.sleep(3600))).start()
        stuck.wait()
        on(export=["file:out", "{refusing}"], exit_timeout="1s"); tasks(3); os._exit(0)
    """)
    assert len(delivered()) == 3


def test_with_no_thread_one_line_says_so_and_writing_begins_once_there_is_one(start, delivered):
    process = start("""
        import threading
        threading.stack_size(1 << 60)
        on(flush_interval="50ms"); tasks(20)
        threading.stack_size(0)
        time.sleep(0.2); tasks(1); ready(); input()
    """)
    wait_until(lambda: len(delivered()) == 21)
    [line] = process.communicate("\n")[1].splitlines()
    assert "no thread can be started" in line


@pytest.mark.parametrize("payload", ["task.set(**{f'k{at}': text() for at in range(8)})", "task.fail(OSError(text()))"])
def test_large_tasks_are_bounded_in_bytes(program, refusing, payload):
    done = program(f"""
        on(export="{refusing}", exit_timeout=0)
        text = lambda: os.urandom(2000).hex()
        while not gputrace.stats()["dropped"]:
            for _ in range(500):
                with gputrace.trace() as task:
                    {payload}
        print(gputrace.stats()["waiting"])
    """)
    # Hexadecimal digits compress by half.
    assert 20e6 < int(done.stdout) * (16_000 if "set" in payload else 2000) < 70e6


def test_blame_keeps_only_so_much_of_the_attributes_of_tasks_that_were_exported(program):
    done = program("""
        import tracemalloc
        on(sample_rate=0, keep_slow="1h")
        tracemalloc.start()
        for _ in range(20):
            for _ in range(100):
                with gputrace.trace(attributes={f"k{at}": os.urandom(2000).hex() for at in range(8)}):
                    pass
            gputrace.flush()
        print(tracemalloc.get_traced_memory()[0])
    """)
    assert int(done.stdout) < 2000 * 32_000 / 2
