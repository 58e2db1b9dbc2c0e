"""A FastAPI service with a route for each shape of request."""

import asyncio
import os
import queue
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import anyio
from fastapi import APIRouter, BackgroundTasks, FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON

import gputrace
import gputrace.flow
from gputrace.core import unit_context, units

app, mounted, outer, inner = FastAPI(), FastAPI(), APIRouter(prefix="/v1"), APIRouter(prefix="/users/{user}")
provider = TracerProvider(sampler=ALWAYS_OFF if os.environ.get("SERVER_SPANS") == "unsampled" else ALWAYS_ON)
pool, inbox, jobs, workers = ThreadPoolExecutor(2), asyncio.Queue(), queue.Queue(), []


@gputrace.trace(model=lambda name, *_: name)
def model(name, *_):
    pass


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.005)


@app.middleware("http")
async def pass_on(request, call_next):
    return await call_next(request)


@app.get("/items/{number}")
@inner.get("/items/{number:int}")
@mounted.get("/items/{number}")
async def item(number: int):
    model("item")


@app.get("/model/{name}")
async def named(name: str, seconds: float = 0):
    with gputrace.group(action="steps"):
        model(name)
    await asyncio.sleep(seconds)


@app.get("/raise")
async def raises():
    raise KeyError("missing")


@app.get("/busy")
async def busy():
    raise HTTPException(503)


@app.get("/stream")
async def stream():
    def parts():
        yield b"a"
        model("streamed")
        yield b"b"

    return StreamingResponse(parts())


@app.get("/background")
async def background(tasks: BackgroundTasks):
    tasks.add_task(lambda: (wait_for_file("answered"), model("background"), Path("background").touch()))


@app.get("/leave")
async def leave(request: Request):
    Path("leaving").touch()
    while (await request.receive())["type"] != "http.disconnect":
        pass


@app.get("/block")
async def block():
    Path("blocked").touch()
    wait_for_file("sent")
    time.sleep(0.2)


def serve_jobs():
    while True:
        done = jobs.get()
        model("queued", done)
        done.set()


def through_a_queue():
    jobs.put(done := threading.Event())
    done.wait()


def on_a_thread():
    model("anyio")


@app.get("/hops")
async def hops():
    async def child():
        model("child")

    await asyncio.gather(child())
    await asyncio.to_thread(through_a_queue)
    await asyncio.wrap_future(pool.submit(model, "pool"))
    await anyio.to_thread.run_sync(on_a_thread)
    with gputrace.flow.Executor(1) as executor:
        await asyncio.wrap_future(executor.submit(model, "flow"))
    with provider.get_tracer("service").start_as_current_span("own"):
        await asyncio.wrap_future(pool.submit(model, "foreign"))
    assert asyncio.get_running_loop().get_task_factory() is None
    return described(unit_context.current_unit())


@app.get("/plain")
def plain():
    return described(unit_context.current_unit())


@app.get("/process")
async def process():
    with ProcessPoolExecutor(1, get_context("spawn")) as processes:
        await asyncio.wrap_future(processes.submit(abs, 1))
    return described(unit_context.current_unit())


def described(unit):
    return {
        "models": [task.site.model for task in unit.tasks if task.site.model],
        "thread_calls": [(c.function, c.worker is not None, c.ended_ns is not None) for c in unit.thread_calls],
        "asyncio_tasks": len(unit.asyncio_tasks),
        "is_elsewhere": unit.is_elsewhere,
        "has_loop": units.event_loops[unit.worker]().is_running(),
    }


async def collect():
    while True:
        batch = [await inbox.get(), await inbox.get()]
        model("batched", batch)
        for future in batch:
            future.set_result(None)


@app.get("/batch/{number}")
async def batched():
    if not workers:
        workers.append(asyncio.create_task(collect()))
    inbox.put_nowait(future := asyncio.get_running_loop().create_future())
    await future


outer.include_router(inner)
app.include_router(outer, prefix="/api")
app.mount("/tenants/{tenant}", mounted)
threading.Thread(target=serve_jobs, daemon=True).start()
if os.environ.get("SERVER_SPANS"):
    from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor

    FastAPIInstrumentor.instrument_app(app, tracer_provider=provider)
