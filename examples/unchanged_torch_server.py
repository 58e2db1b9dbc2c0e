"""An HTTP server that batches requests for a transformer, with a load of its own. It needs only PyTorch.

    gputrace run -- python examples/unchanged_torch_server.py

The weights are random, and the model is small unless there is a GPU. The last line printed is the server's own account
as JSON, to compare with the recording. It has the stream time of the forward calls twice: by events around each call,
and by events inside it. A tracer's hook runs between the two, so its figure must lie between them.
"""

import argparse
import contextlib
import http.client
import http.server
import json
import queue
import random
import socketserver
import sys
import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
WIDTH, LAYERS, TOKENS = (1024, 6, 512) if ON_GPU else (64, 2, 64)
VOCABULARY, LARGEST_BATCH, CLIENTS, MEAN_PAUSE_S = 256, 8, 12, 0.02


class StreamTimer:
    """Pairs of CUDA events, which are read only at the end."""

    def __init__(self):
        self.pairs = []

    @contextlib.contextmanager
    def timing(self):
        if not ON_GPU:
            yield
            return
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        self.pairs.append((start, end))

    def total_ms(self):
        return sum(start.elapsed_time(end) for start, end in self.pairs) if ON_GPU else None


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, WIDTH)
        layers = [torch.nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, batch_first=True) for _ in range(LAYERS)]
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, tokens):
        with inside_forward.timing():
            return self.layers(self.embedding(tokens)).mean(1)


class Request(NamedTuple):
    text: bytes
    reply: Future


inside_forward, around_forward = StreamTimer(), StreamTimer()
inbox, batch_sizes, finished_clients = queue.Queue(), [], []


@torch.inference_mode()
def embed(model, texts):
    padded = bytearray(b"".join(text[:TOKENS].ljust(TOKENS) for text in texts))
    tokens = torch.frombuffer(padded, dtype=torch.uint8).view(-1, TOKENS).to(DEVICE, torch.long)
    with around_forward.timing():
        vectors = model(tokens)
    return vectors[:, :8].tolist()


def run_batches(model):
    while True:
        batch = [inbox.get()]
        while len(batch) < LARGEST_BATCH and not inbox.empty():
            batch.append(inbox.get())
        batch_sizes.append(len(batch))
        try:
            vectors = embed(model, [request.text for request in batch])
        except Exception as error:
            for request in batch:
                request.reply.set_exception(error)
        else:
            for request, vector in zip(batch, vectors, strict=True):
                request.reply.set_result(vector)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = Request(self.rfile.read(int(self.headers["Content-Length"])), Future())
        inbox.put(request)
        body = json.dumps(request.reply.result()).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Server(socketserver.ThreadingTCPServer):
    """Unlike `http.server.HTTPServer`, this one looks up no host name, which is slow on a machine with no network."""

    daemon_threads = True
    request_queue_size = CLIENTS


def send_requests(address, seed, deadline):
    chance = random.Random(seed)
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=30)) as connection:
        while True:
            connection.request("POST", "/embed", b"What is item %d?" % chance.randrange(1000))
            json.load(connection.getresponse())
            if time.monotonic() > deadline:
                break
            time.sleep(chance.expovariate(1 / MEAN_PAUSE_S))
    finished_clients.append(seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=3, help="how long the load lasts")
    seconds = parser.parse_args().seconds

    torch.set_num_threads(1)  # leaves a core for the server's threads
    with torch.device(DEVICE):
        model = Encoder().eval()
    for size in range(1, LARGEST_BATCH + 1):  # each size may load kernels of its own
        embed(model, [b"warm-up"] * size)
    inside_forward.pairs.clear()
    around_forward.pairs.clear()

    threading.Thread(target=run_batches, args=[model], name="batcher", daemon=True).start()
    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        deadline = time.monotonic() + seconds
        clients = [
            threading.Thread(target=send_requests, args=[server.server_address, seed, deadline])
            for seed in range(CLIENTS)
        ]
        for client in clients:
            client.start()
        for client in clients:
            client.join()
        server.shutdown()
    if len(finished_clients) < CLIENTS:
        sys.exit(f"{CLIENTS - len(finished_clients)} of {CLIENTS} clients failed.")

    own = {
        "device": DEVICE,
        "warm_up_calls": LARGEST_BATCH,
        "requests": sum(batch_sizes),
        "batches": len(batch_sizes),
        "inside_forward_ms": inside_forward.total_ms(),
        "around_forward_ms": around_forward.total_ms(),
    }
    print(json.dumps(own))


if __name__ == "__main__":
    main()
