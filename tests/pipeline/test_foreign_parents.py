"""Sampling beside the real OpenTelemetry SDK: the same traces, the right counts, and no sample shown as the whole."""

import contextlib
import json
import pickle
import random

import pytest
from click.testing import CliRunner
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import gputrace
from gputrace.cli.main import gputrace as command
from gputrace.exporters.encoding import otlp_protobuf
from gputrace.flow import Executor

from support.raw_spans import raw_spans

HIGHEST = int("f" * 32, 16)  # an id that passes any rate of ours
# Written by release 0.1.0 at a rate of 25%, for a task under a sampled parent.
RELEASED_PICKLE = (
    b"cgputrace.capture.task\n_unpickle\n(((Vm\nNNNNNt(L1L\n(L255L\nL1L\nI01\nL54043195528445952L\nV\nt"
    b"(L255L\nL2L\nI01\nL54043195528445952L\nV\ntt(I01\nI1\nVelsewhere\nI5\nN(lt((dNN(ttttR."
)


class Recording:
    def __init__(self, directory, monkeypatch):
        self.directory, self._monkeypatch = directory, monkeypatch

    def start(self, sampler=None, argument=None, **settings):
        for name, value in {"OTEL_TRACES_SAMPLER": sampler, "OTEL_TRACES_SAMPLER_ARG": argument}.items():
            if value is not None:
                self._monkeypatch.setenv(name, value)
        gputrace.configure(**{"export": f"file:{self.directory}"} | settings)

    def tasks(self):
        assert gputrace.flush()
        stats = gputrace.stats()
        assert stats["processed"] == stats["exported"] + stats["sampled_out"]
        return gputrace.load(self.directory) if any(self.directory.iterdir()) else []

    def report(self, *flags):
        assert gputrace.flush()
        done = CliRunner().invoke(command, ["report", str(self.directory), *flags], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads(done.output) if "--json" in flags else " ".join(done.output.split())


@pytest.fixture
def recording(tmp_path, monkeypatch):
    state = random.getstate()
    random.seed(1)  # the SDK draws its ids here
    (tmp_path / "out").mkdir()
    yield Recording(tmp_path / "out", monkeypatch)
    random.setstate(state)


def work(model="m", **labels):
    with gputrace.trace(model=model, **labels) as task:
        return task


def serve(requests, handle=work, sampler=None):
    """Handle each request in a span of the SDK's, and return the ids of the traces that it kept."""
    tracer, kept = TracerProvider(sampler, shutdown_on_exit=False).get_tracer("server"), set()
    for _ in range(requests):
        with tracer.start_as_current_span("request") as span:
            handle()
        if span.get_span_context().trace_flags.sampled:
            kept.add(f"{span.get_span_context().trace_id:032x}")
    return kept


def parent(flags=1, ot=None, trace_id=HIGHEST):
    state = trace.TraceState([("ot", ot)] if ot else [])
    return trace.SpanContext(trace_id, 2, True, trace.TraceFlags(flags), state)


def header(flags, trace_id=HIGHEST):
    return f"00-{trace_id:032x}-{'b' * 16}-{flags:02x}"


@pytest.mark.parametrize("parent_sampling", ["follow", "ignore"])
@pytest.mark.parametrize("sampler", ["parentbased_traceidratio", "traceidratio"])
def test_we_keep_the_traces_that_the_sdk_kept_with_its_weight(recording, sampler, parent_sampling):
    recording.start(sampler, "0.1", parent_sampling=parent_sampling)
    kept = serve(400)
    tasks, report = recording.tasks(), recording.report("--json")
    assert {task.trace_id for task in tasks} == kept
    assert {(task.weight, task.trace_state) for task in tasks} == {(10, "")}
    assert (report["tasks"], report["hidden"], report["estimated"]) == (10 * len(kept), 0, True)


def test_every_way_to_a_child_keeps_the_trace_and_its_weight(recording):
    def handle():
        with gputrace.group(model="group"), gputrace.trace(model="first") as first:
            work("nested")
            work("by header", parent=first.traceparent)
            with first.as_current():
                serve(1, lambda: work("under another span"))
        with pickle.loads(pickle.dumps(gputrace.enqueue(model="pickled"))).exec():
            pass
        with gputrace.batch([gputrace.enqueue(model="batched") for _ in range(2)]):
            pass
        flow.submit(str, flow.submit(int)).result()

    recording.start("parentbased_traceidratio", "0.25")
    with Executor() as flow:
        kept = serve(60, handle)
    tasks = recording.tasks()
    assert sorted(task.trace_id for task in tasks) == sorted([*kept] * 9)
    assert {(task.weight, task.trace_state) for task in tasks} == {(4, "")}
    for kind in ("group", "batch"):
        assert sorted(span["traceId"] for span in raw_spans(recording.directory, kind)) == sorted(kept)


@pytest.mark.parametrize(
    ("sampler", "argument", "settings", "given", "expected"),
    [
        ("traceidratio", "0.1", {}, header(1, trace_id=1), (10, "")),
        ("traceidratio", "0.1", {}, parent(ot="th:8", trace_id=1 << 55), (2, "ot=th:8")),
        ("traceidratio", "0.1", {}, parent(ot="rv:00000000000001"), (10, "ot=rv:00000000000001")),
        ("traceidratio", "0.1", {}, parent(ot="th:8", trace_id=1), (10, "")),
        ("traceidratio", "0.1", {"sample_rate": 1}, header(1, trace_id=1), (10, "")),
        ("traceidratio", "0.1", {"sample_rate": 0.25}, parent(ot="th:8"), (4, "ot=th:c")),
        ("traceidratio", "0.1", {"sample_rate": 0}, header(1), None),
        ("traceidratio", "10%", {}, header(1, trace_id=1), None),
        ("traceidratio", "1e-30", {}, header(1), (2**56, "")),
        ("always_on", "0.1", {}, header(1, trace_id=1), (1, "")),
        ("always_off", None, {}, header(1), None),
        ("parentbased_always_off", None, {}, header(1, trace_id=1), (1, "")),
        ("parentbased_always_off", None, {}, None, None),
        (None, None, {"sample_rate": 0.5}, header(1), (2, "")),
        (None, None, {"parent_sampling": "ignore"}, parent(ot="th:c"), (1, "ot=th:0")),
        (None, None, {"parent_sampling": "ignore", "sample_rate": 0.5}, header(0), (2, "")),
        (None, None, {"parent_sampling": "ignore", "sample_rate": 0.5}, header(0, trace_id=1), None),
    ],
)
def test_the_weight_and_threshold_under_a_parent(recording, sampler, argument, settings, given, expected):
    recording.start(sampler, argument, **settings)
    work(parent=given)
    assert [(task.weight, task.trace_state) for task in recording.tasks()] == [expected] * bool(expected)


def test_our_rates_multiply_with_the_sdks_even_a_small_one(recording):
    recording.start("parentbased_traceidratio", "0.002", sample_rate="rare=1,*=50%")
    ratio = sampling.TraceIdRatioBased(0.002)
    for model in ["rare", "common"] * 400:
        work(model, parent=header(1, random.getrandbits(64) << 64 | random.randrange(ratio.bound)))
    assert {(task.model, round(task.weight)) for task in recording.tasks()} == {("rare", 500), ("common", 1000)}
    counts = {group["model"]: group["count"] for group in recording.report("--json")["groups"]}
    assert counts == {"rare": 200_000, "common": pytest.approx(200_000, rel=0.2)}


def test_our_own_header_keeps_the_weight_of_our_own_trace(recording):
    recording.start("parentbased_traceidratio", "0.1", sample_rate=0.5)
    for _ in range(60):
        work("child", parent=work("root").traceparent)
    tasks = recording.tasks()
    assert {(task.weight, task.trace_state) for task in tasks} == {(2, "ot=th:8")}
    assert len(tasks) == 2 * len({task.trace_id for task in tasks})


def test_failures_and_slow_tasks_are_neither_hidden_nor_counted_twice(recording):
    recording.start(keep_slow="1ns")
    for flags in (0, 1):
        work("slow", parent=header(flags))
        with contextlib.suppress(ValueError), gputrace.trace(model="failed", parent=header(flags)):
            raise ValueError
    found = [(task.kept, task.weight) for task in recording.tasks()]
    assert found == [("slow", 0), ("error", 1), (None, 1), (None, 1)]
    report = recording.report("--json")
    assert (report["tasks"], report["failed"], report["hidden"]) == (3, 2, 1)


@pytest.mark.parametrize(("sampler", "argument"), [("traceidratio", "a tenth"), ("traceidratio", "10"), ("tenth", "")])
def test_a_wrong_sampler_is_logged_and_tracing_goes_on(recording, caplog, sampler, argument):
    recording.start(sampler, argument)
    work()
    assert [task.weight for task in recording.tasks()] == [1]
    assert caplog.text.count("OTEL_TRACES_SAMPLER") == 1


@pytest.mark.parametrize("scheme", ["file", "ndjson"])
@pytest.mark.parametrize("ratio", [0.1, 0])
def test_the_report_says_how_many_tasks_a_sampler_in_code_hid(recording, caplog, tmp_path, scheme, ratio):
    recording.start(export=f"{scheme}:{recording.directory}")
    kept = len(serve(300, sampler=sampling.TraceIdRatioBased(ratio)))
    assert len(recording.tasks()) == kept
    report = recording.report("--json")
    assert (report["tasks"], report["hidden"], report["dropped"], report["estimated"]) == (kept, 300 - kept, 0, True)
    text = recording.report("--html", str(tmp_path / "page.html"))
    for said in (text, report["notes"][0], (tmp_path / "page.html").read_text()):
        assert f"{300 - kept} tasks hidden" in said and "parent_sampling=ignore" in said
    assert not caplog.text


def test_a_ratio_that_the_parents_did_not_apply_accounts_for_nothing(recording):
    recording.start("parentbased_traceidratio", "0.1")
    serve(200, sampler=sampling.ALWAYS_OFF)
    assert recording.report("--json")["hidden"] == 200


def test_tasks_are_not_hidden_once_thresholds_account_for_them(recording):
    recording.start()
    for trace_id in (1, 2, 3):
        work(parent=parent(0, trace_id=trace_id))
    assert recording.report("--json")["hidden"] == 3
    work(parent=parent(ot="th:c"))
    report = recording.report("--json")
    assert (report["tasks"], report["hidden"]) == (4, 0)


def test_a_sampler_that_skips_a_span_inside_our_task_hides_what_follows(recording):
    recording.start()
    with gputrace.trace(model="outer") as outer, outer.as_current():
        serve(1, sampler=sampling.ALWAYS_OFF)
    report = recording.report("--json")
    assert (report["tasks"], report["hidden"]) == (1, 1)


def test_other_destinations_get_one_log_line_and_no_bookkeeping(recording, caplog, tmp_path):
    memory = InMemorySpanExporter()
    recording.start(export=[memory, f"file:{recording.directory}"])
    for _ in range(2):
        work(parent=header(0))
        assert gputrace.flush()
    assert not memory.get_finished_spans()
    assert caplog.text.count("parent_sampling=ignore") == 1
    targets = ["--to", f"perfetto:{tmp_path}/timeline.json", "--to", f"file:{tmp_path}/copy"]
    assert CliRunner().invoke(command, ["export", str(recording.directory), *targets]).exit_code == 0
    assert "hidden" not in "".join(path.read_text() for path in tmp_path.glob("timeline.json"))
    assert sum(span["size"] for span in raw_spans(tmp_path / "copy", "hidden")) == 2


def test_parent_sampling_can_change_while_the_program_runs(recording):
    recording.start()
    work("before", parent=header(0))
    gputrace.configure(parent_sampling="ignore")
    work("after", parent=header(0))
    assert [task.model for task in recording.tasks()] == ["after"]
    assert recording.report("--json")["hidden"] == 1


def test_ignoring_a_parent_does_not_turn_on_the_programs_own_tracing(recording):
    recording.start(parent_sampling="ignore")
    with gputrace.trace(model="outer", parent=header(2)) as task, task.as_current():
        assert not serve(1)
    assert task.traceparent.endswith("-02")
    assert len(recording.tasks()) == 2


@pytest.mark.parametrize(("flags", "rate", "handed_on"), [(3, 1, 3), (2, 1, 2), (3, 0, 2), (1, 1, 1), (0xFF, 1, 3)])
@pytest.mark.parametrize("make", [header, parent])
def test_the_random_flag_is_handed_on(make, flags, rate, handed_on):
    gputrace.configure(sample_rate=rate)
    task = pickle.loads(pickle.dumps(gputrace.enqueue(parent=make(flags))))
    with task.exec(), task.as_current():
        assert trace.get_current_span().get_span_context().trace_flags == handed_on
        assert {task.traceparent[-2:], work().traceparent[-2:]} == {f"{handed_on:02x}"}


def test_exported_spans_carry_the_random_flag(recording):
    memory = InMemorySpanExporter()
    recording.start(export=[memory, f"file:{recording.directory}"])
    work(parent=header(3)), work(parent=header(1))
    body = otlp_protobuf.request(otlp_protobuf.ProtobufSpans(phase_spans=False).encode(recording.tasks()))
    spans = ExportTraceServiceRequest.FromString(body).resource_spans[0].scope_spans[0].spans
    assert [span.flags for span in spans] == [3, 0]
    assert [span.get("flags") for span in raw_spans(recording.directory)] == [3, None]
    assert [span.context.trace_flags for span in memory.get_finished_spans()] == [3, 1]


def test_a_task_that_the_first_release_pickled_still_runs(recording):
    recording.start()
    with pickle.loads(RELEASED_PICKLE).exec() as task:
        assert task.traceparent.endswith("-01")
    assert [(task.weight, task.trace_state) for task in recording.tasks()] == [(4, "ot=th:c")]
