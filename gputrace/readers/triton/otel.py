"""Triton's OpenTelemetry mode: a request is three spans, which may arrive in different lines or files."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from gputrace.readers import validation
from gputrace.readers.context import ReadContext
from gputrace.readers.spans.otlp_schema import OtlpSpan, attributes_of, decode_pairs
from gputrace.readers.triton.records import TritonRequest, TritonServer
from gputrace.schema.record import Attributes, Record

SCOPE_NAME = "triton-server"

_SKEW_NS = 100_000  # each trace is moved to wall time by itself, so one batch's stamps differ a little
_RECENT_EXECS = 20_000


class Piece(Struct):
    """One span, held until the rest of its request has come."""

    trace_id: str
    span_id: str
    parent_span_id: str | None
    stamps: list[tuple[str, int]]
    resource: dict[str, str | int | float | bool]
    arrived: float
    model: str | None = None
    version: str | None = None
    request_id: str | None = None


class TritonSpans:
    """A joiner of Triton's spans into requests. The caller sets `now`, from any clock that does not run backwards."""

    def __init__(self, context: ReadContext, waiting: Iterable[Piece] = (), sent: dict[str, int] | None = None) -> None:
        self.now = 0.0
        self.waiting = {piece.span_id: piece for piece in waiting}
        self._context = context
        self._sent = sent
        self._servers: dict[int, TritonServer] = {}
        self._exec_starts: dict[tuple[object, ...], int] = {}

    def add(self, spans: Iterable[OtlpSpan], resource: Attributes) -> None:
        scalars = {key: value for key, value in resource.items() if not isinstance(value, tuple)}
        for span in spans:
            try:
                labels = {key: str(value) for key, value in attributes_of(decode_pairs(span.attributes)).items()}
                piece = Piece(
                    trace_id=validation.hex_id(span.trace_id, 32),
                    span_id=validation.hex_id(span.span_id, 16),
                    parent_span_id=validation.hex_id(span.parent_span_id, 16) if span.parent_span_id else None,
                    stamps=[(event.name, event.time_unix_nano) for event in span.events],
                    resource=scalars,
                    arrived=self.now,
                    model=labels.get("triton.model_name"),
                    version=labels.get("triton.model_version"),
                    request_id=labels.get("triton.request_id"),
                )
            except (ValueError, RecursionError):
                self._context.skip()
            else:
                self.waiting[piece.span_id] = piece
                self._context.found += 1

    def release(self, quiet_if_whole: float = 0, quiet: float = 0, *, everything: bool = False) -> list[Record]:
        """The requests to which nothing was added for so long. `everything` closes their batches too."""
        children: dict[str | None, list[Piece]] = defaultdict(list)
        roots: list[Piece] = []
        for piece in self.waiting.values():
            (children[piece.parent_span_id] if piece.parent_span_id in self.waiting else roots).append(piece)
        for root in roots:
            tree = [root]
            for piece in tree:
                tree += children.get(piece.span_id, ())
            whole = root.model is None and len(tree) > 1 and tree[1].model is not None
            if self.now - max(piece.arrived for piece in tree) >= (quiet_if_whole if whole else quiet):
                self._convert(tree)
        records = [record for server in self._servers.values() for record in server.take(everything=everything)]
        if everything:
            self._servers.clear()
        return records

    def _convert(self, tree: list[Piece]) -> None:
        root, requests = tree[0], []
        owners: dict[str | None, TritonRequest] = {}  # the request that each span's stamps belong to
        for piece in tree:
            del self.waiting[piece.span_id]
            request = owner = owners.get(piece.parent_span_id)
            if piece.model is not None:
                request = TritonRequest(piece.model, piece.version, piece.request_id)
                request.trace_id, request.span_id = piece.trace_id, piece.span_id
                request.parent_span_id = owner.span_id if owner else root.parent_span_id
                if owner:
                    owner.has_steps = True
                elif piece is not root:
                    request.add(root.stamps)
                requests.append(request)
            if request:
                request.add(piece.stamps)
                owners[piece.span_id] = request

        resource = self._context.resource(root.resource)
        if id(resource) not in self._servers:
            self._servers[id(resource)] = TritonServer(resource, 0, self._context, self._sent)
        if not requests:
            self._context.skip()
        for request in requests:
            if request.enqueued_ns is None:
                self._context.skip()
            else:
                self._align_with_batch(request)
                self._servers[id(resource)].add(request)

    def _align_with_batch(self, request: TritonRequest) -> None:
        stamps = request.stamps
        if (began := stamps.get("COMPUTE_START")) is None:
            return
        lengths = [stamps.get(role, began) - began for role in ("COMPUTE_INPUT_END", "COMPUTE_END")]
        key, slot = (request.model, request.version, *lengths), began // _SKEW_NS
        for near in (slot, slot - 1, slot + 1):
            if (start := self._exec_starts.get((*key, near))) is not None and abs(start - began) < lengths[1] // 2 + 1:
                request.shift(start - began)
                return
        self._exec_starts[(*key, slot)] = began
        if len(self._exec_starts) > 2 * _RECENT_EXECS:
            self._exec_starts = dict(itertools.islice(self._exec_starts.items(), _RECENT_EXECS, None))
