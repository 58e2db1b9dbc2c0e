"""Find runs of lines that one process wrote to a `file:` destination, and pass their spans to `templates`."""

import re
from itertools import pairwise

from gputrace.readers.context import ReadContext
from gputrace.readers.json_scanner import Scanner
from gputrace.readers.limits import MOST_ITEMS
from gputrace.readers.span_columns import ColumnsWanted, SpanColumns
from gputrace.readers.spans import otlp
from gputrace.readers.spans.otlp_schema import attributes_of, decode_envelope
from gputrace.readers.spans.shapes import MARGIN
from gputrace.readers.spans.templates import TemplateReader
from gputrace.readers.validation import DECODING_ERRORS
from gputrace.schema.attributes import FORMAT_KEY, SCOPE_NAME
from gputrace.schema.record import Attributes
from gputrace.version import FORMAT_VERSION

_OPENING = re.compile(
    re.escape(f'{{"resourceSpans":[{{"scopeSpans":[{{"scope":{{"name":"{SCOPE_NAME}","version":"')
    + r"\d+\.[\w.+-]+"
    + re.escape(f'","attributes":[{{"key":"{FORMAT_KEY}","value":{{"intValue":"{FORMAT_VERSION}"}}}}]}},"spans":[')
    + r'(?=\{"traceId":")'
)
_CLOSING = ']}],"resource":'
_RUN = 3 << 20  # characters: enough spans to repay the calls of NumPy
_FEWEST_SPANS = 100  # after a shorter run, the text of a whole one is left to the general reader
_PAUSE = 20 * _RUN  # and this much after a run in which most spans had to be decoded, which is then quicker


class OwnLines:
    def __init__(self, context: ReadContext, wanted: ColumnsWanted, attributes: otlp.AttributeReader) -> None:
        self._context = context
        self._templates = TemplateReader(context, wanted, attributes)
        self._spans = memoryview(bytearray(_RUN + MOST_ITEMS + MARGIN))
        self._spans[:MARGIN] = b" " * MARGIN

    def take(self, scanner: Scanner) -> tuple[SpanColumns | None, int]:
        """Take the lines at the cursor that open and close alike, if any. Also gives the position for the next try."""
        if not (match := _OPENING.match(scanner.text, scanner.at)):
            return None, 0
        opening, end = match[0], scanner.line_end()
        if end - scanner.at > MOST_ITEMS or end == len(scanner.text):  # it may be over the limits, or torn
            return None, 0
        closing = scanner.text[max(scanner.at, scanner.text.rfind(_CLOSING, scanner.at, end)) : end + 1]
        edges, columns = self._copy_spans(scanner, opening, closing), None
        if edges[1:] and (resource := self._resource(opening, closing)) is not None:
            columns = self._templates.read(self._spans[: edges[-1] + MARGIN], edges, resource)
        if columns is None:
            lists = (str(self._spans[start : end - 1], "ascii") for start, end in pairwise(edges))
            scanner.put_back("".join(opening + each + closing for each in lists))
            return None, scanner.position + _RUN
        self._context.found += len(columns)
        self._context.problem = self._context.problem or "it holds no gputrace spans"
        saved, decoded = self._templates.saved, self._templates.decoded
        if saved + decoded < _FEWEST_SPANS:
            return columns, scanner.position + _RUN
        return columns, scanner.position + _PAUSE * (decoded > 2 * saved)

    def _copy_spans(self, scanner: Scanner, opening: str, closing: str) -> list[int]:
        """Pass over lines, and copy the spans of each with a comma after them. Returns the edges of the copies."""
        edges = [MARGIN]
        while edges[-1] < _RUN:
            end = scanner.line_end() + 1
            text, start, stop = scanner.text, scanner.at + len(opening), end - len(closing)
            if end - scanner.at > MOST_ITEMS:
                break
            if not (start < stop and text.startswith(opening, scanner.at) and text.startswith(closing, stop)):
                break
            if not (spans := text[start:stop]).isascii():
                break
            edges.append(edges[-1] + len(spans) + 1)
            self._spans[edges[-2] : edges[-1] - 1] = spans.encode()
            self._spans[edges[-1] - 1], scanner.at = ord(","), end
        self._spans[edges[-1] : edges[-1] + MARGIN] = b" " * MARGIN
        return edges

    def _resource(self, opening: str, closing: str) -> Attributes | None:
        """The resource of a line, if all its spans are those between these two."""
        try:
            (group,) = decode_envelope(f'{opening}"the spans"{closing}').resource_spans
            (scoped,) = group.scope_spans
            if [bytes(span) for span in scoped.spans] != [b'"the spans"']:
                return None
            return self._context.resource(attributes_of(group.resource.attributes) if group.resource else {})
        except DECODING_ERRORS:
            return None
