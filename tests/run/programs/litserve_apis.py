"""One LitServe server on loopback with an API for each of its loops, and a client that prints each answer."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection
from threading import Thread

import litserve
from fastapi import HTTPException

import gputrace


@gputrace.trace(model="net")
def net(x):
    if x == "bug":
        raise KeyError(x)
    if x == "bad":
        raise HTTPException(422)
    return x


class Base(litserve.LitAPI):
    def decode_request(self, request):
        return request["x"]


class Single(Base):
    def predict(self, x):
        return net(x)


class Batched(Base):
    def predict(self, xs):
        return net(xs)


class Streaming(Base):
    def predict(self, x):
        yield net(x)
        yield net(x)

    def encode_response(self, outputs):
        yield from outputs


class Async(litserve.LitAPI):
    async def predict(self, request):
        return net(request["x"])


class Late(Base):
    def setup(self, device):
        self.request_timeout = 1e-9

    def predict(self, x):
        return x


class Grouping:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        with gputrace.group(action="handler") if scope.get("method") == "POST" else contextlib.nullcontext():
            await self.app(scope, receive, send)


def ask(port, path, x):
    with contextlib.closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, json.dumps({"x": x}), {"Content-Type": "application/json"})
        response = connection.getresponse()
        os.write(1, f"{path} {x} {response.status} {response.read().count(x.encode()) * (x == 'hi')}\n".encode())


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__" and sys.argv[1:]:
    apis = [
        Single(api_path="/single"),
        Batched(api_path="/batched", max_batch_size=2, batch_timeout=20),
        Streaming(api_path="/streaming", stream=True),
        Async(api_path="/async", enable_async=True),
        Late(api_path="/late"),
    ]
    server = litserve.LitServer(apis, accelerator="cpu", middlewares=[Grouping], timeout=60)
    server.run(
        host="127.0.0.1", port=int(sys.argv[1]), num_api_servers=1, generate_client_file=False, log_level="error"
    )
elif __name__ == "__main__":
    reserved = socket.socket()  # it never listens, so the server can bind its port, and nobody else is given that
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    reserved.bind(("127.0.0.1", 0))
    port = reserved.getsockname()[1]
    with reserved, subprocess.Popen([sys.executable, __file__, str(port)], stdout=sys.stderr) as serving:
        try:
            while serving.poll() is None and not is_listening(port):
                time.sleep(0.05)
            for path, x in [("/single", x) for x in ("hi", "bug", "bad")]:
                ask(port, path, x)
            for path in ("/streaming", "/async", "/late"):
                ask(port, path, "hi")
            other = Thread(target=ask, args=(port, "/batched", "hi"))
            other.start(), ask(port, "/batched", "hi"), other.join()
        finally:
            serving.send_signal(signal.SIGINT)
