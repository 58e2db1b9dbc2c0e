"""Whatever a destination does, each task is exported, dropped or waiting."""

import contextlib
import signal
import stat
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gputrace
from gputrace.delivery.destination import Destination
from gputrace.schema.record import Record
from gputrace.settings import Settings

from support.delivering import counts, dropped_in, run_tasks
from support.receivers import HANG, OtlpStub, Reply
from support.waiting import wait_until


def records(count, first=1, **fields):
    return [Record(f"{n:032x}", f"{n:016x}", n, n + 1, exec_ns=1, **fields) for n in range(first, first + count)]


def soon():
    return time.monotonic() + 30


def spool_files(directory):
    return list(directory.rglob("*.spool"))


def spooled_tasks(directory):
    return sum(int(path.name.split("-")[1]) for path in spool_files(directory))


@pytest.fixture
def answer_next_start(receiver, monkeypatch):
    """Choose the status for the requests of the next `configure`. One of an earlier start may still be on its way."""
    receiver.always = lambda request: int(request.headers["x-status"]) or None
    return lambda status: monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", f"x-status={status or 0}")


def spool_size(directory):
    size = 0
    for path in spool_files(directory):
        with contextlib.suppress(FileNotFoundError):
            size += path.stat().st_size
    return size


steps = st.tuples(st.sampled_from(["tasks", "batches", "wait"]), st.integers(1, 30))
faults = st.sampled_from([None, None, 400, 413, 503])


@settings(max_examples=20)
@given(st.lists(steps, max_size=12), st.lists(faults, max_size=3), st.integers(1, 80), st.booleans())
def test_the_counts_add_up_at_every_moment(tmp_path_factory, steps, faults, buffer_size, spooled):
    spool_dir = str(tmp_path_factory.mktemp("spool")) if spooled else None
    with OtlpStub() as receiver:
        receiver.faults.extend(faults)
        tuning = {"buffer_size": buffer_size, "flush_interval": "2ms", "spool_dir": spool_dir, "exit_timeout": 30}
        gputrace.configure(export=f"otlp:{receiver.url}", phase_spans=False, **tuning)
        total = 0
        for step, count in steps:
            if step == "wait":
                gputrace.flush(0.005)
            elif step == "tasks":
                run_tasks(count)
            else:
                with gputrace.batch([gputrace.enqueue() for _ in range(min(count, buffer_size))]):
                    pass
            total += {"tasks": count, "batches": min(count, buffer_size), "wait": 0}[step]
            assert sum(now := counts()) == total and min(now) >= 0
        receiver.faults.clear()
        gputrace.flush(30)
        gputrace.shutdown()
        assert counts() == (len(receiver.tasks), dropped_in(receiver.spans), 0)
        assert sum(counts()) == total


@pytest.mark.full
def test_a_deep_backlog_arrives_whole_after_a_stall(receiver):
    receiver.always = 503
    gputrace.configure(export=f"otlp:{receiver.url}", phase_spans=False)
    run_tasks(10_500)
    assert counts() == (0, 0, 10_500)
    wait_until(lambda: receiver.requests and receiver.requests[-1].time - receiver.requests[0].time > 0.5)
    run_tasks(300, attributes={"shape": (1, 2)})
    assert counts() == (0, 0, 10_800)
    receiver.always = None
    assert gputrace.flush(30)
    tasks = receiver.tasks
    assert len({span.span_id for span in tasks}) == 10_800 and tasks[-1].attributes["shape"] == (1, 2)


def test_overflow_in_an_outage_is_told_to_the_destination_afterwards(receiver):
    receiver.always = 503
    gputrace.configure(export=f"otlp:{receiver.url}", buffer_size=100)
    run_tasks(1000)
    assert counts() == (0, 900, 100) and not gputrace.flush(0.05)
    receiver.always = None
    gputrace.flush()
    assert counts() == (len(receiver.tasks), dropped_in(receiver.spans), 0) == (100, 900, 0)


def test_exit_gives_up_on_dead_destinations_in_one_line(receiver, python):
    receiver.always = HANG
    with OtlpStub(listening=False) as refusing:
        source = f"""
            import sys, gputrace, support.delivering
            gputrace.configure(export="otlp:{receiver.url},otlp-grpc:{refusing.url}", exit_timeout="0.3s")
            support.delivering.run_tasks(7)
            sys.exit(3)
        """
        done = python(source, status=3, env={"OTEL_EXPORTER_OTLP_TIMEOUT": "1h"})
    (line,) = [line for line in done.stderr.splitlines() if "not delivered" in line]
    assert "7 tasks were" in line and ", 7 to " in line and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("fault", "ending"), [pytest.param(503, "exit", marks=pytest.mark.full), (HANG, "exit"), (HANG, "kill")]
)
def test_with_a_spool_an_outage_that_spans_a_restart_loses_nothing(
    receiver, python, monkeypatch, tmp_path, fault, ending
):
    receiver.always = lambda request: fault if "x-before" in request.headers else None
    source = f"""
        import glob, os, gputrace
        from support.delivering import run_tasks
        from support.waiting import wait_until
        gputrace.configure(export="otlp:{receiver.url}", spool_dir="spool", exit_timeout="0.5s")
        run_tasks(30)
        assert gputrace.stats()["waiting"] == 30
        if {ending == "kill"}:
            gputrace.configure(flush_interval="20ms")
            wait_until(lambda: sum(int(name.split("-")[-2]) for name in glob.glob("spool/*/*.spool")) == 30)
            os.kill(os.getpid(), 9)
    """
    variables = {"OTEL_SERVICE_NAME": "api", "OTEL_EXPORTER_OTLP_HEADERS": "x-before=the restart"}
    done = python(source, status=-signal.SIGKILL if ending == "kill" else 0, env=variables)
    assert "not delivered" not in done.stderr
    assert not any(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for path in (tmp_path / "spool").rglob("*"))
    for service, delivered in (("another", 0), ("api", 30), ("api", 30)):
        monkeypatch.setenv("OTEL_SERVICE_NAME", service)
        gputrace.configure(export=f"otlp:{receiver.url}", spool_dir=tmp_path / "spool")
        wait_until(lambda delivered=delivered: gputrace.flush(30) and len(receiver.tasks) >= delivered)
        gputrace.shutdown()
        assert len(receiver.tasks) == delivered and counts() == (0, 0, 0)
    assert not spool_files(tmp_path)


def test_a_live_process_keeps_its_own_spool_files(receiver, python, monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "api")
    receiver.faults.append(Reply(503, headers={"Retry-After": "60"}))
    gputrace.configure(export=f"otlp:{receiver.url}", spool_dir=tmp_path, flush_interval=0.02, exit_timeout=0)
    run_tasks(5)
    assert counts() == (0, 0, 5)
    wait_until(lambda: receiver.requests and spool_files(tmp_path))
    second = f"""
        import gputrace
        gputrace.configure(export="otlp:{receiver.url}", spool_dir="{tmp_path}")
        assert gputrace.flush(30)
    """
    python(second)
    assert not receiver.tasks
    gputrace.shutdown()
    assert counts() == (0, 0, 5)
    gputrace.configure(export=f"otlp:{receiver.url}", spool_dir=tmp_path)
    wait_until(lambda: not spool_files(tmp_path))
    assert len(receiver.tasks) == 5


def test_the_spool_stays_under_max_disk_and_the_loss_is_told(receiver, tmp_path):
    receiver.always = 503
    gputrace.configure(export=f"otlp:{receiver.url}", spool_dir=tmp_path, flush_interval=0.01, max_disk=30_000)
    for _ in range(12):
        before = set(spool_files(tmp_path))
        run_tasks(80)
        wait_until(lambda before=before: set(spool_files(tmp_path)) - before)
    wait_until(lambda: counts()[1] > 360 and spool_size(tmp_path) <= 30_000)
    receiver.always = None
    assert not gputrace.flush(30)
    gputrace.shutdown()
    exported, dropped, _ = counts()
    assert (exported, dropped) == (len(receiver.tasks), dropped_in(receiver.spans)) and 100 < exported < 600
    assert exported + dropped == 960


@pytest.mark.full
def test_a_flush_that_is_not_answered_leaves_the_tasks_in_the_spool(receiver, tmp_path):
    receiver.always = HANG
    gputrace.configure(export=f"otlp:{receiver.url}", spool_dir=tmp_path, flush_interval="1h", exit_timeout=0)
    run_tasks(5)
    assert counts() == (0, 0, 5) and not gputrace.flush(0)
    wait_until(lambda: spool_files(tmp_path))
    gputrace.shutdown()
    assert counts() == (0, 0, 5)


@pytest.mark.full
def test_what_the_spool_loses_at_exit_is_told_after_any_number_of_restarts(tmp_path, receiver, answer_next_start):
    answer_next_start(503)
    tuning = {"export": f"otlp:{receiver.url}", "spool_dir": tmp_path, "flush_interval": "1h", "max_disk": 20_000}
    for _ in range(3):
        gputrace.configure(**tuning, exit_timeout=1)
        run_tasks(400)  # more than the cap holds
        gputrace.flush(0.05)
        gputrace.shutdown()
        assert spool_size(tmp_path) <= 22_000  # the losses come last, and are always kept
    answer_next_start(None)
    gputrace.configure(**tuning)
    wait_until(lambda: gputrace.flush(30) and not spool_files(tmp_path))
    assert len(receiver.tasks) + dropped_in({span.span_id: span for span in receiver.spans}.values()) == 1200
    assert 0 < len(receiver.tasks) < 400


@pytest.mark.full
def test_running_out_of_descriptors_does_not_empty_the_spool(receiver, python, tmp_path):
    receiver.always = lambda request: None if (tmp_path / "limited").exists() else (tmp_path / "asked").touch() or 503
    python(f"""
        import glob, os, resource, gputrace
        from support.delivering import counts, run_tasks
        from support.waiting import wait_until
        gputrace.configure(export="otlp:{receiver.url}", spool_dir="spool", flush_interval="20ms")
        for files in (1, 2):
            run_tasks(1)
            wait_until(lambda: len(glob.glob("spool/*/*.spool")) == files)
        wait_until(lambda: os.path.exists("asked"))
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        os.mkdir("limited")  # which takes no descriptor
        wait_until(lambda: counts()[0])  # over the connection that is still open
        assert not gputrace.flush(0.1)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert gputrace.flush(30) and counts() == (2, 0, 0), counts()
    """)


@pytest.mark.full
def test_a_forked_child_holds_none_of_the_parents_connections(receiver, python):
    python(f"""
        import os, stat, gputrace, support.delivering

        def sockets():
            paths = [f"/dev/fd/{{number}}" for number in range(3, 64)]
            return sum(stat.S_ISSOCK(os.stat(path).st_mode) for path in paths if os.path.exists(path))

        gputrace.configure(export="otlp:{receiver.url}")
        support.delivering.run_tasks(1)
        assert gputrace.flush(30) and sockets() == 1
        if not os.fork():
            os._exit(sockets())
        support.delivering.run_tasks(1)
        assert os.wait()[1] == 0 and gputrace.flush(30)
    """)
    assert len(receiver.tasks) == 2


def test_a_damaged_spool_file_is_counted_and_stops_nothing(receiver, tmp_path):
    receiver.faults.append(Reply(503, headers={"Retry-After": "60"}))
    gputrace.configure(export=f"otlp:{receiver.url}", spool_dir=tmp_path, flush_interval="1h", exit_timeout=0.5)
    run_tasks(5)
    gputrace.flush(0)
    wait_until(lambda: spool_files(tmp_path) and receiver.requests)
    gputrace.shutdown()
    (path,) = spool_files(tmp_path)
    path.write_bytes(path.read_bytes()[:50])
    gputrace.configure(export=f"otlp:{receiver.url}", spool_dir=tmp_path)
    run_tasks(2)
    wait_until(lambda: not spool_files(tmp_path))
    assert not gputrace.flush(30)
    assert (len(receiver.tasks), dropped_in(receiver.spans)) == (2, 5)


@pytest.mark.full
def test_a_receiver_that_hangs_up_does_not_kill_a_program_that_dies_by_sigpipe(python):
    python("""
        import signal, socket, gputrace, support.delivering
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        server = socket.create_server(("127.0.0.1", 0))
        gputrace.configure(export=f"otlp:http://127.0.0.1:{server.getsockname()[1]}", exit_timeout=0)
        support.delivering.run_tasks(600, attributes={"text": "x" * 4000})
        for _ in range(4):
            server.accept()[0].close()
    """)


@pytest.mark.full
@pytest.mark.parametrize("patched", ["first", "after import", "after configure"])
def test_delivery_goes_on_under_gevent_and_starts_no_event_loop(certificate, python, patched):
    with OtlpStub(tls=certificate.server_context()) as receiver:
        receiver.faults.append(503)
        lines = ["import gputrace", f"gputrace.configure(export='otlp:{receiver.url}', exit_timeout=60)"]
        lines.insert(["first", "after import", "after configure"].index(patched), "import gevent.monkey as m")
        lines.insert(lines.index("import gevent.monkey as m") + 1, "m.patch_all()")
        lines += ["import gc, gevent.hub, support.delivering as d", "d.run_tasks(5)", "assert gputrace.flush()"]
        lines += ["hubs = [o for o in gc.get_objects() if type(o) is gevent.hub.Hub]"]
        lines += ["assert all(hub.main_hub for hub in hubs)", "d.run_tasks(5)"]
        done = python("\n".join(lines), env={"OTEL_EXPORTER_OTLP_CERTIFICATE": certificate.pem})
        assert "Traceback" not in done.stderr and len(receiver.tasks) == 10


def test_with_no_thread_to_be_had_waiting_does_the_work(receiver, python):
    receiver.faults.append(503)
    receiver.always = lambda request: HANG if len(receiver.tasks) >= 3 else None
    python(f"""
        import threading, gputrace
        from support.delivering import counts, run_tasks
        threading.stack_size(1 << 60)  # so that no thread can start
        gputrace.configure(export="otlp:{receiver.url}", exit_timeout=0.5)
        run_tasks(3)
        assert gputrace.flush(30) and counts() == (3, 0, 0)
        run_tasks(2)
        gputrace.shutdown()
        assert counts() == (3, 2, 0), counts()
    """)
    assert len(receiver.tasks) == 3


def test_a_record_that_cannot_be_encoded_costs_only_itself(receiver, caplog):
    destination = Destination(f"otlp:{receiver.url}", Settings(), {}, check_spool=False)
    before_1970 = Record("1" * 32, "1" * 16, -5, 0)
    destination.offer([*records(2), before_1970], 3, 0, time.monotonic())
    assert not destination.flush(soon())
    destination.stop(soon())
    assert destination.counts() == (len(receiver.tasks), dropped_in(receiver.spans), 0) == (2, 1, 0)
    assert "the span cannot be encoded" in caplog.text


@pytest.mark.parametrize("status", [401, *(pytest.param(code, marks=pytest.mark.full) for code in (403, 404))])
def test_a_start_with_wrong_credentials_keeps_the_spool_and_adds_to_it(receiver, answer_next_start, tmp_path, status):
    def refusals():
        return [request for request in receiver.requests if request.headers["x-status"] == str(status)]

    for answer, tasks, kept in ((503, 5, 5), (status, 2, 7), (None, 0, 0)):
        answer_next_start(answer)
        gputrace.configure(export=f"otlp:{receiver.url}", spool_dir=tmp_path, exit_timeout=0)
        run_tasks(tasks)
        gputrace.flush(0)
        wait_until(lambda answer=answer: answer != status or len(refusals()) > 1)
        wait_until(lambda kept=kept: spooled_tasks(tmp_path) == kept)
        assert gputrace.flush(0.05 if answer else 30) == (answer is None)
        gputrace.shutdown()
    assert (len(receiver.tasks), dropped_in(receiver.spans), spool_files(tmp_path)) == (7, 0, [])
