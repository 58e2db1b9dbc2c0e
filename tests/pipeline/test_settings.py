import datetime
import json
import threading

import pytest

import gputrace
from gputrace.settings import TABLE, parse

from support.paths import ROOT
from support.raw_spans import raw_spans
from support.waiting import wait_until

ONE_TASK = "import gputrace\nwith gputrace.trace(model='m'): print('ran')\n"


def run_tasks(count=1, model="m"):
    for _ in range(count):
        with gputrace.trace(model=model):
            pass


@pytest.mark.parametrize(
    ("name", "spellings", "expected"),
    [
        ("sample_rate", [0.01, "0.01", "1%", " 1 % ", "1/100", "1e-2", "*=1%", {"*": 0.01}], {"*": 0.01}),
        ("sample_rate", ["resnet=1%,*=1", "resnet = 1/100, ", {"resnet": "1%"}], {"*": 1, "resnet": 0.01}),
        ("flush_interval", [0.25, "250ms", "0.25s", "250 MS", datetime.timedelta(milliseconds=250)], 0.25),
        ("max_disk", ["64MB", "64 mb", 64_000_000], 64_000_000),
        ("keep_errors", [False, "false", "0", "No"], False),
        ("keep_slow", [None, False, "off"], None),
        ("buffer_size", [1000, "1_000", "1e3"], 1000),
        ("export", ["file:/a,b, otlp", ["file:/a,b", "otlp", "otlp"]], ("file:/a,b", "otlp")),
    ],
)
def test_every_spelling_means_the_same_also_in_a_child(name, spellings, expected):
    for spelling in spellings:
        parsed = parse({name: spelling})
        assert parsed == parse(json.loads(json.dumps(parsed))) == {name: expected}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sample_rate": 100}, "write 1/100"),
        ({"sample_rate": "m=-1"}, "a share such as"),
        ({"sample_rate": float("nan")}, "a share such as"),
        ({"sample_rat": 1}, "Did you mean sample_rate"),
        ({"flush_interval": 0}, "above 0"),
        ({"keep_slow": "p100"}, "a percentile such as p99"),
        ({"max_disk": "1e308TB"}, "a size such as"),
        ({"buffer_size": True}, "whole number"),
        ({"metrics": "prometheus:99999"}, "prometheus:PORT"),
        ({"export": "file:"}, "needs a path"),
        ({"export": "kafka:topic"}, "kafka"),
        ({"export": 5}, "a destination is text"),
    ],
)
def test_a_wrong_setting_names_its_cure_and_leaves_tracing_off(settings, message):
    with pytest.raises(gputrace.ConfigError, match=message):
        gputrace.configure(**settings)
    assert gputrace.enqueue().traceparent == ""


def test_the_docs_have_a_row_for_each_setting():
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name, row in TABLE.items() if f"| `{name}` | `{row.default}` | {row.meaning}" not in page] == []


def test_a_second_configure_changes_only_what_it_is_given(tmp_path):
    gputrace.configure(export=f"file:{tmp_path}/a")
    run_tasks(2)
    gputrace.configure(sample_rate=0)
    run_tasks(4)
    with pytest.raises(gputrace.ConfigError):
        gputrace.configure(export="kafka:topic", sample_rate=1)
    gputrace.configure(export=f"file:{tmp_path}/b")
    run_tasks(8)
    gputrace.configure(sample_rate=1)
    run_tasks(16)
    gputrace.shutdown()
    assert (len(raw_spans(tmp_path / "a")), len(raw_spans(tmp_path / "b"))) == (2, 16)


def test_the_strongest_source_wins(tmp_path, monkeypatch):
    def weight():
        with gputrace.testing.capture() as records:
            run_tasks(400)
        return round(max(task.weight for task in records))

    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    gputrace.configure()
    assert weight() == 2
    monkeypatch.setenv("GPUTRACE_SAMPLE_RATE", "1/3")
    gputrace.configure()
    assert weight() == 3
    gputrace.configure(sample_rate="1/4")
    assert weight() == 4
    monkeypatch.setenv("GPUTRACE_RUN_FLAGS", '{"sample_rate": "1/5"}')
    gputrace.configure()
    assert weight() == 5
    (tmp_path / "s.toml").write_text('sample_rate = "1/6"')
    gputrace.configure(settings_file=tmp_path / "s.toml")
    assert weight() == 6
    gputrace.shutdown()
    monkeypatch.setenv("GPUTRACE_DISABLED", "1")
    gputrace.configure(export=f"file:{tmp_path}")
    assert gputrace.enqueue().traceparent == ""


def test_the_settings_file_retunes_a_running_service_and_survives_a_bad_edit(tmp_path, caplog):
    def sampled():
        task = gputrace.enqueue()
        return task.traceparent.endswith("-01")

    path = tmp_path / "gputrace.toml"
    gputrace.configure(settings_file=path)
    wait_until(lambda: "does not exist" in caplog.text)
    path.write_text("sample_rate = 0")
    wait_until(lambda: not sampled())
    path.write_text("sample_rate = 100")
    wait_until(lambda: "The last good settings stay" in caplog.text)
    gputrace.configure(export=f"file:{tmp_path}/meanwhile", sample_rate=1)
    assert not sampled()
    assert list(gputrace.stats()["destinations"]) == [f"file:{tmp_path}/meanwhile"]
    path.write_bytes(f'[gputrace]\r\nsample-rate = "100%"\r\nexport = "file:{tmp_path}/new"\r\n'.encode("utf-16"))
    wait_until(sampled)
    wait_until(lambda: raw_spans(tmp_path / "new"))
    assert len(caplog.records) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_settings_file_means_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "gputrace.toml"
    path.write_text(f'[gputrace]\nexport = "file:{tmp_path}/café"\n', encoding=encoding, newline=newline)
    gputrace.configure(settings_file=path)
    assert list(gputrace.stats()["destinations"]) == [f"file:{tmp_path}/café"]


def test_the_environment_turns_tracing_on_and_names_the_service(python, tmp_path):
    env = {"GPUTRACE_EXPORT": "file:out", "OTEL_SERVICE_NAME": "api", "OTEL_RESOURCE_ATTRIBUTES": "team=ml%20ops"}
    assert python(ONE_TASK, env=env).stderr == ""
    (task,) = raw_spans(tmp_path / "out")
    assert (task["service.name"], task["team"]) == ("api", "ml ops")
    assert {"host.name", "process.pid"} <= set(task)


def test_a_resource_attribute_with_no_value_is_named_and_costs_no_other(python, tmp_path):
    done = python(ONE_TASK, env={"GPUTRACE_EXPORT": "file:out", "OTEL_RESOURCE_ATTRIBUTES": "oops, query = a=b ,"})
    (line,) = done.stderr.splitlines()
    assert "'oops' is ignored" in line
    assert [task["query"] for task in raw_spans(tmp_path / "out")] == ["a=b"]


@pytest.mark.parametrize("wrong", [{"GPUTRACE_SAMPLE_RATE": "100"}, {"GPUTRACE_EXPORT": "kafka:topic"}])
def test_a_wrong_variable_logs_one_error_and_leaves_tracing_off(python, tmp_path, wrong):
    done = python(ONE_TASK + "gputrace.configure(keep_errors=True)", env={"GPUTRACE_EXPORT": "file:out"} | wrong)
    assert done.stdout == "ran\n"
    (line,) = done.stderr.splitlines()
    assert line.endswith("Tracing is off.")
    assert raw_spans(tmp_path / "out") == []


def test_configuring_off_the_main_thread_says_that_sigterm_will_not_flush(caplog):
    thread = threading.Thread(target=gputrace.configure)
    thread.start(), thread.join()
    assert "outside the main thread" in caplog.text


def test_importing_starts_and_loads_nothing(python):
    python("""
        import atexit, os, signal, sys
        before = set(sys.modules), os._exit, signal.set_wakeup_fd
        import gputrace
        with gputrace.trace(): pass
        loaded = {name.split(".")[0] for name in set(sys.modules) - before[0]} - sys.stdlib_module_names
        assert loaded == {"gputrace"}, loaded
        assert before[1:] == (os._exit, signal.set_wakeup_fd)
        assert len(sys._current_frames()) == 1
    """)
