"""Training loops of many shapes. Each runs on a thread of its name, and its count of steps and length are printed."""

import contextlib
import copy
import functools
import gc
import json
import queue
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import torch
import uvicorn
from torch import nn
from torch.utils.checkpoint import checkpoint

import gputrace

torch.set_num_threads(1)
PAUSE_S = 0.05
LOOPS = {}


def loop(function):
    LOOPS[function.__name__] = function
    return function


class SlowRows(torch.utils.data.Dataset):
    def __init__(self, count, seconds=0.0):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, at):
        time.sleep(self.seconds)
        return torch.ones(4)


class Sleeper(nn.Linear):
    def __init__(self, seconds=0.0):
        super().__init__(4, 4)
        self.seconds = seconds

    def forward(self, x):
        time.sleep(self.seconds)
        return super().forward(x)


def parts(seconds=0.0):
    net = Sleeper(seconds)
    return net, torch.optim.SGD(net.parameters(), lr=0.01)


def batches(count, seconds=0.0):
    return torch.utils.data.DataLoader(SlowRows(count, seconds))


def train(net, optimizer, x=None):
    net(torch.ones(4) if x is None else x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@loop
def data():
    net, optimizer = parts()
    for _ in range(2):
        for x in batches(3, PAUSE_S):
            train(net, optimizer, x)
    return 6


@loop
def accumulation():
    net, optimizer = parts(PAUSE_S / 2)
    for at, x in enumerate(batches(12), 1):
        net(x).sum().backward()
        if at % 4 == 0:
            optimizer.step()
    return 3


@loop
def overflow():
    (net, optimizer), scaler = parts(PAUSE_S), torch.amp.GradScaler("cpu")
    for at in range(5):
        with torch.autocast("cpu"):
            loss = net(torch.full((4,), float("inf") if at % 2 else 1.0)).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        net.zero_grad()
    return 5


@loop
def two_optimisers():
    (rare, rare_optimizer), (net, optimizer) = parts(), parts(PAUSE_S / 2)
    for _ in range(2):
        train(rare, rare_optimizer)
        for _ in range(5):
            train(net, optimizer)
    return 10


@loop
def subclass():
    class Slow(torch.optim.SGD):
        def step(self):
            time.sleep(PAUSE_S)
            super().step()

    net = Sleeper()
    optimizer = Slow(net.parameters(), lr=0.01)
    for _ in range(4):
        train(net, optimizer)
    return 4


@loop
def closure():
    net, optimizer = parts()

    def loss():
        time.sleep(PAUSE_S)
        (value := net(torch.ones(4)).sum()).backward()
        return value

    for _ in range(4):
        optimizer.step(loss)
    return 4


@loop
def out_of_memory():
    def run_out(gradient):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    net, optimizer = parts()
    train(net, optimizer)
    loss = net(torch.ones(4)).sum()
    loss.register_hook(run_out)
    try:
        loss.backward()
    except torch.OutOfMemoryError:
        return 2


@loop
def raising_step():
    net, optimizer = parts(PAUSE_S)
    train(net, optimizer)
    try:
        optimizer.step(lambda: 1 / 0)
    except ZeroDivisionError:
        for _ in range(3):
            train(net, optimizer)
    return 4


def recomputing(use_reentrant):
    class Net(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=use_reentrant).square()

    net = Net(Sleeper())
    net[0].register_forward_pre_hook(lambda *_: time.sleep(PAUSE_S * (torch._C._current_graph_task_id() != -1)))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for _ in range(4):
        train(net, optimizer, torch.ones(4, requires_grad=True))
    return 4


LOOPS |= {"recomputed": functools.partial(recomputing, False), "reentrant": functools.partial(recomputing, True)}


@loop
def teacher():
    frozen, (net, optimizer) = Sleeper(PAUSE_S).eval(), parts()
    for x in batches(4):
        with torch.no_grad():
            target = frozen(x)
        train(net, optimizer, target)
    return 4


@loop
def evaluation():
    net, optimizer = parts()
    for _ in range(2):
        for x in batches(2):
            train(net.train(), optimizer, x)
        with torch.no_grad():
            for x in batches(3, PAUSE_S):
                net.eval()(x)
    return 4


@loop
def saving():
    class Slow:
        def __reduce__(self):
            time.sleep(6 * PAUSE_S)
            return int, ()

    net, optimizer = parts()
    for _ in range(3):
        train(net, optimizer)
    with tempfile.TemporaryDirectory() as directory:
        torch.save(Slow(), Path(directory) / "last")
    return 3


@loop
def own_code():
    net, optimizer = parts()
    for _ in range(4):
        train(net, optimizer)
        time.sleep(2 * PAUSE_S)  # the slow line
    return 4


@loop
def prefetch():
    (net, optimizer), inbox = parts(), queue.Queue()
    room = threading.Semaphore(0)  # so that the producer cannot get ahead of a slow machine's training

    def produce():
        for x in batches(6):
            room.acquire()
            time.sleep(PAUSE_S)
            inbox.put(x)

    threading.Thread(target=produce).start()
    for _ in range(6):
        room.release()
        train(net, optimizer, inbox.get())
    return 6


@loop
def compiled():
    net, optimizer = parts()
    whole = torch.compile(lambda x: train(net_only, optimizer, x), backend="eager")
    net_only = nn.Linear(4, 4)
    net_only.weight, net_only.bias = net.weight, net.bias
    for _ in range(5):
        whole(torch.ones(4))
    return 5


def fit():
    net, optimizer = parts(PAUSE_S)
    for x in batches(2):
        train(net, optimizer, x)
    return net.eval()


@loop
def averaged():
    net, optimizer = parts(PAUSE_S / 2)
    average = copy.deepcopy(net).eval()
    for _ in range(2):
        for _ in range(2):
            train(net, optimizer)
        with torch.no_grad():
            for _ in range(6):
                average(torch.ones(4))
    return 4


@loop
def inside_task():
    for _ in range(2):
        with gputrace.trace(action="fit"):
            for _ in range(2):
                fit()
        time.sleep(10 * PAUSE_S)
    return 8


@loop
def pooled():
    with ThreadPoolExecutor(1, "pooled") as pool:
        for _ in range(2):
            pool.submit(fit).result()
            time.sleep(10 * PAUSE_S)
    return 4


def serve_after_training(wait):
    net = fit()
    net.seconds = 0
    for _ in range(3):
        with torch.no_grad():
            net(torch.ones(4))
        wait()
    return 2


@loop
def serving_a_queue():
    inbox = queue.Queue()
    return serve_after_training(lambda: (threading.Timer(5 * PAUSE_S, inbox.put, [1]).start(), inbox.get()))


@loop
def serving_by_hand():
    return serve_after_training(lambda: time.sleep(5 * PAUSE_S))


@loop
def serving_requests():
    net = fit()

    async def app(scope, receive, send):
        with torch.no_grad():
            net(torch.ones(4))
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    def ask():
        for _ in range(4):
            with contextlib.closing(HTTPConnection(*listener.getsockname())) as connection:
                connection.request("GET", "/")
                connection.getresponse()
        server.should_exit = True

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="error"))
        threading.Thread(target=ask).start()
        server.run([listener])
    return 2


@loop
def never_trains():
    net, _ = parts()
    with torch.no_grad():
        for x in batches(2):
            net(x)
    return 0


@loop
def many_threads():
    for _ in range(70):
        (thread := threading.Thread(target=lambda: train(*parts()), name="many_threads")).start()
        thread.join()
    return 70


@loop
def scripted_save():
    @torch.jit.script
    def keep(x: torch.Tensor, path: str):
        torch.save(x, path)

    return 0


counts, lengths_ns = {}, {}
for name, function in LOOPS.items():
    thread = threading.Thread(target=lambda name=name, run=function: counts.update({name: run()}), name=name)
    gc.freeze()  # or a collection of what was imported could take the place of a planted pause
    began_ns = time.monotonic_ns()
    thread.start()
    thread.join()
    lengths_ns[name] = time.monotonic_ns() - began_ns
print(json.dumps([counts, lengths_ns]))
