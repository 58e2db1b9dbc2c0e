"""A unary gRPC call, over HTTP/2 in pure Python.

`grpcio` keeps threads and a poller for the whole process. When the program forks during a call, it writes to the
program's standard error and leaves the child with the parent's poller, which a tracer may not do.
"""

import contextlib
import logging
import struct
import time
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import h2.config
import h2.connection
import h2.events
import h2.exceptions

from gputrace.process import thread_ids
from gputrace.version import VERSION

from ..encoding.protobuf_wire import varint
from .endpoint import Endpoint
from .http import Unanswered
from .sockets import Connection

_LARGEST_ANSWER = 1 << 22
_SETTINGS = b"\x04"  # the type of the frame with which a server begins
_FRAME = struct.Struct(">?I")  # whether the message is compressed, and its length

# The header decoder logs what it reads at debug level, and a server's message may repeat our credentials.
_decoding: set[int] = set()
for _logger in ("hpack.hpack", "hpack.table"):
    logging.getLogger(_logger).addFilter(lambda record: thread_ids.get_ident() not in _decoding)


@dataclass(slots=True)
class Reply:
    headers: dict[str, str] = field(default_factory=dict)  # with the trailers
    data: bytes = b""
    ended: bool = False

    @property
    def message(self) -> bytes:
        """The message in `data`, uncompressed if it can be."""
        if self.data[:1] == b"\x01":
            with contextlib.suppress(zlib.error):
                return zlib.decompressobj(47).decompress(self.data[_FRAME.size :], 1 << 20)  # 47 takes gzip or deflate
        return self.data[_FRAME.size :]


class _PlainHeaders:
    """A header encoder that replaces h2's compressor, which logs every value at debug level, credentials too."""

    header_table_size = 0

    def encode(self, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
        # HPACK: a table of size 0, and then each header as a literal that is never indexed.
        return b"\x20" + b"".join(b"\x10" + self._string(name) + self._string(value) for name, value in headers)

    def _string(self, text: bytes) -> bytes:
        return (bytes([len(text)]) if len(text) < 127 else b"\x7f" + varint(len(text) - 127)) + text


class GrpcClient:
    def __init__(self, endpoint: Endpoint, method: str, timeout_s: float, *, gzip: bool) -> None:
        self._endpoint, self._timeout_s, self._gzip = endpoint, timeout_s, gzip
        headers = {
            ":method": "POST",
            ":scheme": "https" if endpoint.secure else "http",
            ":path": method,
            ":authority": endpoint.authority,
            "te": "trailers",
            "content-type": "application/grpc",
            "user-agent": f"gputrace/{VERSION}",
            **({"grpc-encoding": "gzip"} if gzip else {}),
            **endpoint.headers,
        }
        self._headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        self._channel: _Channel | None = None
        if endpoint.tls:
            endpoint.tls.set_alpn_protocols(["h2"])

    def call(self, message: bytes, until: float) -> Reply:
        """Make one call. `until` is a `time.monotonic()` that shortens the timeout. Raises `Unanswered`."""
        kept_alive = self._channel is not None
        deadline = min(until, time.monotonic() + self._timeout_s)
        try:
            self._channel = self._channel or _Channel(self._endpoint, deadline)
            return self._channel.exchange(self._headers, _FRAME.pack(self._gzip, len(message)) + message, deadline)
        except (OSError, h2.exceptions.H2Error) as error:
            self.close()
            if kept_alive and not isinstance(error, TimeoutError):  # servers close idle connections
                return self.call(message, until)
            if isinstance(error, OSError):
                raise Unanswered(self._endpoint.explain(error)) from None
            raise Unanswered("its answer is not HTTP/2 (is this the port for OTLP over HTTP?)") from None

    def close(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None


class _Channel:
    """One connection, with one call at a time."""

    def __init__(self, endpoint: Endpoint, deadline: float) -> None:
        self._deadline = deadline
        connection = Connection(endpoint, self._time_left_s())
        self._socket, self._bytes = connection.socket, connection.stream
        self._http = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="latin-1"))
        self._http.encoder = _PlainHeaders()  # type: ignore[assignment]
        self._http.initiate_connection()
        self._greeted = False
        self._stream = 0
        self._reply = Reply()

    def exchange(self, headers: list[tuple[bytes, bytes]], body: bytes, deadline: float) -> Reply:
        http, self._deadline = self._http, deadline
        if self._stream:
            self._catch_up()
        self._stream, self._reply = http.get_next_available_stream_id(), Reply()
        http.send_headers(self._stream, headers)
        sent = 0
        while not self._reply.ended:
            while size := min(len(body) - sent, max(0, http.local_flow_control_window(self._stream))):
                size = min(size, http.max_outbound_frame_size)
                http.send_data(self._stream, body[sent : sent + size], end_stream=sent + size == len(body))
                sent += size
            self._socket.timeout_s = self._time_left_s()
            if outgoing := http.data_to_send():
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # it may have answered first
                    self._bytes.sendall(outgoing)
            self._receive()
        if sent < len(body):
            with contextlib.suppress(h2.exceptions.ProtocolError):
                http.reset_stream(self._stream)
        return self._reply

    def close(self) -> None:
        self._socket.close()

    def _time_left_s(self) -> float:
        if (left_s := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left_s

    def _catch_up(self) -> None:
        """Read what came while idle, as the server may have announced that it is closing."""
        self._socket.timeout_s = 0
        with contextlib.suppress(TimeoutError):
            self._receive()

    def _decode(self, data: bytes) -> list[h2.events.Event]:
        _decoding.add(thread_ids.get_ident())
        try:
            return self._http.receive_data(data)
        finally:
            _decoding.discard(thread_ids.get_ident())

    def _receive(self) -> None:
        if not (data := self._bytes.recv(1 << 16)):
            raise ConnectionResetError
        if not self._greeted and data[3:4] not in (b"", _SETTINGS):
            raise h2.exceptions.ProtocolError  # h2 would take the text for the length of a frame, and wait for it
        self._greeted = True
        reply = self._reply
        for event in self._decode(data):
            if isinstance(event, h2.events.ConnectionTerminated) and not reply.ended:
                raise ConnectionResetError
            if getattr(event, "stream_id", None) != self._stream:
                continue
            if isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
                reply.headers |= {str(name): str(value) for name, value in event.headers}
            elif isinstance(event, h2.events.DataReceived):
                reply.data = (reply.data + event.data)[:_LARGEST_ANSWER]
                self._http.acknowledge_received_data(event.flow_controlled_length, self._stream)
            elif isinstance(event, h2.events.StreamEnded):
                reply.ended = True
            elif isinstance(event, h2.events.StreamReset) and not reply.ended:
                raise ConnectionResetError
