"""An SDK exporter or processor as a destination."""

import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import gputrace

from support.delivering import counts, run_tasks
from support.paths import ROOT


@pytest.mark.parametrize("wrap", [lambda exporter: exporter, SimpleSpanProcessor], ids=["exporter", "processor"])
def test_tasks_and_the_programs_spans_nest_in_each_other(wrap):
    memory, provider, global_provider = InMemorySpanExporter(), TracerProvider(), trace.get_tracer_provider()
    provider.add_span_processor(SimpleSpanProcessor(memory))
    tracer = provider.get_tracer("app")
    gputrace.configure(export=wrap(memory), exit_timeout="60s")
    with tracer.start_as_current_span("request"), gputrace.trace(model="m", action="infer") as task, task.as_current():
        tracer.start_span("lookup").end()
    gputrace.shutdown()
    tracer.start_span("after our shutdown").end()
    spans = {span.name: span for span in memory.get_finished_spans()}
    assert spans["infer m"].parent.span_id == spans["request"].context.span_id
    assert spans["lookup"].parent.span_id == spans["infer m"].context.span_id
    assert "after our shutdown" in spans and trace.get_tracer_provider() is global_provider


def test_a_processor_may_change_a_span_at_its_start():
    ended = []

    class Tagging(SpanProcessor):
        def on_start(self, span, parent_context=None):
            span.set_attribute("team", "search")

        def on_end(self, span):
            ended.append(span)

    gputrace.configure(export=Tagging())
    with pytest.raises(ValueError), gputrace.trace(model="m"):
        raise ValueError("no")
    assert gputrace.flush()
    (span,) = ended
    assert (span.attributes["team"], span.status.description, span.events[0].name) == ("search", "no", "exception")


def test_a_burst_does_not_overflow_a_batch_processors_queue():
    memory = InMemorySpanExporter()
    processor = BatchSpanProcessor(memory, max_queue_size=64, max_export_batch_size=64)
    gputrace.configure(export=processor)
    run_tasks(1000)
    assert gputrace.flush() and len(memory.get_finished_spans()) == 1000
    processor.shutdown()
    run_tasks(3)
    assert not gputrace.flush() and counts() == (1000, 3, 0)


@pytest.mark.parametrize("export", [lambda: SpanExportResult.FAILURE, lambda: 1 / 0, sys.exit])
def test_an_exporter_that_fails_costs_only_the_tasks_it_was_given(export, warnings):
    class Failing(SpanExporter):
        def export(self, spans):
            return export()

    gputrace.configure(export=Failing())
    run_tasks(4)
    assert not gputrace.flush() and counts() == (0, 4, 0) and len(warnings()) == 1


def test_the_last_tasks_reach_a_provider_that_shuts_down_at_exit(python):
    source = """
        import gputrace, support.delivering
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
        processor = BatchSpanProcessor(ConsoleSpanExporter(formatter=lambda span: span.name + "\\n"))
        TracerProvider().add_span_processor(processor)
        gputrace.configure(export=processor, exit_timeout="60s")
        support.delivering.run_tasks(3)
    """
    done = python(source, env={"GPUTRACE_EXPORT": "file:traces"})
    assert (done.stdout, done.stderr) == ("infer embed\n" * 3, "")


@pytest.mark.full
def test_the_fastapi_example_shows_one_trace(run):
    lines = run(sys.executable, ROOT / "examples/fastapi_bridge.py").stdout.splitlines()
    depths = {line.rsplit(maxsplit=2)[0].strip(): len(line) - len(line.lstrip()) for line in lines}
    assert depths["GET /embed"] == 0 < depths["infer embed"] < depths["tokenize"] == depths["queue"]
