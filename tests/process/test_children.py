import signal
import socket
import subprocess
import sys
import urllib.request
from collections import Counter

import pytest

pytestmark = pytest.mark.full  # each test starts several processes

METHODS = ["fork", "forkserver", "spawn"]
STRICT = {"PYTHONWARNINGS": "always"}


def by_process(tasks):
    return sorted(Counter(task["process.pid"] for task in tasks).values())


def test_a_forked_child_repeats_nothing_of_its_parents(program, delivered):
    done = program(
        """
        on(); tasks(50)
        waiting = gputrace.enqueue()
        with gputrace.trace(model="open"):
            pid = os.fork()
            if not pid:
                tasks(10)
                assert gputrace.stats()["processed"] == 10
        if not pid:
            sys.exit()
        assert os.waitpid(pid, 0)[1] == 0
        tasks(10)
        with waiting.exec(): pass
        """,
        env=STRICT,
    )
    tasks = delivered()
    assert by_process(tasks) == [10, 62]
    assert len({task["traceId"] for task in tasks}) == 72
    assert {task["result"] for task in tasks} == {"ok"}
    assert done.stderr == ""


@pytest.mark.parametrize("method", METHODS)
def test_every_kind_of_worker_inherits_the_settings_and_delivers_once(program, delivered, method):
    done = program(
        """
        import concurrent.futures, multiprocessing

        def execute(task):
            with task.exec():
                pass

        if __name__ == "__main__":
            on(); tasks(50)
            os.chdir("/")
            context = multiprocessing.get_context(sys.argv[1])
            child = context.Process(target=tasks, args=(10,))
            child.start(); child.join()
            with context.Pool(2) as pool:  # leaving it terminates the workers
                pool.map(work, range(400))
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                list(pool.map(execute, [gputrace.enqueue(model="sent") for _ in range(5)]))
            print(os.getpid())
        """,
        method,
    )
    tasks, parent = delivered(), int(done.stdout)
    counts = Counter((task["model"], task["process.pid"] == parent, "queue_ns" in task) for task in tasks)
    assert counts == {("m", True, False): 50, ("m", False, False): 410, ("sent", False, True): 5}
    assert done.stderr == ""


def test_terminating_a_child_at_once_never_touches_the_parent(program, delivered):
    program("""
        on()
        for _ in range(20):
            pid = os.fork()
            if not pid:
                time.sleep(600)
            os.kill(pid, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGTERM
            tasks(1)
    """)
    assert len(delivered()) == 20


def test_forks_in_the_middle_of_exports_lose_and_repeat_nothing(program, delivered):
    program("""
        import threading
        on(flush_interval="4ms")
        load = threading.Thread(target=tasks, args=(20_000,))
        load.start()
        children = [os.fork() or (tasks(10), os._exit(0)) for _ in range(8)]
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 8
        load.join()
    """)
    assert by_process(delivered()) == [10] * 8 + [20_000]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the warning came with Python 3.12")
def test_a_fork_beside_the_programs_own_thread_still_warns(program):
    source = """
        import threading
        on()
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        os.waitpid(os.fork() or os._exit(0), 0)
    """
    assert "multi-threaded" in program(source, env=STRICT).stderr


def test_gunicorn_workers_with_preload_deliver_every_request(script, delivered, tmp_path):
    source = """
        import gputrace
        gputrace.configure(export="file:out", flush_interval="1h", exit_timeout="20s")
        with gputrace.trace(model="warm-up"): pass

        @gputrace.trace(model="m")
        def app(environ, start_response):
            start_response("200 OK", [])
            return [b"ok"]
    """
    script(source, "service.py")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--preload", "-w", "2", "-b", f"fd://{listener.fileno()}"]
        server = subprocess.Popen(
            [*command, "--no-control-socket", "service:app"], cwd=tmp_path, pass_fds=[listener.fileno()]
        )
        try:
            for _ in range(40):
                urllib.request.urlopen(f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=60).close()
        finally:
            server.terminate()
            status = server.wait(60)
    assert status == 0
    assert Counter(task["model"] for task in delivered()) == {"warm-up": 1, "m": 40}


@pytest.mark.parametrize("order", [1, -1], ids=["patched first", "traced first"])
def test_gevent_may_patch_the_standard_library(python, delivered, order):
    steps = ["from gevent import monkey; monkey.patch_all()", "import gputrace; gputrace.configure(export='file:out')"]
    source = f"""
        {"; ".join(steps[::order])}
        import gevent, os, signal
        @gputrace.trace
        def nap():
            gevent.sleep(0.01)
        gevent.joinall([gevent.spawn(nap) for _ in range(10)])
        os.waitpid(os.fork() or (nap(), nap(), nap(), os._exit(0)), 0)
        signal.raise_signal(signal.SIGTERM)
    """
    done = python(source, status=-signal.SIGTERM)
    assert by_process(delivered()) == [3, 10]
    assert {task.get("parentSpanId", "") for task in delivered()} == {""}
    assert done.stderr == ""


def test_children_of_a_fork_server_follow_the_latest_settings(program, delivered):
    program("""
        import multiprocessing
        def child(target, argument):
            process = multiprocessing.get_context("forkserver").Process(target=target, args=(argument,))
            process.start(); process.join()
            return process.exitcode
        if __name__ == "__main__":
            child(tasks, 1)
            on(); child(tasks, 2)
            assert child(os._exit, 7) == 7
            gputrace.shutdown(); child(tasks, 4)
    """)
    assert len(delivered()) == 2


def test_a_childs_threads_are_its_own_though_the_parent_never_traced(program):
    done = program("""
        import threading, types
        from gputrace.flow import Executor

        with Executor(1) as executor:  # the wait starts the polling thread, whose id a child's thread may get
            array = types.SimpleNamespace(is_ready=lambda: True)
            executor.submit(lambda: gputrace.current_task().complete_when(array)).result()

        def log_an_error(number):
            with one_at_a_time:
                os.environ["GPUTRACE_SAMPLE_RATE"] = f"wrong{number}"
                gputrace.configure()
            all_logged.wait()
            time.sleep(60)

        if not os.fork():
            one_at_a_time, all_logged = threading.Lock(), threading.Barrier(9)
            for number in range(8):
                threading.Thread(target=log_an_error, args=(number,), daemon=True).start()
            all_logged.wait()
            print(threading.active_count(), flush=True)
            os._exit(0)
        os.wait()
    """)
    assert done.stdout == "9\n"
