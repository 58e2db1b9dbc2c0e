"""A FastAPI server for a Hugging Face model that has never heard of gputrace, with a load of its own.

    pip install torch transformers fastapi uvicorn httpx
    gputrace run -- python examples/unchanged_server.py

Requests wait in an asyncio queue, and one task runs whatever has gathered there as a batch. Now and then a long
document comes among the short queries, and those behind it wait.
"""

import argparse
import asyncio
import contextlib
import json
import socket
import statistics
import time

import httpx
import torch
import uvicorn
from fastapi import FastAPI
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_BATCH = 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

torch.set_num_threads(1)  # leaves a core for the event loop
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModel.from_pretrained(MODEL).to(DEVICE).eval()
inbox = asyncio.Queue()
latencies_ms, batch_sizes = [], []


@torch.inference_mode()
def embed(texts):
    tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(DEVICE)
    mask = tokens["attention_mask"].unsqueeze(-1)
    return ((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)).tolist()


async def run_batches():
    while True:
        batch = [await inbox.get()]
        while len(batch) < MAX_BATCH and not inbox.empty():
            batch.append(inbox.get_nowait())
        vectors = await asyncio.to_thread(embed, [text for text, _ in batch])
        batch_sizes.append(len(batch))
        for (_, reply), vector in zip(batch, vectors, strict=True):
            reply.set_result(vector)


@contextlib.asynccontextmanager
async def lifespan(app):
    batcher = asyncio.create_task(run_batches())
    yield
    batcher.cancel()


app = FastAPI(lifespan=lifespan)


@app.get("/embed")
async def handle(text: str) -> list[float]:
    started, reply = time.perf_counter(), asyncio.get_running_loop().create_future()
    inbox.put_nowait((text, reply))
    vector = await reply
    latencies_ms.append((time.perf_counter() - started) * 1e3)
    return vector


async def serve_a_load(requests, rate):
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    serving = asyncio.create_task(server.serve([listener]))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as client:

        async def ask(number):
            await asyncio.sleep(number / rate)
            text = "A long document. " * 50 if number % 100 == 50 else f"What is item {number}?"
            (await client.get("/embed", params={"text": text})).raise_for_status()

        await asyncio.gather(*map(ask, range(requests)))
    server.should_exit = True
    await serving


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--rate", type=float, default=20, help="requests a second")
    options = parser.parse_args()
    asyncio.run(serve_a_load(options.requests, options.rate))
    own = {"requests": len(latencies_ms), "batches": len(batch_sizes), "p50_ms": statistics.median(latencies_ms)}
    print(json.dumps(own))
