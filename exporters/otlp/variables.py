"""The `OTEL_EXPORTER_OTLP_*` variables."""

import contextlib
import os
import re
from urllib.parse import unquote

from gputrace.errors import ConfigError
from gputrace.process import logs
from gputrace.settings import otel, units

from ..transport.endpoint import Endpoint, is_loopback

_PREFIX = "OTEL_EXPORTER_OTLP_"
_DEFAULT_TIMEOUT_S = 10.0
_FEWEST_MILLISECONDS = 100
_GRPC_SCHEME = re.compile(r"grpc(s?)://", re.IGNORECASE)


class OtlpVariables:
    """The variables for one signal, whose own form of each, as in `OTEL_EXPORTER_OTLP_TRACES_HEADERS`, wins.

    `address` is the URL in `export`, if it has one.
    """

    def __init__(self, signal: otel.Signal, address: str) -> None:
        self._signal, self._address = signal, address

    def wants_grpc(self) -> bool:
        if _GRPC_SCHEME.match(self._address or self._read("ENDPOINT")[1]):
            return True
        # Every receiver of http/json takes protobuf as well.
        return not self._address and self._choice("PROTOCOL", "http/protobuf", "http/json", "grpc") == "grpc"

    def wants_gzip(self) -> bool:
        return self._choice("COMPRESSION", "gzip", "none") == "gzip"

    def timeout_s(self) -> float:
        return otel.read(_timeout_s, *self._names("TIMEOUT")) or _DEFAULT_TIMEOUT_S

    def timeout_hint(self) -> str:
        """What to add to the report of a timeout, when the variable may have been meant in seconds."""
        timeout_s = self.timeout_s()
        return f" ({self._read('TIMEOUT')[0]} allows {timeout_s * 1000:g} ms)" if timeout_s < 1 else ""

    def http_endpoint(self) -> Endpoint:
        source, url = ("otlp", self._address) if self._address else self._read("ENDPOINT")
        url = url or "http://localhost:4318"
        endpoint = self._endpoint(f"http://{url}" if "://" not in url and _is_local(url) else url, source)
        if source == f"{_PREFIX}ENDPOINT" or (self._address and endpoint.path in ("", "/")):
            endpoint.path = f"{endpoint.path.rstrip('/')}/v1/{self._signal}"
        endpoint.path = endpoint.path or "/"
        return endpoint

    def grpc_endpoint(self) -> Endpoint:
        source, url = ("otlp-grpc", self._address) if self._address else self._read("ENDPOINT")
        # Python's SDK takes grpc:// for no scheme at all.
        if scheme := _GRPC_SCHEME.match(url := url or "localhost:4317"):
            url = ("https://" if scheme[1] else "") + url[scheme.end() :]
        if "://" not in url:
            insecure = self._choice("INSECURE", "true", "false")
            plain = insecure == "true" if insecure else _is_local(url) and not self._read("CERTIFICATE")[1]
            url = f"{'http' if plain else 'https'}://{url}"
        return self._endpoint(url, source)

    def _endpoint(self, url: str, source: str) -> Endpoint:
        # A wrong endpoint or certificate is not replaced by the default, which might show the headers to a stranger.
        with contextlib.nullcontext() if self._address else otel.blame_environment():
            endpoint = Endpoint(url, source)
        files = dict(map(self._read, ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")))
        try:
            endpoint.trust(*(path or None for path in files.values()))
        except ConfigError as error:
            raise otel.VariableError(f"{error} See {', '.join(filter(files.get, files))}.") from None
        variable, headers = self._read("HEADERS")
        for number, pair in enumerate(headers.split(","), 1):
            name, equals, value = (unquote(part).strip() for part in pair.partition("="))
            try:
                if pair.strip():
                    endpoint.add_headers({name if equals else "": value}, variable)
            except ConfigError:
                cure = "write name=value,name=value, percent-encoded and with no control characters"
                logs.warn((variable, number), f"entry {number} of {variable} is ignored: {cure}")
        return endpoint

    def _names(self, name: str) -> tuple[str, str]:
        return f"{_PREFIX}{self._signal.upper()}_{name}", _PREFIX + name

    def _read(self, name: str) -> tuple[str, str]:
        """The variable that applies, and its value, which is empty if it is not set."""
        for variable in self._names(name):
            if value := os.environ.get(variable, "").strip():
                break
        return variable, value

    def _choice(self, name: str, *choices: str) -> str | None:
        return otel.read(otel.one_of(*choices), *self._names(name))


def _timeout_s(text: str) -> float:
    """The specification has milliseconds and Python's SDK has seconds, so a small number is taken for seconds."""
    number = units.duration(text)
    return number / 1000 if text[-1].isdigit() and number >= _FEWEST_MILLISECONDS else number


def _is_local(address: str) -> bool:
    authority = address.partition("/")[0]
    return is_loopback(authority.rpartition(":")[0] or authority)
