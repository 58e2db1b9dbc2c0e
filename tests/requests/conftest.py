"""Run a real server under `gputrace run`, on a socket that the test has opened."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from gputrace.readers.recording import Recording

from support.hooked_cases import GPUTRACE
from support.spans import spans_in_directory

PROGRAMS = Path(__file__).with_name("programs")
# A request that is only slow on a busy machine would gain an `open` span among its children.
ENVIRONMENT = {"PYTHONPATH": str(PROGRAMS), "GPUTRACE_STUCK_AFTER": "1h"}


class Server:
    """A server, and after its block the `records`, `requests`, `tasks` and `spans` of its recording."""

    def __init__(self, directory, command, env=(), unix=False, python=sys.executable):
        self.directory = directory
        self._listener = socket.socket(socket.AF_UNIX if unix else socket.AF_INET)
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        self._listener.bind(str(directory / "s") if unix else ("127.0.0.1", 0))
        self._family, self._address = self._listener.family, self._listener.getsockname()
        if "{port}" not in command:  # otherwise it binds for itself, and this socket only keeps others off the port
            self._listener.listen()
        arguments = command.format(fd=self._listener.fileno(), port=self._address[1]).split()
        with open(directory / "log", "w") as log:
            self._process = subprocess.Popen(
                [GPUTRACE, "run", "-o", "out", "--", python, "-m", *arguments],
                cwd=directory,
                env=os.environ | ENVIRONMENT | {"HOME": str(directory)} | dict(env),
                pass_fds=[] if "{port}" in command else [self._listener.fileno()],
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def top(self):
        """What `gputrace top` says of the server and its workers."""
        command = [GPUTRACE, "top", str(self._process.pid), "--once", "--json"]
        return json.loads(subprocess.run(command, capture_output=True).stdout or "null")

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self._process.terminate()
        try:
            self._process.wait(60)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._listener.close()
            print(log := (self.directory / "log").read_text())
        if kind is None:
            assert "is not traced:" not in log
            assert "internal error" not in log
            self.records = list(Recording([str(self.directory / "out")]))
            self.spans = {span.span_id: span for span in spans_in_directory(self.directory / "out")}
            self.requests = sorted([r for r in self.records if r.kind == "request"], key=lambda r: r.end_ns)
            self.tasks = [r for r in self.records if r.kind == "task"]

    def connect(self):
        connection = http.client.HTTPConnection("127.0.0.1")
        connection.sock = socket.socket(self._family)
        connection.sock.settimeout(60)
        try:
            connection.sock.connect(self._address)
        except OSError:
            connection.close()
            raise
        return connection

    def send(self, path, method="GET", **options):
        """Send a request, and return its connection without waiting for the response."""
        connection = self.connect()
        connection.request(method, path, **options)
        return connection

    def answer(self, connection):
        with contextlib.closing(connection), connection.getresponse() as response:
            return response.status, response.read()

    def get(self, path, method="GET", **options):
        return self.answer(self.send(path, method, **options))

    def at(self, path):
        """The one request for a path."""
        (request,) = [r for r in self.requests if r.attributes["url.path"] == path]
        return request

    def below(self, parent):
        """The records that descend from one."""
        children = [r for r in self.records if r.parent_span_id == parent.span_id]
        assert all(child.trace_id == parent.trace_id for child in children)
        return children + [record for child in children for record in self.below(child)]


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    return lambda command, **options: Server(tmp_path_factory.mktemp("server"), command, **options)
