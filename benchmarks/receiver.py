"""A loopback OTLP/HTTP receiver for the benchmarks. It keeps the requests, and decodes them when asked.

It also stands in for ddtrace's agent, and counts the traces that it is sent as such.
"""

import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.up = True
        self.agent_traces = 0
        self._bodies = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """A sender that exits in mid-request is no fault."""

    def take_spans(self):
        while self._bodies:
            encoding, body = self._bodies.pop()
            request = ExportTraceServiceRequest.FromString(gzip.decompress(body) if encoding == "gzip" else body)
            yield from (span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        length, up = int(self.headers["Content-Length"]), self.server.up
        body = self.rfile.read(length)
        if not self.path.endswith(("/v1/traces", "/v1/metrics")):
            self.server.agent_traces += int(self.headers.get("X-Datadog-Trace-Count", 0))
        elif up and len(body) == length:
            self.server._bodies.append((self.headers["Content-Encoding"], body))
        self.send_response(200 if up else 503)
        self.send_header("Content-Type", "application/x-protobuf")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_PUT = do_POST

    def log_message(self, *_):
        pass
