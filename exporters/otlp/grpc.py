"""`otlp-grpc:URL`: OTLP over gRPC."""

import base64
import contextlib
import re
from urllib.parse import unquote

from gputrace.exporting import Outcome
from gputrace.settings.otel import Signal
from gputrace.settings.table import Settings

from ..encoding.protobuf_wire import WireMessage
from ..transport.grpc import GrpcClient, Reply
from ..transport.http import is_misconfigured
from .base import OtlpExporter
from .variables import OtlpVariables

_METHODS = {
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
}
_CODES = (
    *("OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND", "ALREADY_EXISTS"),
    *("PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE", "UNIMPLEMENTED"),
    *("INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED"),
)
_BY_NUMBER = {str(number): code for number, code in enumerate(_CODES)}
_RETRYABLE = ("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")
_MISCONFIGURED = ("UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED", "NOT_FOUND")
# What gRPC makes of an answer from a proxy, which has no status of gRPC's own.
_BY_HTTP_STATUS = {"401": "UNAUTHENTICATED", "403": "PERMISSION_DENIED", "404": "UNIMPLEMENTED"} | dict.fromkeys(
    ("429", "502", "503", "504"), "UNAVAILABLE"
)
_ABOUT_SIZE = re.compile(r"too large|larger than", re.IGNORECASE)


class OtlpGrpcExporter(OtlpExporter):
    def __init__(self, address: str, settings: Settings, signal: Signal = "traces") -> None:
        variables = OtlpVariables(signal, address)
        super().__init__(variables.grpc_endpoint(), settings, variables)
        self.name = f"otlp-grpc:{self.endpoint.origin}"
        self._client = GrpcClient(self.endpoint, _METHODS[signal], variables.timeout_s(), gzip=self.gzip)

    def post(self, body: bytes, count: int) -> Outcome:
        reply = self._client.call(body, self.deadline)
        http_status = reply.headers.get(":status", "")
        code = _BY_NUMBER.get(reply.headers.get("grpc-status", "")) or _BY_HTTP_STATUS.get(http_status, "UNKNOWN")
        if code == "OK":
            partial = WireMessage(reply.message).message(1)
            return self.success(partial.integer(1), partial.text(2))
        message = unquote(reply.headers.get("grpc-message", "" if http_status == "200" else f"HTTP {http_status}"))
        reason = f"gRPC {code}" + (f": {self.endpoint.safe(message)}" if message else "")
        delay_s = _retry_delay_s(reply)
        # Receivers disagree on the code for a request that is too large, and one of the two would be retried for ever.
        if http_status == "413" or (code in ("RESOURCE_EXHAUSTED", "OUT_OF_RANGE") and _ABOUT_SIZE.search(message)):
            return Outcome(too_large=True, reason=reason)
        if code in _RETRYABLE or (code == "RESOURCE_EXHAUSTED" and delay_s is not None):
            return Outcome(retry=range(count), retry_after_s=delay_s, reason=reason)
        web_page = http_status == "200" and reply.headers.get("content-type", "").startswith("text/html")
        misdirected = web_page or (http_status.isdecimal() and is_misconfigured(int(http_status)))
        return Outcome(rejected=range(count), reason=reason, misconfigured=misdirected or code in _MISCONFIGURED)

    def close(self) -> None:
        self._client.close()


def _retry_delay_s(reply: Reply) -> float | None:
    """The delay in a `google.rpc.RetryInfo` among the details of the status."""
    with contextlib.suppress(ValueError):
        status = WireMessage(base64.b64decode(reply.headers.get("grpc-status-details-bin", "") + "=="))
        for detail in status.messages(3):
            if detail.text(1).endswith("google.rpc.RetryInfo"):
                delay = detail.message(2).message(1)
                return delay.integer(1) + delay.integer(2) / 1e9
    return None
