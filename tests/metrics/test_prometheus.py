import logging
import socket
import stat
import threading
import time

import pytest

import gputrace

from support import servers
from support.scraping import Page, scrape
from support.waiting import wait_until


def work(tasks=1, model="net", action="infer"):
    for _ in range(tasks):
        with gputrace.trace(model=model, action=action):
            pass


def flushed(port):
    assert gputrace.flush(30)
    return scrape(port)


@pytest.mark.parametrize("rate", [1, 0.01, 0])
def test_every_task_is_counted_whatever_the_sample_rate(port, tmp_path, rate):
    gputrace.configure(export=f"file:{tmp_path}/traces", sample_rate=rate, metrics=f"prometheus:{port}")
    work(300)
    for _ in range(7):
        with pytest.raises(KeyError), gputrace.trace(model="net", action="infer"):
            raise KeyError
    page = flushed(port)
    assert page.sum("tasks_total", model="net", action="infer", result="ok") == 300
    assert page.sum("tasks_total", result="failed") == 7
    assert page.sum("task_duration_seconds_count") == page.sum("task_duration_seconds_bucket", le="+Inf") == 307
    assert page.sum("phase_duration_seconds_count", phase="exec") == 307
    assert page.sum("dropped_total") == 0


def test_times_are_those_of_the_spans_and_what_was_not_measured_is_absent(port):
    gputrace.configure(metrics=f"prometheus:{port}")
    with gputrace.testing.capture() as records:
        slow, *quick = [gputrace.enqueue(model=model, action="infer") for model in ("big", "net", "net", "net")]
        with slow.exec():
            time.sleep(0.02)
        with gputrace.batch(quick, model="net", action="infer"):
            pass
    page = flushed(port)
    tasks = [record for record in records if record.kind == "task" and record.model == "net"]

    def seconds(field):
        return pytest.approx(sum(getattr(task, field) for task in tasks) / 1e9)

    assert page.sum("task_duration_seconds_sum", model="net") == seconds("total_ns")
    assert page.sum("phase_duration_seconds_sum", model="net", phase="queue") == seconds("queue_ns")
    assert page.sum("phase_duration_seconds_bucket", model="net", phase="queue", le="0.015") == 0
    assert page.sum("blocked_time_seconds_total", model="net", blocker_model="big") == seconds("blocker_ns")
    assert page.sum("executor_busy_seconds_total", model="net") == pytest.approx(tasks[0].exec_ns / 1e9, abs=5e-9)
    assert [page.sum("batch_size_bucket", model="net", le=bound) for bound in "24"] == [0, 3]
    assert page.sum("phase_duration_seconds_count", phase="gpu") is None
    assert page.sum("device_time_seconds_total") is None


def test_queue_depth_rises_and_returns_to_zero(port):
    gputrace.configure(metrics=f"prometheus:{port}")
    tasks = [gputrace.enqueue(model="net", action="infer") for _ in range(5)]
    assert scrape(port).sum("queue_depth", model="net") == 5
    for task in tasks:
        with task.exec():
            pass
    assert scrape(port).sum("queue_depth", model="net") == 0


def test_tasks_that_overflow_the_buffer_are_counted_and_so_is_their_loss(port, tmp_path):
    gputrace.configure(export=f"file:{tmp_path}/traces", buffer_size=10, metrics=f"prometheus:{port}")
    work(5000)
    gputrace.flush(30)
    page = scrape(port)
    assert page.sum("tasks_total") == 5000
    assert page.sum("dropped_total") == gputrace.stats()["dropped"] > 0


def test_labels_stay_text_and_a_task_needs_no_model(port):
    gputrace.configure(metrics=f"prometheus:{port}")
    odd = 'a"} 1\n\\n é\r'
    for model in (odd, None, "x" * 100_000):
        work(model=model)
    assert flushed(port).values("gputrace_model") == {odd, "(none)", "x" * 200}


def test_labels_beyond_the_limit_are_folded_and_no_task_is_lost(port):
    gputrace.configure(metrics=f"prometheus:{port}")
    for number in range(1000):
        work(model=f"user-{number}")
    page = flushed(port)
    assert len(page.values("gputrace_model")) == 201
    assert (page.sum("tasks_total"), page.sum("tasks_total", model="(other)")) == (1000, 800)


def test_it_listens_on_loopback_unless_a_host_is_given(port):
    gputrace.configure(metrics=f"prometheus:{port}")
    with socket.create_server(("127.0.0.2", port)):  # refused if every address were taken
        assert scrape(port)
    gputrace.configure(metrics=f"prometheus:127.0.0.2:{port}")
    assert scrape(port, "127.0.0.2")
    assert not scrape(port)


def test_a_port_that_another_program_holds_is_refused_in_one_line(port):
    with socket.create_server(("127.0.0.1", port)), pytest.raises(gputrace.ConfigError, match=f"{port}.*in use"):
        gputrace.configure(metrics=f"prometheus:{port}")


def test_shutdown_frees_the_port_and_the_next_run_starts_from_zero(port):
    for _ in range(2):
        gputrace.configure(metrics=f"prometheus:{port}")
        work(3)
        assert flushed(port).sum("tasks_total") == 3
        gputrace.shutdown()
        assert not scrape(port)


def test_silent_and_garbled_clients_hold_up_no_scrape(port, caplog):
    threads = set(threading.enumerate())
    gputrace.configure(metrics=f"prometheus:{port}")
    work()
    with socket.create_connection(("127.0.0.1", port)), socket.create_connection(("127.0.0.1", port)) as garbled:
        garbled.sendall(b"\x16\x03\xff\r\n\r\n")
        assert garbled.recv(100).startswith(b"HTTP/1.1 404")
        assert flushed(port).sum("tasks_total") == 1
    assert set(threading.enumerate()) <= threads
    assert not caplog.records


def test_what_is_shared_on_disk_is_private(port, tmp_path):
    gputrace.configure(metrics=f"prometheus:{port}")
    work()
    flushed(port)
    paths = list(tmp_path.rglob("*"))
    assert any(path.suffix == ".ledger" for path in paths)
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}


def test_a_directory_that_others_can_enter_is_not_used(port, tmp_path, caplog):
    folder = tmp_path / f"gputrace-metrics-{tmp_path.stat().st_uid}"
    folder.mkdir()
    folder.chmod(0o777)
    with caplog.at_level(logging.WARNING):
        gputrace.configure(metrics=f"prometheus:{port}")
    work(2)
    assert flushed(port).sum("tasks_total") == 2
    assert not list(folder.iterdir())
    assert "this process alone" in caplog.text


def test_serving_loads_nothing_that_the_program_may_want_to_set_up_first(port, python):
    program = f"""
        import _socket, sys, gputrace
        gputrace.configure(metrics="prometheus:{port}")
        gputrace.trace(len)("")
        gputrace.flush(30)
        client = _socket.socket()
        client.connect(("127.0.0.1", {port}))
        client.sendall(b"GET /metrics HTTP/1.0\\r\\n\\r\\n")
        assert b"gputrace_tasks_total" in client.recv(1 << 16, _socket.MSG_WAITALL)
        print(sorted(sys.modules.keys() & {{"ssl", "prometheus_client", "urllib3", "grpc"}}))
    """
    done = python(program)
    assert (done.stdout, done.stderr) == ("[]\n", "")


@pytest.mark.full
def test_the_page_passes_promtool_and_is_what_the_sdk_would_serve(run):
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from prometheus_client import CollectorRegistry, generate_latest

    from gputrace.metrics import otlp, scrape_page
    from gputrace.metrics.totals import Totals
    from gputrace.schema.metrics import INSTRUMENTS

    from support.engine_scenes import stalled
    from support.known_workload import whole

    totals = Totals('an "odd"\\\nservice')
    totals.observe([(task, task.exec_ns) for task in whole("unused", 0) if task.kind == "task"])
    totals.observe_units([(gputrace.Record("", "", 0, 10**7, kind="request", action="GET /"), {"lock": 10**7})])
    records = stalled()[0]
    totals.observe([(record, 0) for record in records if record.kind == "task"])
    totals.observe_units([(gputrace.Record("", "", 0, 10**7, kind="step", action="train"), {"data": 10**7})])
    totals.observe_iterations([record for record in records if record.kind == "iteration"])
    series = totals.snapshot({("embed", "infer"): 3}, {"file:traces": 5}, {("embed", "infer"): 1})
    for name in INSTRUMENTS.keys() - {key[0] for key in series}:  # those that no task gives
        series[name, *INSTRUMENTS[name].labels] = [7]
    ours = scrape_page.render(series, {}).decode()
    run(servers.promtool(), "check", "metrics", input=ours)

    registry = CollectorRegistry()
    reader = PrometheusMetricReader(disable_target_info=True, scope_info_enabled=False, registry=registry)
    reader._collector._callback = lambda: reader._receive_metrics(otlp.metrics_data(series, {}, 0, 1))
    # The specification gives a gauge of unit 1 this ending, which the SDK's exporter leaves out.
    assert Page(ours.replace("_ratio", "")).samples == Page(generate_latest(registry).decode()).samples


@pytest.mark.full
@pytest.mark.parametrize("first", ["", "import gputrace"])
def test_a_gevent_program_runs_on_and_can_be_scraped(port, start, script, first):
    program = f"""
        {first}
        from gevent import monkey; monkey.patch_all()
        import time, gputrace
        gputrace.configure(metrics="prometheus:{port}")
        for _ in range(500):  # two minutes, if each sleep had to sit out a wait of ours
            gputrace.trace(time.sleep)(0.001)
        time.sleep(600)
    """
    start(script(program))
    wait_until(lambda: (page := scrape(port)) and page.sum("tasks_total") == 500)


@pytest.mark.full
def test_a_scraper_that_hangs_up_does_not_kill_a_program_that_dies_by_sigpipe(port, python):
    python(f"""
        import signal, socket, gputrace
        from support.scraping import scrape
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        gputrace.configure(metrics="prometheus:{port}")
        for number in range(200):
            with gputrace.enqueue(model=f"{{number:0150}}").exec():
                pass
        assert gputrace.flush(30)
        with socket.create_connection(("127.0.0.1", {port})) as scraper:
            scraper.sendall(b"GET /metrics HTTP/1.1\\r\\n\\r\\n")
        assert scrape({port}).sum("tasks_total") == 200
    """)
