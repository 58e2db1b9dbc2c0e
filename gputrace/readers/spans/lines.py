"""Read files of JSON objects, one a line or pretty-printed: OTLP export requests, and our own documents."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from sys import intern
from typing import Any

import msgspec

from gputrace.readers import validation
from gputrace.readers.context import NewerFormat, ReadContext
from gputrace.readers.files import File
from gputrace.readers.json_scanner import Malformed, OverLimit, Scanner, TooLarge
from gputrace.readers.limits import excess
from gputrace.readers.span_columns import Chunk
from gputrace.readers.spans import otlp, otlp_schema, query_replies
from gputrace.readers.spans.ndjson import DocumentReader, decode_documents, loosely_decoded
from gputrace.readers.spans.otlp_schema import Described, ExportRequest, OtlpSpan, attributes_of, decode_request
from gputrace.readers.spans.own_lines import OwnLines
from gputrace.readers.triton import otel
from gputrace.readers.validation import DECODING_ERRORS
from gputrace.schema.attributes import FILE_KEY, FILE_STATE_KEY, FORMAT_KEY
from gputrace.schema.record import Record

_MARKER = re.compile(
    r'"(?:resourceSpans|resource_spans|resourceMetrics|resourceLogs|gputrace)"\s*:\s*[\[{]'
    r'|"batches"\s*:\s*\[\s*\{\s*"(?:resource|scopeSpans|instrumentationLibrarySpans)"'  # from Tempo
    r'|"processID"\s*:\s*"'  # from Jaeger
)
# Jaeger's reply can be longer than one value may be, so its traces are taken one by one from between these two.
_JAEGER_OPENING = re.compile(r'\{\s*"data"\s*:\s*\[')
_JAEGER_CLOSING = re.compile(r'(?:"(?:total|limit|offset|errors)"\s*:\s*(?:"?[\d.]+"?|null|\[\s*\])[\s,]*)*\}')
_AFTER_TORN_LINES = re.compile(rf'(?:.*\n){{1,5}}?\{{(?:"@timestamp".*?)?(?:{_MARKER.pattern})')
# Between two objects there may be the punctuation of an array, or the byte-order mark of a file that was appended.
_CONTENT = re.compile(r"[^\s,\[\]\ufeff]")
_OUR_START = re.compile(r'\{\s*"(?:resourceSpans|@timestamp)"')
_LINE_END_OR_OUR_START = re.compile(rf"[\r\n]|{_OUR_START.pattern}")
_UNINDENTED_OR_OUR_START = re.compile(rf"(?<=[\r\n])\{{|{_OUR_START.pattern}")
_OPENS_A_BLOCK = re.compile(r"\{[ \t]*[\r\n]")
_SNAKE_CASE = re.compile(r"_([a-z])")
_LONGEST_KEY = 100  # none of OTLP's is longer
_LINE_END, _UNINDENTED = re.compile(r"\n"), re.compile(r"\n\{")
_MOST_OVER_LIMIT, _MOST_TOO_LARGE = 100, 3  # each is slow to refuse, so the rest of such a file is left
_TRITON_SPANS_APART = 20_000  # how many others may come between the spans of one request


def detect(head: str) -> re.Match[str] | None:
    return _MARKER.search(head) if head.startswith(("{", "[")) else _AFTER_TORN_LINES.match(head)


def read(files: list[File], context: ReadContext) -> Iterator[Chunk]:
    triton, next_release = otel.TritonSpans(context), _TRITON_SPANS_APART
    for records in context.read_each(files, SpanReader(context, triton).read):
        yield records
        triton.now = context.found
        context.needs_whole |= bool(triton.waiting)
        if context.found >= next_release:
            next_release = (context.found // _TRITON_SPANS_APART + 1) * _TRITON_SPANS_APART
            yield triton.release(_TRITON_SPANS_APART, 5 * _TRITON_SPANS_APART)
    yield triton.release(everything=True)


class SpanReader:
    """A reader of the text of span files. Triton's own spans are passed to `triton`, which joins them."""

    def __init__(self, context: ReadContext, triton: otel.TritonSpans) -> None:
        self._context = context
        self._triton = triton
        self._attributes = otlp.AttributeReader()
        self._documents = DocumentReader(context)
        self._own_lines = context.columns and OwnLines(context, context.columns, self._attributes)

    def read(self, text: Iterable[str]) -> Iterator[Chunk]:
        scanner, over_limit, too_large = Scanner(text), 0, 0
        columns_tried_to = lines_tried_to = line_tried_to = 0  # no text is tried twice in the same way
        in_reply = False
        while over_limit < _MOST_OVER_LIMIT and too_large < _MOST_TOO_LARGE and scanner.find(_CONTENT):
            scanner.fill(256)
            if edge := (_JAEGER_CLOSING if in_reply else _JAEGER_OPENING).match(scanner.text, scanner.at):
                scanner.at, in_reply = edge.end(), not in_reply
                continue
            # Triton's spans wait for a count of others, which a step of thousands would overshoot.
            if (
                self._own_lines
                and scanner.position >= max(columns_tried_to, line_tried_to)
                and not self._triton.waiting
            ):
                columns, columns_tried_to = self._own_lines.take(scanner)
                if columns is not None:
                    yield columns
                    continue
            records = None
            if scanner.position >= line_tried_to:
                end = scanner.line_end()
                line_tried_to = scanner.position + end - scanner.at
                if scanner.position >= lines_tried_to and scanner.text.startswith('{"@timestamp"', scanner.at):
                    last_end = max(end, scanner.text.rfind("\n"))
                    lines_tried_to = scanner.position + last_end - scanner.at
                    records = self._take_lines(scanner, last_end)
                records = self._take_lines(scanner, end) if records is None else records
            try:
                yield self._take_slowly(scanner) if records is None else records
            except Malformed as error:
                self._context.skip(str(error))
                over_limit += isinstance(error, OverLimit)
                indented = _OPENS_A_BLOCK.match(scanner.text, scanner.at)
                scanner.at += 1
                if isinstance(error, TooLarge):
                    too_large += 1
                    rest = ", and so was the rest of its file" * (too_large == _MOST_TOO_LARGE)
                    self._context.note(f"A record was skipped{rest}: {error}.")
                    if not rest:
                        scanner.find(_UNINDENTED if indented else _LINE_END)
                else:
                    scanner.find(_UNINDENTED_OR_OUR_START if indented else _LINE_END_OR_OUR_START)

    def _take_lines(self, scanner: Scanner, end: int) -> list[Record] | None:
        """Decode the usual forms quickly: a request that fills its line, or lines of documents."""
        if excess(scanner.text, scanner.at, end):
            return None
        text = scanner.text[scanner.at : end]
        try:
            found = decode_request(text) if "resourceSpans" in text[:24] else decode_documents(text)
        except DECODING_ERRORS:
            return None
        scanner.at = end
        try:
            return self._documents.records(found) if isinstance(found, list) else self._from_request(found)
        except RecursionError:
            self._context.skip("its JSON is nested too deeply")
            return []

    def _take_slowly(self, scanner: Scanner) -> list[Record]:
        if scanner.text[scanner.at] != "{":
            raise Malformed
        value, source = scanner.value()
        try:
            return self._from_object(value, source)
        except NewerFormat:
            raise
        except DECODING_ERRORS:
            self._context.skip()
            return []

    def _from_object(self, value: dict[str, Any], source: str) -> list[Record]:
        if "resource_spans" in value:  # protobuf's own field names
            return self._from_spans_one_by_one(_encoded(_camel_case(value)))
        if "resourceSpans" in value:
            encoded = _encoded(value)
            try:
                request = decode_request(source)
            except DECODING_ERRORS:
                return self._from_spans_one_by_one(encoded)
            return self._from_request(request)
        if isinstance(value.get("gputrace"), dict):
            value.clear()
            return self._documents.records([loosely_decoded(json.loads(source))])
        if reply := query_replies.as_request(value, self._context):
            value.clear()
            return self._from_spans_one_by_one(_encoded(reply))
        if value and not value.keys() & {"resourceMetrics", "resourceLogs"}:
            self._context.skip("it holds no gputrace spans")
        return []

    def _from_spans_one_by_one(self, source: bytes) -> list[Record]:
        """Decode each span by itself, so that one bad span does not cost the others on its line."""
        request: Any = otlp_schema.decode_envelope(source)
        for resource in request.resource_spans:
            for scope in resource.scope_spans:
                spans = []
                for raw in scope.spans:
                    with contextlib.suppress(*DECODING_ERRORS):
                        spans.append(otlp_schema.decode_span(raw))
                if len(spans) < len(scope.spans):
                    self._context.skip(count=len(scope.spans) - len(spans))
                scope.spans = spans
        return self._from_request(request)

    def _from_request(self, request: ExportRequest[OtlpSpan]) -> list[Record]:
        records: list[Record] = []
        for group in request.resource_spans:
            resource = self._context.resource(attributes_of(group.resource.attributes) if group.resource else {})
            for scoped in group.scope_spans:
                if scoped.scope and scoped.scope.name == otel.SCOPE_NAME:
                    self._triton.add(scoped.spans, resource)
                    continue
                if scoped.scope:
                    self._read_scope(scoped.scope)
                records += otlp.read_spans(scoped.spans, resource, self._attributes, self._context)
        self._context.found += len(records)
        self._context.problem = self._context.problem or "it holds no gputrace spans"
        return records

    def _read_scope(self, scope: Described) -> None:
        attributes, context = attributes_of(scope.attributes), self._context
        validation.check_version(attributes.get(FORMAT_KEY))
        if scope.name == "gputrace" and str(scope.version).isdecimal():  # a release has dots, so this is a format
            validation.check_version(scope.version)
        if FILE_KEY in attributes and context.file:
            context.marks.add(str(attributes[FILE_KEY]), attributes.get(FILE_STATE_KEY), context.file)
            context.found += 1


def _encoded(value: dict[str, Any]) -> bytes:
    """The object as JSON. It is emptied, so that it does not take memory beside its next decoding."""
    encoded = msgspec.json.encode(value)
    value.clear()
    return encoded


def _camel_case(value: Any) -> Any:
    """Rename its keys in place, as a copy would double the memory."""
    if isinstance(value, dict):
        for key in list(value):
            value[_camel_case_key(key)] = _camel_case(value.pop(key))
    elif isinstance(value, list):
        for item in value:
            _camel_case(item)
    return value


def _camel_case_key(key: str) -> str:
    return intern(_SNAKE_CASE.sub(lambda match: match[1].upper(), key)) if len(key) <= _LONGEST_KEY else key
