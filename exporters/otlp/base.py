"""The base of the exporters for OTLP's two transports."""

import zlib
from abc import abstractmethod
from collections.abc import Sequence

from gputrace.exporting import Exporter, Outcome
from gputrace.schema.record import Record
from gputrace.settings.table import Settings

from ..encoding.otlp_protobuf import ProtobufSpans, request
from ..transport.endpoint import TIMED_OUT, Endpoint
from ..transport.http import SizeLimit, Unanswered
from .variables import OtlpVariables

_GZIP_FRAMING = 31


class OtlpExporter(Exporter[tuple[bytes, bytes]]):
    remote = True

    def __init__(self, endpoint: Endpoint, settings: Settings, variables: OtlpVariables) -> None:
        self.endpoint = endpoint
        self.gzip = variables.wants_gzip()
        self._timeout_hint = variables.timeout_hint()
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
            return Outcome(retry=range(count), reason=str(error).replace(TIMED_OUT, TIMED_OUT + self._timeout_hint))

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
