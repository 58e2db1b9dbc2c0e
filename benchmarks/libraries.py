"""Why the encoders, clients and JSON scanner are our own: each beside the stock library. There is no target."""

import argparse
import importlib.util
import json
import math
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import msgspec
from google.protobuf.json_format import MessageToJson
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from receiver import Receiver
from triton_read import write_trace

from gputrace.delivery.registry import open_exporter
from gputrace.exporters.encoding import otlp_json, otlp_protobuf
from gputrace.readers.recording import Recording
from gputrace.settings import Settings

from support.paths import SHARED
from support.receivers import GrpcStub
from support.scenes import gpu_server

# Each client is a program that imports it and defines `send`, so that it is measured in a fresh process.
CLIENTS = {
    "our HTTP client": """
from gputrace.exporters.transport.http import Endpoint, HttpClient
client = HttpClient(Endpoint(URL, "URL"), 10)
send = lambda: client.request("POST", "/v1/traces", BODY, {}, float("inf"))
""",
    "requests": """
import requests
session = requests.Session()
send = lambda: session.post(f"{URL}/v1/traces", BODY, timeout=10)
""",
    "our gRPC client": """
from gputrace.exporters.transport.grpc import Endpoint, GrpcClient
client = GrpcClient(Endpoint(URL, "URL"), METHOD, 10, gzip=False)
send = lambda: client.call(BODY, float("inf"))
""",
    "grpcio": """
import grpc
call = grpc.insecure_channel(URL.removeprefix("http://")).unary_unary(METHOD)
send = lambda: call(BODY, timeout=10)
""",
}
MEASURE_CLIENT = """
import os, sys, threading, time, warnings
import gputrace.exporting

URL, BODY, METHOD = sys.argv[1], bytes(50_000), "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
began = time.process_time()
exec(sys.argv[2])
start_ms = (time.process_time() - began) * 1e3
send()
began = time.process_time()
for _ in range(200):
    send()
call_us = (time.process_time() - began) / 200 * 1e6
threads = len(os.listdir("/proc/self/task")) - 1
print(f"{start_ms:.0f} ms to import, {call_us:.0f} µs a call, {threads} threads, ssl loaded: {'ssl' in sys.modules}")
sys.stdout.flush()

def send_until_stopped():
    while not stop.is_set():
        send()

warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about a fork among threads
stop = threading.Event()
threading.Thread(target=send_until_stopped).start()
for _ in range(20):
    time.sleep(0.01)
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
stop.set()
"""


def least_cpu_s(work, rounds=5):
    least = math.inf
    for _ in range(rounds):
        began = time.process_time()
        work()
        least = min(least, time.process_time() - began)
    return least


def peak_mb(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def encoders():
    """The SDK is given finished spans, so the cost of making them is not counted against it."""
    records, memory = list(gpu_server(1000)), InMemorySpanExporter()
    bridge = open_exporter(memory, Settings(phase_spans=False))
    for item in bridge.encode(records):
        bridge.send([item])
    spans = memory.get_finished_spans()
    protobuf, text = otlp_protobuf.ProtobufSpans(phase_spans=False), otlp_json.JsonSpans(phase_spans=False)
    pairs = {
        "OTLP protobuf": (
            lambda: otlp_protobuf.request(protobuf.encode(records)),
            lambda: encode_spans(spans).SerializeToString(),
        ),
        "OTLP/JSON": (
            lambda: list(otlp_json.lines("", [span for _, span in text.encode(records)], otlp_json.LONGEST_LINE)),
            lambda: MessageToJson(encode_spans(spans), indent=None),
        ),
    }
    for title, pair in pairs.items():
        ours, stock = (least_cpu_s(work) / len(records) * 1e6 for work in pair)
        print(f"{title}: {ours:.1f} µs a span, against the SDK's {stock:.0f} ({stock / ours:.0f} times)")


def clients():
    with Receiver() as http, GrpcStub() as grpc:
        for name, source in CLIENTS.items():
            if " " not in name and not importlib.util.find_spec(name.removesuffix("io")):
                print(f"{name}: not installed")
                continue
            command = [sys.executable, "-c", MEASURE_CLIENT, (grpc if "rpc" in name.lower() else http).url, source]
            done = subprocess.run(command, capture_output=True, text=True, timeout=60)
            forks = f"{len(done.stderr.splitlines())} lines on stderr and status {done.returncode}"
            print(f"{name}: {done.stdout.strip()}; after 20 forks during calls, {forks}")
        http.shutdown()


def refuses(read, path):
    try:
        read(path)
    except ValueError:
        return True
    return False


def scanner(real_traces):
    readers = {
        "our reader": lambda path: sum(1 for _ in Recording([path])),
        "json": lambda path: json.loads(path.read_bytes()),
        "msgspec": lambda path: msgspec.json.decode(path.read_bytes()),
    }
    real = [path for path in sorted(real_traces.glob("*.json")) if not path.name.endswith(".stats.json")]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trace.json")
        write_trace(path, 30_000_000)
        with path.open("a") as file:
            file.write("]")
        for name, read in readers.items():
            cpu_s, memory_mb = least_cpu_s(lambda read=read: read(path), 1), peak_mb(lambda read=read: read(path))
            refused = [each.name for each in real if refuses(read, each)]
            print(
                f"{name}: {cpu_s:.1f} s and {memory_mb:.0f} MB for a Triton trace of 30 MB; "
                f"refuses {len(refused)} of {len(real)} real ones {' '.join(refused)}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="?", type=Path, default=SHARED / "data/triton", help="real Triton traces")
    traces = parser.parse_args().traces
    encoders()
    clients()
    scanner(traces)
