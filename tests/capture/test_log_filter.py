import asyncio
import logging

import pytest
from opentelemetry.sdk.trace import TracerProvider

import gputrace

log = logging.getLogger("app")


@pytest.fixture
def logged(caplog):
    """A function that gives each message's ids."""

    def logged(names=("trace_id", "span_id")):
        return {r.message: tuple(getattr(r, name, None) for name in names) for r in caplog.records if r.name == "app"}

    filters = [gputrace.LogFilter(), gputrace.LogFilter(ecs=True)]
    caplog.handler.filters += filters
    yield logged
    del caplog.handler.filters[-2:]


def test_a_line_has_the_ids_of_the_innermost_span(logged):
    @gputrace.trace(action="coroutine")
    async def coroutine():
        await asyncio.sleep(0)
        log.warning("coroutine")

    with gputrace.testing.capture() as records, gputrace.group(action="outer"):
        log.warning("outer")
        with gputrace.group(action="inner"):
            log.warning("inner")
            with gputrace.enqueue(action="task").exec():
                log.warning("task")
        asyncio.run(coroutine())
    assert logged() == logged(("trace.id", "span.id")) == {r.action: (r.trace_id, r.span_id) for r in records}
    assert len(records) == 4


def test_another_tracers_span_is_named_and_ids_that_a_line_has_are_kept(logged):
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("server")
    with gputrace.testing.capture() as records, tracer.start_as_current_span("request") as span:
        log.warning("theirs")
        with gputrace.group(action="ours"):
            log.warning("ours")
            log.warning("given", extra={"trace_id": "mine"})
    [group], context = records, span.get_span_context()
    assert logged() == {
        "theirs": (f"{context.trace_id:032x}", f"{context.span_id:016x}"),
        "ours": (f"{context.trace_id:032x}", group.span_id),
        "given": ("mine", None),
    }


def test_outside_a_span_and_with_tracing_off_a_format_still_works(logged):
    with gputrace.trace(action="off"):
        log.warning("off")
    assert (logged(), logged(("trace.id", "span.id"))) == ({"off": ("", "")}, {"off": (None, None)})


def test_a_line_does_not_settle_the_sample_rate(logged, tmp_path):
    gputrace.configure(export=f"file:{tmp_path}", sample_rate={"*": 0, "rare": 1})
    with gputrace.group(action="job"):
        log.warning("before its first task")
        with gputrace.trace(model="rare"):
            pass
    gputrace.shutdown()
    assert {record.trace_id for record in gputrace.load(tmp_path)} == {logged()["before its first task"][0]}
