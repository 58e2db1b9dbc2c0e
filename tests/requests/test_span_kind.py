"""A request is a server span in protobuf and in the SDK, as it is in files."""

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from gputrace.exporters.encoding.otlp_protobuf import ProtobufSpans, request
from gputrace.exporters.sdk import SdkExporter
from gputrace.schema.record import Record
from gputrace.settings import Settings

from support.spans import spans_in


@pytest.mark.parametrize(("joined", "name", "number"), [(None, "SERVER", 2), (True, "INTERNAL", 1)])
def test_a_request_is_a_server_span_unless_it_joined_one(joined, name, number):
    records = [Record("a1" * 16, "a2" * 8, 1, 2, kind="request", action="GET", queue_ns=1, joined=joined)]
    encoded = request(ProtobufSpans(phase_spans=True).encode(records))
    assert [span.kind for span in spans_in(ExportTraceServiceRequest.FromString(encoded))] == [number]
    bridge = SdkExporter(memory := InMemorySpanExporter(), Settings())
    bridge.send(bridge.encode(records))
    assert [span.kind.name for span in memory.get_finished_spans()] == [name]
