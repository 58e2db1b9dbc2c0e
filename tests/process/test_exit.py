import signal
import socket
import time
from collections import Counter

import pytest

from support.waiting import wait_until


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 0),
        ("sys.exit(3)", 3),
        ("raise ValueError", 1),
        ("signal.signal(2, signal.default_int_handler); signal.raise_signal(2)", -signal.SIGINT),
        ("os._exit(4)", 4),
        ("os.execvp('sh', ['sh', '-c', 'exit 5'])", 5),
    ],
)
def test_however_the_program_ends_its_tasks_arrive(program, delivered, ending, status):
    done = program(f"on(); tasks(20); left = gputrace.enqueue()\n{ending}", status=status)
    assert Counter(task["result"] for task in delivered()) == {"ok": 20, "abandoned": 1}
    assert "gputrace" not in done.stderr


def test_a_file_that_the_program_leaves_open_is_still_flushed_at_exit(python, tmp_path):
    python("""
        import queue, gputrace

        class Own:
            def export(self, records): pass
            def close(self): pass

        results = open("results", "w")
        results.write("kept")
        gputrace.configure(export=[Own()], instrument="queues")
        inbox = queue.Queue()
        inbox.put(Own())
        gputrace.trace(id)(inbox.get())
        inbox.put(Own()), inbox.get()
    """)
    assert (tmp_path / "results").read_text() == "kept"


def test_tracing_goes_on_after_an_exec_that_failed(program, delivered):
    program("""
        on(); tasks(1)
        open("garbage", "w").close(); os.chmod("garbage", 0o755)
        try:
            os.execv("garbage", ["garbage"])
        except OSError:
            tasks(2)
    """)
    assert len(delivered()) == 3


def test_pool_work_and_the_programs_own_exit_hooks_are_traced(program, delivered):
    done = program("""
        import atexit, concurrent.futures
        def finish_early_task():
            with early.exec():
                tasks(1)
        atexit.register(finish_early_task)
        on()
        early = gputrace.enqueue()
        atexit.register(tasks, 2)
        pool = concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(time.sleep, 0.1)
        pool.map(work, range(10))
    """)
    assert Counter(task["result"] for task in delivered()) == {"ok": 14}
    assert done.stdout + done.stderr == ""


def test_a_program_that_joins_every_thread_still_ends(program):
    program("""
        import logging, threading
        loggers = set()
        class Noting(logging.Handler):
            def emit(self, record):
                loggers.add(record.name)
        logging.root.addHandler(Noting())
        on(stats_interval="10ms", settings_file="missing.toml"); tasks(1); gputrace.flush()
        wait_until(lambda: loggers == {"gputrace", "gputrace.status"})
        wait_until(lambda: threading.enumerate() == [threading.main_thread()])  # `logging` lists a thread while it logs
    """)


@pytest.mark.parametrize("listening", [False, True], ids=["refuses", "never answers"])
def test_dead_collectors_hold_exit_for_exit_timeout_in_all(start, delivered, listening):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listening:
            server.listen()
        urls = [f"otlp:http://127.0.0.1:{server.getsockname()[1]}/{path}" for path in range(32)]
        process = start(f"on(export={[*urls, 'file:out']}, exit_timeout='1s'); tasks(7); ready(); sys.exit(3)")
        began = time.monotonic()
        _, errors = process.communicate()
    assert time.monotonic() - began < 24  # one timeout for each would be 32 s
    assert process.returncode == 3
    assert len([line for line in errors.splitlines() if "7 tasks were not delivered" in line]) == 1
    assert "Traceback" not in errors
    assert len(delivered()) == 7


def test_after_sigkill_the_recording_still_reads(start, delivered, cli, tmp_path):
    process = start("""
        on(flush_interval="50ms"); ready()
        while True:
            tasks(20); time.sleep(0.001)
    """)
    seen = len(wait_until(delivered))
    process.kill()
    process.communicate()
    assert len(delivered()) >= seen
    cli("report", tmp_path / "out")
