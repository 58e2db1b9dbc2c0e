"""One trace that holds FastAPI's spans, a gputrace task with its phases, and a span of the program's own.

pip install fastapi httpx opentelemetry-instrumentation-fastapi
python examples/fastapi_bridge.py
"""

import asyncio
import time

from fastapi import FastAPI
from fastapi.testclient import TestClient
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import gputrace

# The tracing that the service already has. A real one has an OTLP exporter here.
exporter = InMemorySpanExporter()
processor = BatchSpanProcessor(exporter)
provider = TracerProvider()
provider.add_span_processor(processor)
tracer = provider.get_tracer("example")
app = FastAPI()
FastAPIInstrumentor.instrument_app(app, tracer_provider=provider, exclude_spans=["receive", "send"])

gputrace.configure(export=processor)


def infer(task, text):
    with task.exec(), task.as_current():
        with tracer.start_as_current_span("tokenize"):
            words = text.split()
        time.sleep(0.005)  # stands for the model
        return [len(word) for word in words]


@app.get("/embed")
async def embed(text: str):
    task = gputrace.enqueue(model="embed", action="infer")  # its parent is the request's span
    return await asyncio.to_thread(infer, task, text)


def print_tree(spans, parent_id=None, depth=0):
    for span in sorted(spans, key=lambda span: span.start_time):
        if (span.parent and span.parent.span_id) == parent_id:
            print(f"{'  ' * depth + span.name:<20}{(span.end_time - span.start_time) / 1e6:8.2f} ms")
            print_tree(spans, span.context.span_id, depth + 1)


if __name__ == "__main__":
    TestClient(app).get("/embed", params={"text": "where did the time go"}).raise_for_status()
    gputrace.flush()
    provider.force_flush()
    print_tree(exporter.get_finished_spans())
