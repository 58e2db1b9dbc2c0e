"""`gputrace run` around a program whose own tracer samples little or nothing."""

import pytest

# BentoML's default: a provider of its own, at a ratio of 0.
UNSAMPLED = """
    import gputrace
    from opentelemetry.sdk.trace import TracerProvider, sampling

    tracer = TracerProvider(sampling.ParentBasedTraceIdRatio(0)).get_tracer("server")
    for _ in range(20):
        with tracer.start_as_current_span("request"), gputrace.trace(model="m"):
            pass
"""


def test_a_tracer_that_samples_nothing_hides_nothing(traced):
    done = traced(UNSAMPLED)
    assert [task.weight for task in done.tasks] == [1] * 20
    assert "gputrace: 20 tasks, 0 failed, 0 dropped, over" in done.said


@pytest.mark.parametrize(
    "flag", ["--export=ndjson:elsewhere", pytest.param("--parent-sampling=follow", marks=pytest.mark.full)]
)
def test_following_it_says_that_every_task_was_hidden(traced, flag):
    done = traced(UNSAMPLED, flag)
    assert not done.tasks
    assert "20 tasks hidden" in done.said and "parent_sampling=ignore" in done.said


@pytest.mark.full
def test_a_process_pool_is_given_the_parents_threshold_and_flags(traced):
    program = """
        import gputrace
        from concurrent.futures import ProcessPoolExecutor
        from opentelemetry import trace

        @gputrace.trace(model="m")
        def work():
            pass

        parent = trace.SpanContext(2**128 - 1, 2, True, trace.TraceFlags(3), trace.TraceState([("ot", "th:c")]))
        with ProcessPoolExecutor(1) as pool, trace.use_span(trace.NonRecordingSpan(parent)):
            pool.submit(work).result()
            with gputrace.group():
                pool.submit(work).result()
    """
    tasks = traced(program, "--parent-sampling=follow").tasks
    assert [(task.weight, task.trace_state, task.random_trace_id) for task in tasks] == [(4, "ot=th:c", True)] * 2
