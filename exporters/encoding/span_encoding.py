"""The base of the encoders: the templates of a format, and who fills them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import AnyStr, Generic, NamedTuple

from gputrace import native
from gputrace.schema.attributes import Attribute
from gputrace.schema.record import Attributes, Record

from .span_parts import PHASE_MASKS
from .templates import LABELS, OWN_ATTRIBUTES, ByResource, Memo, record_of_labels

_PHASES = tuple((name, f"{name}_ns", mask) for name, mask in PHASE_MASKS.items())


class SpanPieces(NamedTuple, Generic[AnyStr]):
    """How a format encodes the parts of a span that recur, and the one part that is rare."""

    body: Callable[[Record], AnyStr]  # this and the next are given a record that has only labels
    phase_body: Callable[[Record, str], AnyStr]
    own_key: Callable[[Attribute], AnyStr]
    user_key: Callable[[str], AnyStr | None]  # None leaves the record to `fill`
    link_ending: Callable[[str], AnyStr]  # what follows the ids, for a relation
    resource: Callable[[Attributes], AnyStr]
    with_error: Callable[[Record], AnyStr]  # the part that an error changes


class SpanEncoding(ABC, Generic[AnyStr]):
    """A format. Its `fill` is the reference, and the file of the same name in the extension gives the same bytes."""

    def __init__(self, name: str, pieces: SpanPieces[AnyStr], *, phase_spans: bool) -> None:
        def template(labels: tuple[object, ...]) -> tuple[AnyStr, Memo[str, AnyStr]]:
            record = record_of_labels(labels)
            return pieces.body(record), Memo(partial(pieces.phase_body, record))

        self.phase_spans = phase_spans
        self.templates: Memo[tuple[object, ...], tuple[AnyStr, Memo[str, AnyStr]]] = Memo(template)
        self.resources: ByResource[AnyStr] = ByResource(pieces.resource)
        self.native = None
        if extension := native.extension():
            own = tuple((row.field, row.type, pieces.own_key(row)) for row in OWN_ATTRIBUTES)
            caches = self.templates, Memo(pieces.user_key), Memo(pieces.link_ending)
            calls = pieces.with_error, self.resources.of
            self.native = extension.SpanEncoder(name, Record, LABELS, own, _PHASES, *caches, *calls)

    def spans(self, records: Sequence[Record]) -> list[AnyStr]:
        """For each record, its span and those of its phases."""
        return (self.native and self.native.encode(records, self.phase_spans)) or self.fill(records)

    @abstractmethod
    def fill(self, records: Sequence[Record]) -> list[AnyStr]:
        """Do the work of `spans` in Python. It also gets the values that are outside what `Record` promises."""
