"""The program behind `gputrace demo`: one worker that batches requests for two models, and its clients.

`embed` is quick and busy. `rerank` is rare and long, and shares the worker: that is the cause of embed's tail.
A `search` request has another: it waits for a lock, which untraced code holds while it reloads the index.
"""

import random
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Queue
from typing import Any, NamedTuple

import numpy as np

import gputrace

LARGEST_BATCH = 16
EMBEDS_PER_S = 250
RERANK_ROUNDS, RERANKS_PER_ROUND, RERANK_PAUSE_S = 4, 4, 0.5
RERANK_ROWS, RERANK_BATCH_S = 64, 0.15
SEARCH_PAUSE_S, RELOAD_S, RELOAD_PAUSE_S = 0.008, 0.2, 0.4


class InferenceRequest(NamedTuple):
    model: str
    rows: Any
    task: gputrace.Task
    reply: Future[Any]


class Network:
    """A stack of identical layers, on NumPy or CuPy."""

    def __init__(self, xp: Any, width: int, depth: int) -> None:
        self.xp, self.width, self.depth = xp, width, depth
        self.weights = xp.asarray(np.random.default_rng(0).normal(0, width**-0.5, (width, width)), dtype="float32")

    def __call__(self, rows: Any) -> Any:
        x = self.xp.asarray(rows)
        for _ in range(self.depth):
            x = self.xp.tanh(x @ self.weights)
        return x if self.xp is np else x.get()

    def sample(self, rows: int) -> Any:
        return np.ones((rows, self.width), dtype="float32")

    def deepen(self, rows: int, seconds: float) -> None:
        """Add layers until a batch takes about this long, so that the cause of the tail is the same on any machine."""
        timings = []
        for _ in range(8):
            started = time.perf_counter()
            self(self.sample(rows))
            timings.append(time.perf_counter() - started)
        self.depth = max(self.depth, round(self.depth * seconds / min(timings)))


def load_models(xp: Any, width: int) -> dict[str, Network]:
    models = {"embed": Network(xp, 256, 6), "rerank": Network(xp, width, 4)}
    models["embed"](models["embed"].sample(1))
    models["rerank"].deepen(RERANK_ROWS * RERANKS_PER_ROUND, RERANK_BATCH_S)
    return models


def load_on_best_device() -> tuple[dict[str, Network], str]:
    try:
        import cupy

        name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
        return load_models(cupy, 4096), f"CuPy on {name}"
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        why = "CuPy is not installed" if absent else "CuPy found no GPU that it can use"
        return load_models(np, 256), f"NumPy on the CPU ({why}), so there are no device times"


class BatchingServer:
    def __init__(self, models: dict[str, Network]) -> None:
        self.models = models
        self.inbox: Queue[InferenceRequest | None] = Queue()

    def submit(self, model: str, rows: int) -> Future[Any]:
        reply: Future[Any] = Future()
        with gputrace.enqueue(model=model, action="infer", size=rows) as task:
            self.inbox.put(InferenceRequest(model, self.models[model].sample(rows), task, reply))
        return reply

    def serve(self) -> None:
        """Run the oldest request, together with those for the same model that are waiting."""
        waiting: list[InferenceRequest] = []
        while True:
            while not waiting or not self.inbox.empty():
                if (request := self.inbox.get()) is None:
                    return
                waiting.append(request)
            batch = [request for request in waiting if request.model == waiting[0].model][:LARGEST_BATCH]
            waiting = [request for request in waiting if all(request is not taken for taken in batch)]
            try:
                answers = self.run(batch)
            except Exception as error:
                for request in batch:
                    request.reply.set_exception(error)
            else:
                for request, answer in zip(batch, answers, strict=True):
                    request.reply.set_result(answer)

    def run(self, batch: list[InferenceRequest]) -> list[Any]:
        for request in batch:
            request.task.dequeue()
        rows = np.concatenate([request.rows for request in batch])
        network = self.models[batch[0].model]
        # On CuPy, the default is to time the current stream.
        with gputrace.batch([request.task for request in batch], stream=False if network.xp is np else None):
            output = network(rows)
        return np.split(output, np.cumsum([len(request.rows) for request in batch])[:-1])


class SearchIndex:
    def __init__(self) -> None:
        self.lock, self.closed = threading.Lock(), threading.Event()
        self.rows = np.ones((1000, 256), dtype="float32")

    def search_often(self) -> None:
        while not self.closed.wait(SEARCH_PAUSE_S):
            with gputrace.group(action="search"), self.lock:
                (self.rows @ self.rows[0]).argmax()

    def reload_index(self) -> None:
        while not self.closed.wait(RELOAD_PAUSE_S):
            with self.lock:
                time.sleep(RELOAD_S)  # as reading it from a disk would


def rerank_now_and_then(server: BatchingServer) -> None:
    for _ in range(RERANK_ROUNDS):
        time.sleep(RERANK_PAUSE_S)
        for reply in [server.submit("rerank", RERANK_ROWS) for _ in range(RERANKS_PER_ROUND)]:
            reply.result()
    time.sleep(RERANK_PAUSE_S / 2)


def main() -> None:
    models, device = load_on_best_device()
    print(f"Serving two models with {device}.")
    print("One worker batches both: embed is quick and busy, rerank is rare and long.")
    print("Searches share an index with a thread that reloads it.\n", flush=True)
    server, chance, replies = BatchingServer(models), random.Random(0), []
    worker = threading.Thread(target=server.serve, name="worker", daemon=True)
    worker.start()
    with ThreadPoolExecutor(3) as client:
        index = SearchIndex()
        searching = [client.submit(index.search_often), client.submit(index.reload_index)]
        reranking = client.submit(rerank_now_and_then, server)
        try:
            while not reranking.done():
                replies.append(server.submit("embed", chance.randint(1, 8)))
                time.sleep(chance.expovariate(EMBEDS_PER_S))
        finally:
            index.closed.set()
    for reply in [reranking, *searching, *replies]:
        reply.result()
    server.inbox.put(None)
    worker.join()


if __name__ == "__main__":
    main()
