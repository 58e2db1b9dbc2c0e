"""One measurement for overhead.py, in a process of its own: python contestants.py TRACER SHAPE DESTINATION RATE TASKS

Prints the CPU time a call on the calling thread, and in the whole process up to the end of a flush, as JSON.
"""

import functools
import json
import os
import sys
import threading
import time
from collections import deque
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import simulated_cuda

MODEL, ACTION = "resnet50", "infer"
BATCH, TOKENS = 256, 512  # the tasks in an iteration, and how many iterations each takes
ITERATION_S, LOOP_TASK_NS = 0.002, 1_000_000


def body(x):
    return x


def warm_up_calls(calls):
    return calls // 10


def simulator_kind():
    return "small" if simulated_cuda.why_unavailable("strict") else "strict"


def simulated_stream():
    return simulated_cuda.load(simulator_kind()).stream()


def one_ms_body(stream=None):
    """It holds the GIL, which is the worst case for background work.

    It uses the same CPU time however busy the machine is, and so absorbs what handing over the GIL costs its thread.
    """

    def work(x):
        until_ns = time.thread_time_ns() + LOOP_TASK_NS
        if stream:
            stream.launch(0.0009)
        while time.thread_time_ns() < until_ns:
            sum(range(400))

    return work


def engine_step(enqueue, iteration):
    """An engine that keeps its batch full: each task ends after its last token, and others take their places."""
    tasks, sizes = [], [1] * BATCH

    def step(number):
        if not tasks:
            tasks.extend(enqueue(model=MODEL, action="generate", size=20) for _ in range(BATCH))
        with iteration(tasks, sizes=sizes, model=MODEL, action="step"):
            time.sleep(ITERATION_S)
        for task in tasks:
            task.token()
        if number % TOKENS == 0:
            while tasks:
                tasks.pop().complete()

    return step


def gputrace_task(shape, destination, rate):
    import gputrace

    if destination != "off":
        gputrace.configure(export=destination, sample_rate=rate, phase_spans=False)
    trace = functools.partial(gputrace.trace, model=MODEL, action=ACTION)

    def nested():
        inner = trace()(body)
        return trace(action="outer")(lambda x: inner(x))

    def by_hand(x):
        task = gputrace.enqueue(model=MODEL, action=ACTION)
        task.dequeue()
        with task.exec():
            return body(x)

    def with_phases():
        phases = gputrace.phases(model=MODEL, action=ACTION)
        submit, take, handle = phases.enqueue(body), phases.dequeue(body), phases.exec(body)

        def serve(x):
            submit(request := {"id": x})
            return handle(take(request))

        return serve

    def block(x):
        with gputrace.trace(model=MODEL, action=ACTION) as task:
            task.set(rows=x, tenant="acme")
            return body(x)

    def finish():
        assert gputrace.flush(120)
        return gputrace.stats()

    makers = {
        "decorator": lambda: trace()(body),
        "nested": nested,
        "by hand": lambda: by_hand,
        "phases": with_phases,
        "block": lambda: block,
        "device": lambda: trace(stream=simulated_stream())(body),
        "iteration": lambda: engine_step(gputrace.enqueue, gputrace.iteration),
        "loop": lambda: trace()(one_ms_body()),
        "device loop": lambda: trace(stream=(stream := simulated_stream()))(one_ms_body(stream)),
    }
    return makers[shape](), finish


def sdk_exporter(destination):
    scheme, _, address = destination.partition(":")
    if scheme == "otlp":
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

        return OTLPSpanExporter(f"{address}/v1/traces")
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter

    out = open(f"{address}/spans.json", "w")  # noqa: SIM115 (the exporter keeps it)
    return ConsoleSpanExporter(out=out, formatter=lambda span: span.to_json(indent=None) + "\n")


def sdk_task(shape, destination, rate):
    """One span a task, with the attributes that gputrace writes. The fixed ones are built once."""
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider, sampling
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(sampler=sampling.ParentBasedTraceIdRatio(rate) if rate < 1 else None)
    provider.add_span_processor(BatchSpanProcessor(sdk_exporter(destination), max_queue_size=1_000_000))
    tracer, name, now = provider.get_tracer("bench"), f"{ACTION} {MODEL}", time.monotonic_ns
    fixed = {
        "gputrace.kind": "task",
        "gputrace.model": MODEL,
        "gputrace.action": ACTION,
        "gputrace.executor": "MainThread",
        "gputrace.result": "ok",
        "gputrace.holds_executor": True,
        "gputrace.weight": 1 / rate,
        "thread.id": threading.get_native_id(),
    }
    with_function = fixed | {"code.function.name": "__main__.body"}

    def decorated(x):
        with tracer.start_as_current_span(name, attributes=with_function) as span:
            started = now()
            result = body(x)
            span.set_attribute("gputrace.exec_ns", now() - started)
            return result

    def nested(x):
        with tracer.start_as_current_span(f"outer {MODEL}", attributes=with_function) as span:
            started = now()
            result = decorated(x)
            span.set_attribute("gputrace.exec_ns", now() - started)
            return result

    def by_hand(x):
        enqueued, span = now(), tracer.start_span(name, attributes=fixed)
        dequeued = now()
        with trace.use_span(span, end_on_exit=True):
            started = now()
            result = body(x)
            queue, prepare, run = dequeued - enqueued, started - dequeued, now() - started
            span.set_attributes({"gputrace.queue_ns": queue, "gputrace.prepare_ns": prepare, "gputrace.exec_ns": run})
            return result

    def block(x):
        with tracer.start_as_current_span(name, attributes=fixed) as span:
            started = now()
            result = body(x)
            span.set_attributes({"rows": x, "tenant": "acme", "gputrace.exec_ns": now() - started})
            return result

    return {"decorator": decorated, "nested": nested, "by hand": by_hand, "block": block}[shape], provider.force_flush


def ddtrace_task(shape, destination, rate):
    """It talks to the loopback receiver and to nothing else."""
    address = destination.partition(":")[2]
    turned_off = (
        *("INSTRUMENTATION_TELEMETRY", "REMOTE_CONFIGURATION", "CRASHTRACKING", "RUNTIME_METRICS"),
        *("TRACE_HEALTH_METRICS", "TRACE_STATS_COMPUTATION", "TRACE_GIT_METADATA"),
    )
    for name in [name for name in os.environ if name.startswith("DD_")]:
        del os.environ[name]
    os.environ |= {f"DD_{name}_ENABLED": "false" for name in turned_off}
    os.environ |= {"DD_TRACE_AGENT_URL": address, "DD_DOGSTATSD_URL": address.replace("http", "udp")}
    from ddtrace.trace import tracer

    tags = {"gputrace.model": MODEL, "gputrace.action": ACTION, "gputrace.executor": "MainThread"}

    def task(x):
        with tracer.trace(ACTION, resource=MODEL) as span:
            span.set_tags(tags)
            return body(x)

    return task, tracer.flush


class UntracedEngine:
    """The calls of `engine_step`, doing nothing."""

    def __call__(self, *_, **__):
        return self

    __enter__ = complete = lambda self: None
    __exit__ = lambda self, *_: None  # noqa: E731
    token = int


def untraced_task(shape, *_):
    if shape == "iteration":
        return engine_step(UntracedEngine(), UntracedEngine()), dict
    return one_ms_body(simulated_stream() if shape == "device loop" else None), dict


def wrapper_task(*_):
    @functools.wraps(body)
    def wrapper(*args, **kwargs):
        return body(*args, **kwargs)

    return wrapper, dict


def floor_task(*_):
    stamps, now = deque(maxlen=100_000), time.monotonic_ns

    @functools.wraps(body)
    def wrapper(*args, **kwargs):
        started = now()
        result = body(*args, **kwargs)
        stamps.append((started, now()))
        return result

    return wrapper, dict


def viztracer_task(shape, destination, rate):
    from viztracer import VizTracer

    tracer = VizTracer(log_sparse=True, verbose=0)
    tracer.start()

    def task(x):
        with tracer.log_event(ACTION):
            return body(x)

    def finish():
        tracer.stop()
        tracer.save(f"{destination.partition(':')[2]}/events.json")

    return task, finish


def record_function_task(shape, destination, rate):
    import torch

    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    profiler.start()

    def task(x):
        with torch.profiler.record_function(ACTION):
            return body(x)

    def finish():
        profiler.stop()
        profiler.export_chrome_trace(f"{destination.partition(':')[2]}/events.json")

    return task, finish


TRACERS = {
    "gputrace": gputrace_task,
    "sdk": sdk_task,
    "ddtrace": ddtrace_task,
    "untraced": untraced_task,
    "wrapper": wrapper_task,
    "floor": floor_task,
    "viztracer": viztracer_task,
    "record_function": record_function_task,
}


def main(tracer, shape, destination, rate, tasks):
    if shape == "decorator with torch":
        import torch._dynamo  # noqa: F401 (the dearer case: a program that uses torch.compile)

        shape = "decorator"
    task, finish = TRACERS[tracer](shape, destination, float(rate))
    for number in reversed(range(warm_up_calls(int(tasks)))):
        task(number)
    if tracer in ("gputrace", "sdk", "ddtrace"):  # the profilers can finish only once
        finish()
    numbers = range(1, int(tasks) + 1)
    process_ns, thread_ns = time.process_time_ns(), time.thread_time_ns()
    for number in numbers:
        task(number)
    thread_ns = time.thread_time_ns() - thread_ns
    stats = finish()
    process_ns = time.process_time_ns() - process_ns
    counts = {name: stats[name] for name in ("processed", "exported")} if tracer == "gputrace" else {}
    print(
        json.dumps(
            {"thread_us": thread_ns / 1e3 / len(numbers), "process_us": process_ns / 1e3 / len(numbers)} | counts
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
