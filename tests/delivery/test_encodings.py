"""The bytes that we encode ourselves mean to the official classes what the span format says."""

import dataclasses
import json
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from gputrace.delivery import spool
from gputrace.delivery.packing import pack, unpack
from gputrace.delivery.registry import open_exporter
from gputrace.exporters.encoding import otlp_json, otlp_protobuf
from gputrace.exporters.encoding.document import Documents
from gputrace.exporters.encoding.templates import by_resource
from gputrace.schema.attributes import ATTRIBUTES, BY_KEY
from gputrace.schema.record import Link, Mark, Record
from gputrace.settings import Settings
from gputrace.version import VERSION

from support.spans import Span, spans_in, spans_in_line

FIXTURES = Path(__file__).parents[1] / "fixtures"
RESOURCES = [{"service.name": "api", "process.pid": 7}, {"service.name": 'é"\n', "zones": ("a", "b")}]

texts = st.text(min_size=1, max_size=8) | st.sampled_from(["x" * 127, "é" * 64, "y" * 17_000])
edges = [2**bits + step for bits in (7, 14, 21, 28, 35, 42) for step in (-1, 0)]
integers = st.integers(-(2**63), 2**63 - 1) | st.integers(0, 2**42) | st.sampled_from(edges)
scalars = [texts, integers, st.booleans(), st.floats(allow_nan=False, allow_infinity=False)]
values = st.one_of(*scalars, *(st.lists(kind, max_size=3).map(tuple) for kind in scalars))
trace_ids, span_ids = (st.integers(1, 2**bits - 1).map(f"{{:0{bits // 4}x}}".format) for bits in (128, 64))
times = st.integers(1, 2**62)
BY_TYPE = {str: st.text(min_size=1, max_size=8), int: integers, bool: st.booleans(), float: st.floats(0, 1e9)}
FIELDS = {row.field: st.none() | BY_TYPE[row.type] for row in ATTRIBUTES} | {
    "kind": st.sampled_from(["task", "batch", "group", "loss"]),
    "result": st.sampled_from(["ok", "failed", "cancelled"]),
    "trace_id": trace_ids,
    "span_id": span_ids,
    "parent_span_id": st.none() | span_ids,
    "start_ns": times,
    "end_ns": times,
    "resource": st.sampled_from(RESOURCES),
    "trace_state": st.sampled_from(["", "ot=th:c,vendor=x"]),
    "random_trace_id": st.sampled_from([None, True]),
    "attributes": st.dictionaries(st.text('ab.é"', min_size=1) | st.just("thread.id"), values, max_size=2),
    "error_message": st.none() | BY_TYPE[str],
    "error_stack": st.none() | BY_TYPE[str],
    "marks": st.lists(st.builds(Mark, BY_TYPE[str], times), max_size=2).map(tuple),
    "links": st.lists(st.builds(Link, trace_ids, span_ids, st.just("after")), max_size=2).map(tuple),
}
some_records = st.lists(st.builds(Record, **FIELDS), min_size=1, max_size=2)


def through_protobuf(records, phase_spans):
    body = otlp_protobuf.request(otlp_protobuf.ProtobufSpans(phase_spans=phase_spans).encode(records))
    return list(spans_in(ExportTraceServiceRequest.FromString(body)))


def through_json(records, phase_spans):
    items = otlp_json.JsonSpans(phase_spans=phase_spans).encode(records)
    lines = [line for closing, spans in by_resource(items) for _, line in otlp_json.lines(closing, spans, 10**6)]
    return [span for line in lines for span in spans_in_line(line)]


def through_sdk(records, phase_spans):
    memory = InMemorySpanExporter()
    exporter = open_exporter(memory, Settings(phase_spans=phase_spans))
    assert not exporter.send(exporter.encode(records)).reason
    return [span for one in memory.get_finished_spans() for span in spans_in(encode_spans([one]))]


ENCODINGS = [through_protobuf, through_json, through_sdk]


def users_attributes(record):
    return {f"user.{key}" if key in BY_KEY else key: value for key, value in record.attributes.items()}


def expected_span(record):
    ours = {row.key: value for row in ATTRIBUTES if (value := getattr(record, row.field)) is not None}
    error = {"type": record.error_type, "message": record.error_message, "stacktrace": record.error_stack}
    error = {f"exception.{key}": value for key, value in error.items() if value is not None}
    return Span(
        *(record.name, record.trace_id, record.span_id, record.parent_span_id or "", record.trace_state, 1),
        *(record.start_ns, record.end_ns, ours | users_attributes(record)),
        [(*mark, {}) for mark in record.marks] + ([("exception", record.end_ns, error)] if error else []),
        [(link.trace_id, link.span_id, {"gputrace.relation": link.relation}) for link in record.links],
        (2, record.error_message or "") if record.result == "failed" else (0, ""),
        record.resource,
        ("gputrace", VERSION, {"gputrace.format_version": 1}),
    )


def with_types(spans):
    """1, 1.0 and True are equal, but must not be confused."""
    return [(span, {key: repr(value) for key, value in span.attributes.items()}) for span in spans]


def check_document(document, record):
    ours = {row.field: getattr(record, row.field) for row in ATTRIBUTES if row.key.startswith("gputrace.")}
    ours = {field: value for field, value in ours.items() if value is not None}
    assert document["gputrace"] == ours | {"total_ns": record.total_ns, "format_version": 1}
    second, fraction = document["@timestamp"].removesuffix("Z").split(".")
    assert f"{datetime.fromisoformat(second + 'Z').timestamp():.0f}{fraction}" == f"{record.start_ns:010}"
    assert document.get("attributes", {}) == json.loads(json.dumps(users_attributes(record)))
    assert document["service"]["name"] == record.resource["service.name"]
    assert (document["trace"], document["span"]) == ({"id": record.trace_id}, {"id": record.span_id})
    assert document.get("parent_span_id") == record.parent_span_id
    assert document.get("thread", {}).get("id") == record.thread_id
    assert document.get("error", {}).get("stack_trace") == record.error_stack
    assert [Link(**link) for link in document.get("links", [])] == list(record.links)
    assert [(m["name"], m["offset_ns"] + record.start_ns) for m in document.get("marks", [])] == list(record.marks)


def test_the_strategy_covers_every_field():
    assert FIELDS.keys() == {field.name for field in dataclasses.fields(Record)}


@given(some_records)
def test_any_record_survives_every_encoding(records):
    expected = with_types(map(expected_span, records))
    for encoding in ENCODINGS:
        spans = encoding(records, phase_spans=False)
        if not any("gputrace.truncated" in span.attributes for span in spans):
            assert with_types(spans) == expected, encoding.__name__
    for line, record in zip(Documents(phase_spans=False).encode(records), records, strict=True):
        assert line.isascii() and line.count("\n") == 1
        check_document(json.loads(line), record)
    assert repr(unpack(pack(records))) == repr(records)


def test_packing_tells_equal_attributes_apart():
    records = [Record("1" * 32, "2" * 16, 1, 2, attributes={"n": value}) for value in (1, 1.0, True)]
    assert repr(unpack(pack(records))) == repr(records)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_phase_spans_make_a_waterfall_under_their_task(encoding):
    phases = {"queue_ns": 10, "prepare_ns": 5, "exec_ns": 20, "async_ns": 65, "gpu_wait_ns": 30, "gpu_ns": 50}
    task = Record("1" * 32, "2" * 16, 1000, 1100, model="embed", action="infer", **phases)
    plain_call = Record("3" * 32, "4" * 16, 1000, 1020, exec_ns=20)
    _, *children, last = encoding([task, plain_call], phase_spans=True)
    assert [(span.name, span.start_ns, span.end_ns) for span in children] == [
        *[("queue", 1000, 1010), ("prepare", 1010, 1015), ("exec", 1015, 1035), ("async", 1035, 1100)],
        *[("gpu_wait", 1015, 1045), ("gpu", 1045, 1095)],
    ]
    assert {(span.trace_id, span.parent_id) for span in children} == {(task.trace_id, task.span_id)}
    assert len({span.span_id for span in children} - {task.span_id}) == 6
    assert children[0].attributes == {"gputrace.kind": "phase", "gputrace.model": "embed", "gputrace.action": "infer"}
    assert last.span_id == plain_call.span_id


def test_a_spool_is_looked_for_where_the_first_release_left_it():
    found = spool.Spool("spool", "api", "otlp:http://127.0.0.1:33103/v1/traces")
    assert found.directory == "spool/v1-6984504af041f697f7b2e1b1"


def test_a_spool_file_of_version_1_is_still_read():
    first, second, loss = spool.read(FIXTURES / "spool-v1.spool")
    assert (first.model, first.queue_ns, first.exec_ns, first.attributes) == ("embed", 40, 60, {"shape": (1, 384)})
    assert (second.result, second.error_type, second.weight) == ("failed", "ValueError", 1.0)
    assert second.marks == (Mark("first token", 1_700_000_000_000_000_150),)
    assert second.links == (Link(first.trace_id, first.span_id, "after"),)
    assert (loss.kind, loss.action, loss.dropped, loss.resource["service.name"]) == ("loss", "overflow", 12, "api")
