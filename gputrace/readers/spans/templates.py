"""Read the lines that a `file:` destination wrote as columns, with no `Record` for each span.

Nearly every span has the shape of many others: their text, but for the values in its slots. A shape is decoded once, by
the general reader and with a made-up value in each slot, which shows the field that each slot fills. So this module
knows no attribute, and a span whose slots it cannot account for is left to the general reader.
"""

import dataclasses
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gputrace.readers.context import ReadContext
from gputrace.readers.span_columns import ColumnsWanted, SpanColumns, Template
from gputrace.readers.spans import otlp
from gputrace.readers.spans.otlp_schema import decode_span
from gputrace.readers.spans.shapes import HEX, INTEGER, LONG_INTEGER, TEXT, cut
from gputrace.readers.validation import DECODING_ERRORS
from gputrace.schema.record import Attributes, Record

_FIELDS = [field.name for field in dataclasses.fields(Record)]
_MARKER = re.compile(b"([%b])" % bytes((HEX, INTEGER, LONG_INTEGER, TEXT)))
_MADE_UP_TEXT = " is the number of this slot"
_MOST_KEPT_BYTES = 8 << 20
_MOST_SLOTS = 1000  # a batch with more members than this allows is rare enough to decode


class _Known(NamedTuple):
    """What is known of the spans that have one shape."""

    slots: int
    start_slot: int  # the next holds the end
    template: Template | None  # None if they give no record, as phases do not


_UNIQUE = _Known(-1, 0, None)  # each of them must be decoded


class TemplateReader:
    def __init__(self, context: ReadContext, wanted: ColumnsWanted, attributes: otlp.AttributeReader) -> None:
        self._context = context
        self._wanted = wanted
        self._attributes = attributes
        self._resource: Attributes = {}
        self._known: dict[bytes, _Known] = {}
        self._kept_bytes = 0
        self.saved = 0  # how many spans the last call did not have to decode
        self.decoded = 0

    def read(self, data: memoryview, edges: Sequence[int], resource: Attributes) -> SpanColumns | None:
        """Read the spans between each two `edges`, which are in ASCII and each have a comma after them.

        Returns None, with nothing counted, if the text is anything else.
        """
        self.saved = self.decoded = 0
        if resource is not self._resource or self._kept_bytes > _MOST_KEPT_BYTES:
            self._resource, self._known, self._kept_bytes = resource, {}, 0
        if (spans := cut(data, self._wanted.exact_keys)) is None:
            return None
        if (spans.start[spans.start.searchsorted(edges)] != edges).any():
            return None
        known = list(map(self._look_up, spans.distinct, np.bincount(spans.shape).tolist()))
        first_slot = spans.first_slot[:-1]
        # The counts differ if the file itself has a marker.
        alike = np.array([each.slots for each in known])[spans.shape] == np.diff(spans.first_slot)
        start_slot = first_slot + np.array([each.start_slot for each in known])[spans.shape]
        alike &= spans.values.take(start_slot, mode="clip") <= spans.values.take(start_slot + 1, mode="clip")
        unique = np.flatnonzero(~alike)
        try:
            places = zip(spans.start[unique].tolist(), spans.start[unique + 1].tolist(), strict=True)
            decoded = [decode_span(_less_comma(bytes(data[start:end]))) for start, end in places]
        except DECODING_ERRORS:
            return None

        templates, template = [each.template for each in known], spans.shape.copy()
        template[unique] = np.arange(len(unique)) + len(templates)
        for span in decoded:
            records = otlp.read_spans([span], resource, self._attributes, self._context)
            templates.append(Template(records[0]) if records else None)
        self.saved, self.decoded = len(template) - len(unique), len(unique)
        gives_record = np.array([each is not None for each in templates])[template]
        return SpanColumns.of(templates, template[gives_record], first_slot[gives_record], spans.values, spans.texts)

    def _look_up(self, text: bytes, spans: int) -> _Known:
        if (known := self._known.get(text)) is None:
            if spans == 1:  # it may never come again, and a template costs more than decoding a span
                return _UNIQUE
            known = self._known[text] = self._learn(text)
            self._kept_bytes += len(text) + 2000  # with its record
        return known

    def _learn(self, text: bytes) -> _Known:
        pieces = _MARKER.split(text)
        values = [_made_up(marker[0], slot) for slot, marker in enumerate(pieces[1::2])]
        if len(values) > _MOST_SLOTS:
            return _UNIQUE
        pieces[1::2] = [str(value).encode() for value in values]
        trial = ReadContext(memory=None)
        try:
            span = decode_span(_less_comma(b"".join(pieces)))
        except DECODING_ERRORS:
            return _UNIQUE
        records = otlp.read_spans([span], self._resource, self._attributes, trial)
        times = span.start_time_unix_nano, span.end_time_unix_nano
        if trial.skipped or times not in pairwise(values):
            return _UNIQUE
        known = _Known(len(values), values.index(times[0]), None)
        if not records:
            return _UNIQUE if TEXT in text else known  # the text could be its kind
        template = _template(records[0], values)
        return known._replace(template=template) if template and self._wanted.accepts(template) else _UNIQUE


def _less_comma(text: bytes) -> bytes:
    if not text.endswith(b","):
        raise ValueError("no comma follows it")
    return text[:-1]


def _made_up(marker: int, slot: int) -> int | str:
    """A value that no other slot has, and that a file is not likely to have."""
    if marker == HEX:
        return f"{0xFA7E_D5C3_9B1D_0000 + slot:x}"
    if marker == TEXT:
        return f"{slot}{_MADE_UP_TEXT}"
    return slot + (8_613_907_245_318_760_000 if marker == LONG_INTEGER else 861_390_724_531_870_000)


def _is_made_up_text(value: object) -> bool:
    return isinstance(value, str) and value.endswith(_MADE_UP_TEXT)


def _template(record: Record, values: list[int | str]) -> Template | None:
    """The template, if each slot's value is found in a field of its own sort, in an attribute or in a link."""
    unplaced: dict[object, int] = {value: slot for slot, value in enumerate(values)}
    found: dict[str, object] = {name: value for name in _FIELDS if type(value := getattr(record, name)) is int}
    found |= {name: value for name in ("span_id", "parent_span_id") if (value := getattr(record, name))}
    if _is_made_up_text(record.action_id):
        found["action_id"] = record.action_id
    slots = {name: unplaced.pop(value) for name, value in found.items() if value in unplaced}
    attributes = {
        key: value for key, value in record.attributes.items() if type(value) is int or _is_made_up_text(value)
    }
    keys = [key for key, value in attributes.items() if unplaced.pop(value, None)]
    for link in record.links:
        for digits in (link.trace_id[:16], link.trace_id[16:], link.span_id):
            unplaced.pop(digits, None)
    if list(unplaced) != [record.trace_id[:16], record.trace_id[16:]] or list(unplaced.values()) != [0, 1]:
        return None
    return Template(record, slots | {"trace_id": 0}, keys)
