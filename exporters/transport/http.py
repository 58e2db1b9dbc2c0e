"""An HTTP client with one kept-alive connection. It follows no redirect and makes no retry that could be seen.

It uses `http.client`, which logs nothing and which no instrumentation wraps: our requests make no spans of their own.
"""

import contextlib
import email.utils
import http.client
import json
import math
import time
import urllib.request
from collections.abc import Mapping
from typing import Any, NamedTuple

from gputrace.exporting import Outcome
from gputrace.version import VERSION

from .endpoint import Endpoint, is_loopback
from .sockets import TlsSocket, connect

RETRYABLE = (429, 502, 503, 504)
_LARGEST_ANSWER = 1 << 25
_HINTS = {401: "check the credentials", 403: "check the credentials", 404: "check the URL's path"}
_USUAL_BYTES = 3_000_000  # receivers commonly stop at 4 MiB
_REMEMBERED_S = 60.0


class Unanswered(Exception):
    """A request got no answer. The message says why, with no credentials."""


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def retryable(self) -> bool:
        return self.status in RETRYABLE

    def json(self, *path: str | int) -> Any:
        """The value at that path in a JSON body, or None."""
        try:
            return value_at(json.loads(self.body), *path)
        except (ValueError, RecursionError):
            return None


class HttpClient:
    def __init__(self, endpoint: Endpoint, timeout_s: float) -> None:
        self.endpoint = endpoint
        self._timeout_s = timeout_s
        self._headers = {"host": endpoint.authority, "user-agent": f"gputrace/{VERSION}"} | endpoint.headers
        self._prefix = ""
        proxy = _proxy_for(endpoint)
        host, port = (proxy or endpoint).host, (proxy or endpoint).port
        to_proxy = {f"proxy-{name}": value for name, value in proxy.headers.items()} if proxy else {}
        self._connection = http.client.HTTPConnection(host, port)
        self._connection._create_connection = connect  # type: ignore[attr-defined]
        if proxy and endpoint.secure:
            self._connection.set_tunnel(endpoint.host, endpoint.port, to_proxy)
        elif proxy:
            self._prefix = endpoint.origin
            self._headers |= to_proxy

    def request(self, method: str, path: str, body: bytes | None, headers: Mapping[str, str], until: float) -> Answer:
        """Make one request. `until` is a `time.monotonic()` that shortens the timeout. Raises `Unanswered`."""
        kept_alive = self._connection.sock is not None
        try:
            return self._exchange(method, path, body, headers, until)
        except (OSError, http.client.HTTPException) as error:
            self.close()
            if kept_alive and not isinstance(error, TimeoutError):  # servers close idle connections
                return self.request(method, path, body, headers, until)
            if isinstance(error, OSError):
                raise Unanswered(self.endpoint.explain(error)) from None
            raise Unanswered("its answer is not HTTP/1.1, or was cut short (is this a gRPC or TLS port?)") from None

    def failure(self, answer: Answer, count: int, detail: str = "") -> Outcome:
        """What an answer other than success means for a request of `count` items."""
        hint = "a redirect is not followed" if 300 <= answer.status < 400 else _HINTS.get(answer.status)
        reason = f"HTTP {answer.status} {http.client.responses.get(answer.status, '')}".strip()
        reason += (f" ({hint})" if hint else "") + (f": {self.endpoint.safe(detail)}" if detail else "")
        if answer.retryable:
            return Outcome(retry=range(count), retry_after_s=_retry_after_s(answer), reason=reason)
        if answer.status == 413:
            return Outcome(too_large=True, reason=reason)
        return Outcome(rejected=range(count), reason=reason)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.close()

    def _connect(self) -> None:
        self._connection.connect()
        if self.endpoint.tls:
            self._connection.sock = TlsSocket(self._connection.sock, self.endpoint.tls, self.endpoint.host)

    def _exchange(self, method: str, path: str, body: bytes | None, headers: Mapping[str, str], until: float) -> Answer:
        connection = self._connection
        connection.timeout = max(0.001, min(self._timeout_s, until - time.monotonic()))
        if connection.sock is None:
            self._connect()
        elif connection.sock.gettimeout() != connection.timeout:
            connection.sock.settimeout(connection.timeout)
        encoded = {name: value.encode() for name, value in {**self._headers, **headers}.items()}
        cut_off = False
        try:
            connection.request(method, self._prefix + path + self.endpoint.query, body, encoded)
        except (BrokenPipeError, ConnectionResetError):
            cut_off = True  # a server may answer 413 or 401 and hang up, without reading the rest
        with connection.getresponse() as response:
            answer = Answer(response.status, response.headers, response.read(_LARGEST_ANSWER))
            if cut_off or not response.isclosed():
                self.close()
        return answer


def value_at(value: Any, *path: str | int) -> Any:
    """The value at that path in decoded JSON, whatever its shape, or None."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def _proxy_for(endpoint: Endpoint) -> Endpoint | None:
    scheme = "https" if endpoint.secure else "http"
    url = urllib.request.getproxies().get(scheme)
    if not url or is_loopback(endpoint.host) or urllib.request.proxy_bypass(endpoint.authority):
        return None
    return Endpoint(url if "://" in url else f"http://{url}", f"{scheme.upper()}_PROXY")


def _retry_after_s(answer: Answer) -> float | None:
    text = answer.headers.get("Retry-After", "").strip()
    with contextlib.suppress(ValueError):
        return seconds if math.isfinite(seconds := float(text)) else None
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(text):
            return email.utils.mktime_tz(date) - time.time()
    return None


class SizeLimit:
    """How large a request may be, learnt from a server's refusals."""

    def __init__(self) -> None:
        self._refused = _USUAL_BYTES
        self._until = 0.0

    def should_split(self, items: int, size: int) -> bool:
        if time.monotonic() > self._until:
            self._refused = _USUAL_BYTES
        return items > 1 and size >= self._refused

    def learn_refusal(self, size: int) -> None:
        # Requests a little smaller would mostly be refused as well.
        self._refused = min(self._refused, size * 3 // 4)
        self._until = time.monotonic() + _REMEMBERED_S
