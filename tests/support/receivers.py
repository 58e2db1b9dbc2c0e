"""Loopback stand-ins for an OTLP receiver and for Elasticsearch, which fail on demand."""

import contextlib
import gzip
import json
import select
import socket
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.spans import spans_in

HANG, HANG_UP = "hang", "hang up"


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes
    time: float


class Reply(NamedTuple):
    status: int = 200
    body: bytes = b""
    headers: dict | None = None


class HttpStub:
    """Each request meets the next of `faults`, else `always`, else `serve`. Until `listen()` it refuses connections.

    A fault is a status, a `Reply`, HANG, HANG_UP, or a function of the request that returns one of those or None.
    """

    def __init__(self, *, listening=True, port=0, tls=None):
        self.faults, self.always, self.requests = deque(), None, []
        self._tls, self._connections, self._closed = tls, [], threading.Event()
        self._socket = socket.socket()
        self._socket.bind(("127.0.0.1", port))
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._socket.getsockname()[1]}"
        if listening:
            self.listen()

    def listen(self):
        self._socket.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_connections(self):
        while self._connections:
            _hang_up(self._connections.pop())

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._closed.set()
        _hang_up(self._socket)
        self.drop_connections()

    def answer(self, request):
        fault = self.faults.popleft() if self.faults else self.always
        self.requests.append(request)
        fault = fault(request) if callable(fault) else fault
        if fault == HANG:
            self._closed.wait()
        return Reply(fault) if isinstance(fault, int) else fault or self.serve(request)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._converse, args=self._socket.accept(), daemon=True).start()

    def _converse(self, connection, address):
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = self._tls.wrap_socket(connection, server_side=True) if self._tls else connection
            self._connections.append(connection)
            _Handler(connection, address, self)
        _hang_up(connection)


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(length := int(headers.get("content-length", 0)))
        if len(body) < length:
            raise ConnectionResetError
        body = gzip.decompress(body) if headers.get("content-encoding") == "gzip" else body
        reply = self.server.answer(Request(self.command, self.path, headers, body, time.monotonic()))
        if not isinstance(reply, Reply):
            raise ConnectionResetError
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(reply.body), **(reply.headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.body)

    do_GET = do_PUT = do_POST

    def do_CONNECT(self):
        """Act as a proxy, for servers on this machine."""
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = self.server.answer(Request(self.command, self.path, headers, b"", time.monotonic()))
        self.send_response(reply.status, repr(headers))
        self.end_headers()
        if reply.status == 200:
            with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as server:
                other = {server: self.connection, self.connection: server}
                while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[source].sendall(data)
        raise ConnectionResetError

    def log_message(self, *arguments):
        pass


class _KeepsSpans:
    @property
    def spans(self):
        return [span for body in self.accepted[:] for span in spans_in(ExportTraceServiceRequest.FromString(body))]

    def of_kind(self, kind):
        return [span for span in self.spans if span.attributes.get("gputrace.kind") == kind]

    @property
    def tasks(self):
        return self.of_kind("task")


class OtlpStub(HttpStub, _KeepsSpans):
    def __init__(self, **options):
        self.accepted = []
        super().__init__(**options)

    def serve(self, request):
        self.accepted.append(request.body)
        # As the Collector answers: a partial success with nothing in it.
        return Reply(200, b"\x0a\x00", {"Content-Type": "application/x-protobuf"})


class GrpcStub(_KeepsSpans):
    """A real gRPC server. A fault is a function of the call's context that aborts it, or returns an answer's bytes."""

    def __init__(self, *, credentials=None, options=()):
        import grpc

        self.faults, self.always, self.accepted, self.calls = deque(), None, [], []
        self._server = grpc.server(ThreadPoolExecutor(4), options=options)
        methods = {"Export": grpc.unary_unary_rpc_method_handler(self._export)}
        service = "opentelemetry.proto.collector.trace.v1.TraceService"
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
        if credentials:
            self.url = f"https://127.0.0.1:{self._server.add_secure_port('127.0.0.1:0', credentials)}"
        else:
            self.url = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._server.stop(None).wait()

    def _export(self, body, context):
        self.calls.append(Request("POST", "", dict(context.invocation_metadata()), body, time.monotonic()))
        if fault := self.faults.popleft() if self.faults else self.always:
            return fault(context)
        self.accepted.append(body)
        return b""


def in_json(value, status=200):
    return Reply(status, json.dumps(value).encode(), {"Content-Type": "application/json"})


class ElasticsearchStub(HttpStub):
    """`item_status` gives the status for a document, or None to store it."""

    def __init__(self, **options):
        self.documents, self.template, self.item_status = {}, None, lambda document: None
        super().__init__(**options)

    def serve(self, request):
        if request.path.endswith("/_bulk"):
            lines = [json.loads(line) for line in request.body.splitlines()]
            results = [self._create(a["create"]["_id"], d) for a, d in zip(lines[::2], lines[1::2], strict=True)]
            errors = any("error" in result for result in results)
            return in_json({"took": 1, "errors": errors, "items": [{"create": result} for result in results]})
        if "/_index_template/" not in request.path:
            return in_json({"version": {"number": "8.17.0"}})
        if request.method == "PUT":
            self.template = json.loads(request.body)
        return in_json({"index_templates": [{"index_template": self.template}]}, 200 if self.template else 404)

    def _create(self, key, document):
        if status := self.item_status(document) or (key in self.documents and 409):
            return {"status": status, "error": {"type": "stub_exception", "reason": f"refused with {status}"}}
        self.documents[key] = document
        return {"status": 201}

    def of_kind(self, kind):
        return [document for document in list(self.documents.values()) if document["gputrace"]["kind"] == kind]
