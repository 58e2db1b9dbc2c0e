"""`otlp` and `otlp:URL`: OTLP over HTTP, in protobuf."""

import contextlib

from gputrace.exporting import Outcome
from gputrace.settings.otel import Signal
from gputrace.settings.table import Settings

from ..encoding.protobuf_wire import WireMessage
from ..transport.http import HttpClient
from .base import OtlpExporter
from .variables import OtlpVariables

_PROTOBUF = "application/x-protobuf"


def open_otlp(address: str, settings: Settings, signal: Signal = "traces") -> OtlpExporter:
    """Open an OTLP exporter. The URL chooses the transport or, with none, the variables do."""
    if OtlpVariables(signal, address).wants_grpc():
        from .grpc import OtlpGrpcExporter

        return OtlpGrpcExporter(address, settings, signal)
    return OtlpHttpExporter(address, settings, signal)


class OtlpHttpExporter(OtlpExporter):
    def __init__(self, address: str, settings: Settings, signal: Signal = "traces") -> None:
        variables = OtlpVariables(signal, address)
        super().__init__(variables.http_endpoint(), settings, variables)
        self.name = f"otlp:{self.endpoint.origin}{self.endpoint.path}"
        self._client = HttpClient(self.endpoint, variables.timeout_s())
        self._headers = {"content-type": _PROTOBUF} | ({"content-encoding": "gzip"} if self.gzip else {})

    def post(self, body: bytes, count: int) -> Outcome:
        answer = self._client.request("POST", self.endpoint.path, body, self._headers, self.deadline)
        kind = answer.headers.get_content_type()
        if not answer.ok:
            text = answer.body[:1000].decode(errors="replace") if kind != "text/html" else ""
            return self._client.failure(answer, count, WireMessage(answer.body).text(2) if kind == _PROTOBUF else text)
        if kind == "text/html" and answer.body:
            reason = "it answered with a web page, so it is not an OTLP receiver"
            return Outcome(rejected=range(count), reason=reason, misconfigured=True)
        if kind == "application/json":
            with contextlib.suppress(ValueError, LookupError, TypeError, OverflowError):
                fields = answer.json("partialSuccess")
                return self.success(int(fields["rejectedSpans"]), str(fields.get("errorMessage", "")))
            return Outcome()
        partial = WireMessage(answer.body).message(1)
        return self.success(partial.integer(1), partial.text(2))

    def close(self) -> None:
        self._client.close()
