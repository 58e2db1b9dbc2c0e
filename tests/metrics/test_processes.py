"""One port is right for all of a program's processes."""

import contextlib
import os
import signal
import urllib.request

import pytest

from support.scraping import scrape
from support.servers import free_ports
from support.waiting import wait_until

pytestmark = pytest.mark.full  # each test starts several processes

OBEDIENT = """
    import sys, gputrace
    gputrace.configure(metrics=f"prometheus:{sys.argv[1]}")
    waiting = gputrace.enqueue(model="net", action="wait")
    for line in sys.stdin:
        for model in line.split():
            with gputrace.trace(model=model, action="infer"):
                pass
        gputrace.flush(30)
        print("done", flush=True)
"""


def tell(process, *models):
    print(*models, file=process.stdin, flush=True)
    assert process.stdout.readline() == "done\n"


def page_of(port):
    return wait_until(lambda: scrape(port), what="a process to serve the port")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, None])
def test_another_process_takes_over_the_port_and_no_counter_falls(port, start, script, ending):
    first = start(script(OBEDIENT), port)
    tell(first, *["net"] * 3)
    second = start(script(OBEDIENT), port)
    tell(second, *["net"] * 4)
    before = page_of(port)
    assert (before.sum("tasks_total", action="infer"), before.sum("queue_depth")) == (7, 2)
    if ending:
        first.send_signal(ending)
        first.wait()
    else:
        first.stdin.close()
        first.stdin = None
        first.wait()
    tell(second, "net")
    for _ in range(2):  # before and after the dead process's file is archived
        after = page_of(port)
        assert (after.sum("tasks_total", action="infer"), after.sum("queue_depth")) == (8, 1)
        assert all(after.samples[key] >= value for key, value in before.samples.items() if "depth" not in key[0])


def test_a_new_run_does_not_inherit_the_counts_of_one_that_was_killed(port, start, script):
    for _ in range(2):
        process = start(script(OBEDIENT), port)
        tell(process, "net", "net")
        assert page_of(port).sum("tasks_total") == 2
        process.kill()
        process.wait()


def test_the_limit_on_labels_holds_across_processes(port, start, script):
    program = script(OBEDIENT)
    first, second = (start(program, port) for _ in range(2))
    tell(first, *(f"a{number}" for number in range(150)))
    models = page_of(port).values("gputrace_model")
    tell(second, *(f"b{number}" for number in range(150)))
    first.kill()
    first.wait()
    page = page_of(port)
    assert page.sum("tasks_total") == 300
    assert models < page.values("gputrace_model")
    assert len(page.values("gputrace_model")) == 201


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_workers_that_come_and_go_are_counted_once(port, python, method):
    program = f"""
        import multiprocessing, gputrace
        from support.scraping import scrape

        @gputrace.trace(model="net")
        def infer(number): ...

        if __name__ == "__main__":
            gputrace.configure(metrics="prometheus:{port}")
            infer(0)
            with multiprocessing.get_context("{method}").Pool(2, maxtasksperchild=2) as pool:
                pool.map(infer, range(6), chunksize=1)
                pool.close()
                pool.join()
            gputrace.flush(30)
            print(scrape({port}).sum("tasks_total"))
    """
    done = python(program)
    assert (done.stdout, done.stderr) == ("7.0\n", "")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_lone_worker_of_an_untraced_parent_continues_the_count_of_the_last(port, python, method):
    program = f"""
        import multiprocessing

        def work():
            import gputrace
            from support.scraping import scrape
            gputrace.configure(metrics="prometheus:{port}")
            gputrace.trace(len)("")
            gputrace.flush(30)
            print(scrape({port}).sum("tasks_total"), flush=True)

        if __name__ == "__main__":
            for _ in range(2):
                worker = multiprocessing.get_context("{method}").Process(target=work)
                worker.start()
                worker.join()
    """
    assert python(program).stdout.split() == ["1.0", "2.0"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")
def test_a_forked_worker_that_drops_its_privileges_is_counted(port, python):
    program = f"""
        import os, gputrace
        from support.scraping import scrape
        gputrace.configure(metrics="prometheus:{port}")
        gputrace.trace(len)("")
        gputrace.flush(30)
        if not os.fork():
            os.setuid(65534)
            gputrace.trace(len)("")
            gputrace.flush(30)
            os._exit(0)
        os.wait()
        print(scrape({port}).sum("tasks_total"))
    """
    assert python(program).stdout == "2.0\n"


@pytest.mark.parametrize("flags", [[], ["--preload"]])
def test_gunicorn_is_counted_exactly_while_workers_are_replaced_and_killed(port, start, script, flags):
    application = f"""
        import os, gputrace
        gputrace.configure(metrics="prometheus:{port}")

        def app(environ, respond):
            with gputrace.trace(model="net", action="infer"):
                respond("200 OK", [])
            return [str(os.getpid()).encode()]
    """
    script(application, "web.py")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    home = dict.fromkeys(("HOME", "XDG_RUNTIME_DIR"), os.environ["TMPDIR"])  # for its control socket
    server = start("-m", "gunicorn", "web:app", "--bind", address, "--workers=2", "--max-requests=12", *flags, env=home)
    page_of(port)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def request():
        try:
            return int(direct.open(f"http://{address}", timeout=60).read())
        except urllib.error.URLError as error:
            assert isinstance(error.reason, ConnectionRefusedError)

    seen = [0]

    def count():
        if page := scrape(port):
            seen.append(page.sum("tasks_total") or 0)
        return seen[-1]

    for round_ in (1, 2, 3):
        workers = {wait_until(request) for _ in range(20)}
        wait_until(lambda: count() >= 20 * round_)  # noqa: B023
        with open(f"/proc/{server.pid}/task/{server.pid}/children") as children:
            for pid in workers & set(map(int, children.read().split())):
                with contextlib.suppress(ProcessLookupError):  # it was exiting anyway
                    os.kill(pid, signal.SIGKILL)
                wait_until(lambda: not os.path.exists(f"/proc/{pid}"))  # noqa: B023
    assert page_of(port).sum("tasks_total") == 60
    assert seen == sorted(seen)


@pytest.mark.parametrize("forks", [False, True])
def test_a_daemon_that_closes_every_descriptor_keeps_its_sockets_and_its_counts(port, python, tmp_path, forks):
    program = f"""
        import fcntl, os, socket, gputrace
        from gputrace.process import sockets
        from support.daemon import check_untouched, replace_descriptors
        from support.scraping import scrape
        from support.waiting import wait_until
        os.umask(0)
        gputrace.configure(metrics="prometheus:{port}", flush_on_sigterm=False)
        if {forks} and os.fork():
            gputrace.shutdown()
            os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
        for tasks in (1, 2, 3):
            gputrace.trace(len)("")
            gputrace.flush(30)
            wait_until(lambda: sockets._open)  # the port is ours, and not the parent's
            silent = wait_until(lambda: scrape({port}) and socket.create_connection(("127.0.0.1", {port})))
            assert wait_until(lambda: scrape({port})).sum("tasks_total") == tasks
            fcntl.fcntl(silent, fcntl.F_DUPFD, 300)  # or the server would wake just as its numbers are replaced
            silent.close()
            wait_until(lambda: len(sockets._open) == 2)  # the scrapes are over; the port and the silent client are left
            if tasks > 1:
                check_untouched(own)
            own = replace_descriptors(40 * tasks)
        gputrace.shutdown()
        check_untouched(own)
    """
    assert python(program).stderr == ""
    assert not [path for path in tmp_path.glob("gputrace-metrics-*/**/*") if path.stat().st_mode & 0o077]


def test_a_daemon_keeps_its_counts_when_the_last_other_process_clears_up(port, python):
    program = f"""
        import os, signal, gputrace
        from support.scraping import scrape
        from support.waiting import wait_until
        gputrace.configure(metrics="prometheus:{port}", flush_on_sigterm=False)
        if child := os.fork():
            os.waitpid(child, os.WUNTRACED)
            gputrace.shutdown()
            os.kill(child, signal.SIGCONT)
            os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
        gputrace.trace(len)("")
        gputrace.flush(30)
        os.closerange(3, 100)
        os.kill(os.getpid(), signal.SIGSTOP)
        gputrace.trace(len)("")
        gputrace.flush(30)
        print(wait_until(lambda: scrape({port})).sum("tasks_total"))
    """
    assert python(program).stdout == "2.0\n"
