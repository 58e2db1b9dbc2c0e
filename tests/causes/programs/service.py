"""A service with one planted cause for each pair of routes. `service.py CASE` calls `/CASE/heavy` once amid `/CASE`."""

import asyncio
import gc
import queue
import re
import select
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import anyio
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

import gputrace

CASE, HEAVY_S = sys.argv[1], 0.6
app = FastAPI()
lock, async_lock, limiter = threading.Lock(), asyncio.Lock(), anyio.CapacityLimiter(1)
pool, inbox, pending = ThreadPoolExecutor(1), queue.Queue(), []
spare_models, long_replies = queue.Queue(), [[0] * 50_000]
spare_models.put(object())

if "--middleware" in sys.argv:

    @app.middleware("http")
    async def pass_on(request, call_next):
        return await call_next(request)


@gputrace.trace(model="small", action="run")
def small(*_):
    time.sleep(0.002)


@gputrace.trace(model="large", action="run")
def large(*_):
    time.sleep(HEAVY_S)


def tokenise():
    time.sleep(HEAVY_S)


def match_slowly():
    """One call that holds the GIL throughout."""
    re.match(r"(a+)+$", "a" * 24 + "b")


def cases(*names):
    def add(route):
        for name in names:
            app.get(f"/{name}")(route)
        return route

    return add


@cases("healthy", "loop_task", "loop_code", "loop_gil", "gil", "gc", "callback", "generator", "late")
async def light():
    small()


@cases("loop_task/heavy", "awaits/heavy")
async def run_on_loop():
    large()


@cases("loop_code/heavy", "stream/heavy")
async def tokenise_on_loop():
    tokenise()


@cases("generator/heavy")
async def sum_on_loop():
    sum(time.sleep(HEAVY_S / 6) or 0 for _ in range(6))


@cases("loop_gil/heavy")
async def match_on_loop():
    match_slowly()


@cases("callback/heavy")
async def leave_a_callback():
    asyncio.get_running_loop().call_later(0.05, tokenise)


@cases("gil/heavy")
def match_on_thread():
    match_slowly()


@cases("contention")
def many_releases():
    for _ in range(12):
        time.sleep(0.0001)


def spin():
    while CASE == "contention":
        sum(range(100))


@cases("gc/heavy")
def collect():
    gc.collect()


@cases("awaits")
async def wait_for_a_timer():
    await asyncio.sleep(2 * HEAVY_S)


@cases("stream")
async def stream():
    async def chunks():
        for _ in range(10):
            await asyncio.sleep(0.005)
            yield b"."

    return StreamingResponse(chunks())


@contextmanager
def model_lock():
    with lock:
        yield


@cases("lock")
def with_lock():
    with model_lock():
        small()


@cases("lock/heavy")
def hold_lock():
    with model_lock():
        tokenise()


@contextmanager
def borrowed_model():
    model = spare_models.get()
    try:
        yield model
    finally:
        spare_models.put(model)


@cases("model_pool")
def with_model():
    with borrowed_model():
        small()


@cases("model_pool/heavy")
def hold_model():
    with borrowed_model():
        large()


def on_thread(work, replies):
    with lock:
        work()
    replies.put(b".")


@cases("thread_lock")
def stream_from_thread():
    threading.Thread(target=on_thread, args=(small, replies := queue.SimpleQueue())).start()
    return StreamingResponse(replies.get() for _ in range(1))


@cases("thread_lock/heavy", "background/heavy")
async def leave_a_thread():
    threading.Thread(target=on_thread, args=(large, queue.SimpleQueue())).start()


@cases("background")
async def wait_beside_a_thread():
    (thread := threading.Thread(target=on_thread, args=(int, queue.SimpleQueue()))).start()
    await asyncio.sleep(HEAVY_S / 3)
    if thread.is_alive() and long_replies:  # the framework encodes it with no frame of the program's on the stack
        return long_replies.pop()
    return None


@cases("async_lock")
async def with_async_lock():
    async with async_lock:
        await asyncio.to_thread(small)


@cases("async_lock/heavy")
async def hold_async_lock():
    async with async_lock:
        await asyncio.to_thread(large)


@cases("limiter")
async def with_limiter():
    await anyio.to_thread.run_sync(small, limiter=limiter)


@cases("limiter/heavy")
async def fill_limiter():
    await anyio.to_thread.run_sync(large, limiter=limiter)


@cases("limiter_code")
async def with_limiter_too():
    await anyio.to_thread.run_sync(small, limiter=limiter)


@cases("limiter_code/heavy")
async def fill_limiter_untraced():
    await anyio.to_thread.run_sync(tokenise, limiter=limiter)


@cases("pool")
async def in_pool():
    await asyncio.get_running_loop().run_in_executor(pool, small)


@cases("pool/heavy")
async def fill_pool():
    await asyncio.get_running_loop().run_in_executor(pool, large)


@cases("own_code")
def own_code():
    tokenise()
    small()


@cases("worker_code", "thread_batcher")
def ask_worker():
    inbox.put(reply := Future())
    reply.result()


def serve_inbox():
    while True:
        batch = [inbox.get()]
        if CASE == "worker_code":
            time.sleep(0.06)
        else:
            deadline = time.monotonic() + HEAVY_S / 2
            while (left_s := deadline - time.monotonic()) > 0:
                try:
                    batch.append(inbox.get(timeout=left_s))
                except queue.Empty:
                    break
        small([0] * len(batch))
        for reply in batch:
            reply.set_result(None)


@cases("list_batcher")
async def join_list():
    pending.append(reply := Future())
    await asyncio.wrap_future(reply)


def serve_list():
    while True:
        time.sleep(HEAVY_S / 2)
        if batch := [pending.pop() for _ in pending[:]]:
            small()
            for reply in batch:
                reply.set_result(None)


CLIENT = """
import asyncio, sys
async def call(path, at):
    await asyncio.sleep(at)
    reader, writer = await asyncio.open_connection("127.0.0.1", sys.argv[1])
    writer.write(f"GET /{path} HTTP/1.0\\r\\n\\r\\n".encode())
    await reader.read()
async def main():
    await call("early", 0)
    calls = [call(sys.argv[2], at / 25) for at in range(30)]
    await asyncio.gather(call(sys.argv[2] + "/heavy", 0.3), *calls)
asyncio.run(main())
"""

heap = [[number] for number in range(3_000_000 if CASE == "gc" else 0)]
for work in (serve_inbox, serve_list, spin):
    threading.Thread(target=work, daemon=True).start()
listener = socket.create_server(("127.0.0.1", 0))
server = uvicorn.Server(uvicorn.Config(app, log_level="error", loop="uvloop" if "--uvloop" in sys.argv else "asyncio"))


def drive():
    subprocess.run([sys.executable, "-I", "-S", "-c", CLIENT, str(listener.getsockname()[1]), CASE], check=True)
    server.should_exit = True


threading.Thread(target=drive).start()
if CASE == "late":
    select.select([listener], [], [])
    time.sleep(HEAVY_S)
server.run([listener])
