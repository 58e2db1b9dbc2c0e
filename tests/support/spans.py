"""Spans as the official OpenTelemetry classes read them."""

import base64
import json
from pathlib import Path
from typing import NamedTuple

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Span(NamedTuple):
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    trace_state: str
    kind: int
    start_ns: int
    end_ns: int
    attributes: dict
    events: list  # of (name, time, attributes)
    links: list  # of (trace id, span id, attributes)
    status: tuple  # code and message
    resource: dict
    scope: tuple  # name, version and attributes


def _value(value):
    kind = value.WhichOneof("value")
    return tuple(map(_value, value.array_value.values)) if kind == "array_value" else getattr(value, kind)


def _attributes(message):
    return {pair.key: _value(pair.value) for pair in message.attributes}


def spans_in(request):
    for of_resource in request.resource_spans:
        resource = _attributes(of_resource.resource)
        for of_scope in of_resource.scope_spans:
            scope = (of_scope.scope.name, of_scope.scope.version, _attributes(of_scope.scope))
            for span in of_scope.spans:
                yield Span(
                    span.name,
                    *(span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex(), span.trace_state),
                    *(span.kind, span.start_time_unix_nano, span.end_time_unix_nano, _attributes(span)),
                    [(event.name, event.time_unix_nano, _attributes(event)) for event in span.events],
                    [(link.trace_id.hex(), link.span_id.hex(), _attributes(link)) for link in span.links],
                    (span.status.code, span.status.message),
                    resource,
                    scope,
                )


def _ids_in_base64(members):
    """OTLP writes ids in hex, where protobuf's own mapping to JSON has base64."""
    ids = members.keys() & {"traceId", "spanId", "parentSpanId"}
    return members | {key: base64.b64encode(bytes.fromhex(members[key])).decode() for key in ids}


def spans_in_line(line):
    return spans_in(ParseDict(json.loads(line, object_hook=_ids_in_base64), ExportTraceServiceRequest()))


def spans_in_directory(directory):
    lines = [line for path in sorted(Path(directory).glob("*.jsonl")) for line in path.read_bytes().splitlines()]
    return [span for line in lines for span in spans_in_line(line)]
