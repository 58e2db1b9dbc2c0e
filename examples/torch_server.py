"""A batching server for a sentence encoder, with its clients. Needs PyTorch and transformers; a GPU is optional.

gputrace run -- python examples/torch_server.py
"""

import itertools
import queue
import random
import statistics
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch
from transformers import AutoModel, AutoTokenizer

import gputrace

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLIENTS, REQUESTS_EACH, LARGEST_BATCH = 6, 20, 4
SENTENCE = "The request waited in the queue while a longer one held the device."

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer, encoder = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).to(device).eval()
inbox, numbers, latencies_ms, batch_sizes = queue.Queue(), itertools.count(), [], []

# One decorator for each phase. The key joins them, so a request carries nothing for the tracer's sake.
phases = gputrace.phases(model="minilm", action="embed", key=lambda request: request.id, hold=True)


@dataclass
class Request:
    text: str
    id: int = field(default_factory=lambda: next(numbers))
    created: float = field(default_factory=time.perf_counter)
    answer: Future = field(default_factory=Future)


@phases.enqueue
def submit(request):
    inbox.put(request)
    return request.answer


@phases.dequeue
def take_batch():
    requests = [inbox.get()]
    while len(requests) < LARGEST_BATCH and not inbox.empty():
        requests.append(inbox.get())
    return requests


@torch.inference_mode()
def embed(tokens):
    mask = tokens["attention_mask"].unsqueeze(-1)
    return torch.nn.functional.normalize((encoder(**tokens).last_hidden_state * mask).sum(1))


@phases.exec  # a list of requests makes a batch; on a GPU this returns before the device has finished
def launch(requests, tokens):
    return embed(tokens)


@phases.async_complete
def reply(requests, vectors):
    answers = vectors.cpu()  # the server's own wait for the device
    latencies_ms.extend(1000 * (time.perf_counter() - request.created) for request in requests)
    return answers


def tokenize(texts):
    return tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(device)


def serve():
    while True:
        requests = take_batch()
        batch_sizes.append(len(requests))
        try:
            vectors = reply(requests, launch(requests, tokenize([request.text for request in requests])))
        except Exception as error:
            for request in requests:
                request.answer.set_exception(error)
        else:
            for request, vector in zip(requests, vectors, strict=True):
                request.answer.set_result(vector)


def client(seed):
    chance = random.Random(seed)
    for _ in range(REQUESTS_EACH):
        time.sleep(chance.expovariate(50))
        submit(Request(" ".join([SENTENCE] * chance.choice([1, 1, 1, 2, 6])))).result()


with gputrace.trace(model="minilm", action="warm_up"):
    embed(tokenize([SENTENCE])).cpu()
threading.Thread(target=serve, name="worker", daemon=True).start()
clients = [threading.Thread(target=client, args=[seed]) for seed in range(CLIENTS)]
for thread in clients:
    thread.start()
for thread in clients:
    thread.join()

print(f"{len(latencies_ms)} requests in {len(batch_sizes)} batches on {device}")
summary = {"mean": statistics.mean, "p50": statistics.median, "max": max}
print("latency:", ", ".join(f"{name} {figure(latencies_ms):.2f} ms" for name, figure in summary.items()))
