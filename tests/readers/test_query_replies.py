"""Our own spans, fetched back from Jaeger and Tempo."""

import dataclasses
import json

import pytest

from support.query_replies import RECORDING, REQUEST, jaeger, tempo

OLD_TEMPO = json.dumps(tempo(REQUEST)).replace("scopeSpans", "instrumentationLibrarySpans")


@pytest.mark.parametrize(
    "reply",
    [
        json.dumps(tempo(REQUEST)),
        OLD_TEMPO.replace('"scope"', '"instrumentationLibrary"'),
        json.dumps({"trace": {"resourceSpans": tempo(REQUEST)["batches"]}, "metrics": {}}),
        json.dumps({"result": REQUEST}),
    ],
    ids=["tempo", "old tempo", "tempo v2", "jaeger v3"],
)
def test_replies_that_keep_otlp_lose_nothing(read, reply):
    found = read(reply)
    assert (found, found.skipped) == (read(RECORDING), 0)
    assert "only those that the query returned" in found.notes


def test_jaeger_loses_only_what_it_does_not_keep(read):
    def kept(record):
        attributes = {key: value for key, value in (record.resource | record.attributes).items() if key not in lists}
        length_ns = record.total_ns if record.kind == "task" else record.total_ns // 1000
        marks = [(name, time_ns // 1000) for name, time_ns in record.marks]
        start_us = record.start_ns // 1000
        return dataclasses.replace(
            record, start_ns=start_us, end_ns=length_ns, marks=marks, attributes=attributes, resource={}
        )

    sent, found = read(RECORDING), read(json.dumps(jaeger(REQUEST)))
    lists = {"shape", "zones"}
    assert {record.span_id: kept(record) for record in found} == {record.span_id: kept(record) for record in sent}
    assert found.skipped == 0


def test_a_bad_span_from_jaeger_costs_only_itself(read):
    reply = jaeger(REQUEST)
    reply["data"][0]["spans"].insert(0, {"startTime": "soon"})
    found = read(json.dumps(reply))
    assert (len(found), found.skipped) == (len(read(RECORDING)), 1)


def test_a_reply_from_jaeger_may_hold_more_than_one_value_may(read):
    reply = jaeger(REQUEST)
    reply["data"] += [{"traceID": "1", "spans": [], "warnings": [0] * 400_000}] * 4
    found = read(json.dumps(reply, separators=(",", ":")))
    assert (len(found), found.skipped) == (len(read(RECORDING)), 0)
