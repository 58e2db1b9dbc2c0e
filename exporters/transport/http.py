"""An HTTP client with one kept-alive connection. It follows no redirect and makes no retry that could be seen.

`http.client` only parses its answers. Its connections print each request, credentials too, if the program sets their
`debuglevel`, and cannot put TLS inside TLS.
"""

import contextlib
import email.utils
import http.client
import io
import json
import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from gputrace.exporting import Outcome
from gputrace.version import VERSION

from .endpoint import Endpoint
from .proxy import proxy_for
from .sockets import Connection

RETRYABLE = (429, 502, 503, 504)
_LARGEST_ANSWER = 1 << 25
# The statuses that, like a redirect, are about the credentials or the address, and not about the items.
_HINTS = {
    **dict.fromkeys((401, 403), "check the credentials"),
    **dict.fromkeys((404, 405), "check the URL's path"),
    407: "check the proxy's credentials",
}
_USUAL_BYTES = 3_000_000  # receivers commonly stop at 4 MiB
_WORTH_COPYING = 500_000  # bytes of a body, to save a turn at the GIL by sending it with the head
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
        self._headers = {"host": endpoint.authority, "user-agent": f"gputrace/{VERSION}", "accept-encoding": "identity"}
        self._headers |= endpoint.headers
        self._prefix = ""
        self._connection: Connection | None = None
        self._proxy = proxy = proxy_for(endpoint)
        self._to_proxy = {f"proxy-{name}": value for name, value in proxy.headers.items()} if proxy else {}
        if proxy:
            endpoint.secrets.include(proxy.secrets)
        if proxy and not endpoint.secure:
            self._prefix = endpoint.origin
            self._headers |= self._to_proxy

    def request(self, method: str, path: str, body: bytes | None, headers: Mapping[str, str], until: float) -> Answer:
        """Make one request. `until` is a `time.monotonic()` that shortens the timeout. Raises `Unanswered`."""
        kept_alive = self._connection is not None
        try:
            return self._exchange(method, path, body or b"", headers, until)
        except (OSError, http.client.HTTPException) as error:
            self.close()
            if kept_alive and not isinstance(error, TimeoutError):  # servers close idle connections
                return self.request(method, path, body, headers, until)
            if isinstance(error, OSError):
                raise Unanswered(self.endpoint.explain(error)) from None
            raise Unanswered("its answer is not HTTP/1.1, or was cut short (is this a gRPC or TLS port?)") from None

    def failure(self, answer: Answer, count: int, detail: str = "") -> Outcome:
        """What an answer other than success means for a request of `count` items."""
        reason = _described(answer.status) + (f": {self.endpoint.safe(detail)}" if detail else "")
        if answer.retryable:
            return Outcome(retry=range(count), retry_after_s=_retry_after_s(answer), reason=reason)
        if answer.status == 413:
            return Outcome(too_large=True, reason=reason)
        return Outcome(rejected=range(count), reason=reason, misconfigured=is_misconfigured(answer.status))

    def close(self) -> None:
        if self._connection:
            self._connection.socket.close()
            self._connection = None

    def _connect(self, timeout_s: float) -> Connection:
        endpoint, proxy = self.endpoint, self._proxy
        if proxy is None:
            return Connection(endpoint, timeout_s)
        try:
            self._connection = connection = Connection(proxy, timeout_s)
        except OSError as error:
            raise Unanswered(f"the proxy {proxy.origin}: {proxy.explain(error)}") from None
        if endpoint.secure:
            target = f"{endpoint.authority.removesuffix(f':{endpoint.port}')}:{endpoint.port}"
            connection.stream.sendall(_head("CONNECT", target, {"host": target, **self._to_proxy}))
            with _response(connection, "CONNECT") as response:
                if response.status // 100 != 2:
                    self.close()
                    raise Unanswered(f"the proxy {proxy.origin} refused a tunnel: {_described(response.status)}")
            connection.secure(endpoint)
        return connection

    def _exchange(self, method: str, path: str, body: bytes, headers: Mapping[str, str], until: float) -> Answer:
        timeout_s = max(0.001, min(self._timeout_s, until - time.monotonic()))
        self._connection = connection = self._connection or self._connect(timeout_s)
        connection.socket.timeout_s = timeout_s
        length = {} if method == "GET" else {"content-length": str(len(body))}
        head = _head(method, self._prefix + path + self.endpoint.query, {**self._headers, **headers, **length})
        cut_off = False
        try:
            for part in (head, body) if len(body) > _WORTH_COPYING else (head + body,):
                connection.stream.sendall(part)
        except (BrokenPipeError, ConnectionResetError):
            cut_off = True  # a server may answer 413 or 401 and hang up, without reading the rest
        with _response(connection, method) as response:
            answer = Answer(response.status, response.headers, response.read(_LARGEST_ANSWER))
            if cut_off or response.will_close or not response.isclosed():
                self.close()
        return answer


def _head(method: str, target: str, headers: Mapping[str, str]) -> bytes:
    lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def _response(connection: Connection, method: str) -> http.client.HTTPResponse:
    response = http.client.HTTPResponse(_ConnectionFile(connection), method=method)  # type: ignore[arg-type]
    response.begin()
    return response


class _ConnectionFile(io.RawIOBase):
    """What `HTTPResponse` needs of a socket. Closing it leaves the connection open."""

    def __init__(self, connection: Connection) -> None:
        self._stream = connection.stream

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.recv(min(len(buffer), 1 << 16))
        buffer[: len(data)] = data
        return len(data)


def is_misconfigured(status: int) -> bool:
    return status in _HINTS or 300 <= status < 400


def _described(status: int) -> str:
    hint = "a redirect is not followed" if 300 <= status < 400 else _HINTS.get(status)
    return f"HTTP {status} {http.client.responses.get(status, '')}".strip() + (f" ({hint})" if hint else "")


def value_at(value: Any, *path: str | int) -> Any:
    """The value at that path in decoded JSON, whatever its shape, or None."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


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
