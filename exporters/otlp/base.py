"""What OTLP's two transports share: the base of their exporters, and the `OTEL_EXPORTER_OTLP_*` variables."""

import os
import zlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal, TypeAlias
from urllib.parse import unquote

from gputrace.errors import ConfigError
from gputrace.exporting import Exporter, Outcome
from gputrace.schema.record import Record
from gputrace.settings import units
from gputrace.settings.table import Settings

from ..encoding.otlp_protobuf import ProtobufSpans, request
from ..transport.endpoint import Endpoint, is_loopback
from ..transport.http import SizeLimit, Unanswered

Signal: TypeAlias = Literal["traces", "metrics"]

_GZIP_FRAMING = 31
_PREFIX = "OTEL_EXPORTER_OTLP_"
_DEFAULT_TIMEOUT_S = 10.0


class OtlpExporter(Exporter[tuple[bytes, bytes]]):
    remote = True

    def __init__(self, endpoint: Endpoint, settings: Settings, *, gzip: bool) -> None:
        self.endpoint = endpoint
        self.gzip = gzip
        self._spans = ProtobufSpans(phase_spans=settings.phase_spans is not False)
        self._limit = SizeLimit()

    @abstractmethod
    def post(self, body: bytes, count: int) -> Outcome:
        """Send a request of `count` items, which is compressed if `gzip`. Raises `Unanswered`."""

    def send_request(self, body: bytes, count: int = 1) -> Outcome:
        """Make one attempt with an encoded request, of whichever signal the exporter was opened for."""
        try:
            return self.post(zlib.compress(body, 1, _GZIP_FRAMING) if self.gzip else body, count)
        except Unanswered as error:
            return Outcome(retry=range(count), reason=str(error))

    def encode(self, records: Sequence[Record]) -> list[tuple[bytes, bytes]]:
        return self._spans.encode(records)

    def send(self, items: Sequence[tuple[bytes, bytes]]) -> Outcome:
        body = request(items)
        if self._limit.should_split(len(items), len(body)):
            return Outcome(too_large=True)
        outcome = self.send_request(body, len(items))
        if outcome.too_large:
            self._limit.learn_refusal(len(body))
        return outcome

    def check(self) -> Outcome:
        return self.send_request(b"")

    def retune(self, settings: Settings) -> None:
        self._spans.phase_spans = settings.phase_spans is not False

    def success(self, rejected_spans: int, message: str) -> Outcome:
        """The outcome of a success, which may be partial. Its count tells, as some receivers always send the field."""
        if rejected_spans <= 0:
            return Outcome()
        detail = f": {self.endpoint.safe(message)}" if message else ""
        reason = f"it rejected {rejected_spans:,} of what it was sent{detail}"
        return Outcome(rejected_count=rejected_spans, reason=reason)


class OtlpVariables:
    """The variables for one signal, whose own form of each, as in `OTEL_EXPORTER_OTLP_TRACES_HEADERS`, wins."""

    def __init__(self, signal: Signal) -> None:
        self._signal = signal

    def wants_grpc(self) -> bool:
        # Every receiver of http/json takes protobuf as well.
        return self._choice("PROTOCOL", "http/protobuf", "http/json", "grpc") == "grpc"

    def wants_gzip(self) -> bool:
        return self._choice("COMPRESSION", "gzip", "none") == "gzip"

    def timeout_s(self) -> float:
        variable, value = self._read("TIMEOUT")
        try:
            return units.duration(f"{value}ms" if value[-1:].isdigit() else value or 0) or _DEFAULT_TIMEOUT_S
        except ValueError:
            raise ConfigError(f"{variable} is {value!r}, but it must be a number of milliseconds.") from None

    def http_endpoint(self, address: str) -> Endpoint:
        source, url = ("otlp", address) if address else self._read("ENDPOINT")
        url = url or "http://localhost:4318"
        endpoint = Endpoint(f"http://{url}" if "://" not in url and _is_local(url) else url, source)
        if source == f"{_PREFIX}ENDPOINT" or (address and endpoint.path in ("", "/")):
            endpoint.path = f"{endpoint.path.rstrip('/')}/v1/{self._signal}"
        endpoint.path = endpoint.path or "/"
        return self._with_credentials(endpoint)

    def grpc_endpoint(self, address: str) -> Endpoint:
        source, url = ("otlp-grpc", address) if address else self._read("ENDPOINT")
        url = url or "localhost:4317"
        if "://" not in url:
            insecure = self._choice("INSECURE", "true", "false")
            plain = insecure == "true" if insecure else _is_local(url) and not self._read("CERTIFICATE")[1]
            url = f"{'http' if plain else 'https'}://{url}"
        return self._with_credentials(Endpoint(url, source))

    def _with_credentials(self, endpoint: Endpoint) -> Endpoint:
        variable, value = self._read("HEADERS")
        pairs = [pair.partition("=") for pair in value.split(",") if pair.strip()]
        if not all(equals for _, equals, _ in pairs):
            raise ConfigError(f"{variable} must be written as name=value,name=value.")
        endpoint.add_headers({unquote(name).strip(): unquote(text).strip() for name, _, text in pairs}, variable)
        endpoint.trust(*(self._read(name)[1] or None for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")))
        return endpoint

    def _read(self, name: str) -> tuple[str, str]:
        """The variable that applies, and its value, which is empty if it is not set."""
        for variable in (f"{_PREFIX}{self._signal.upper()}_{name}", _PREFIX + name):
            if value := os.environ.get(variable, "").strip():
                break
        return variable, value

    def _choice(self, name: str, *choices: str) -> str:
        variable, value = self._read(name)
        if value and value.lower() not in choices:
            raise ConfigError(f"{variable} is {value!r}, but it must be {' or '.join(choices)}.")
        return value.lower()


def _is_local(address: str) -> bool:
    authority = address.partition("/")[0]
    return is_loopback(authority.rpartition(":")[0] or authority)
