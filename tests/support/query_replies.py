"""An OTLP/JSON request as the query APIs of Jaeger and Tempo would return it."""

import base64
import json
import re

from support.paths import ROOT

RECORDING = ROOT / "tests/fixtures/format-1/recording.jsonl"
REQUEST = {
    "resourceSpans": [
        group for line in RECORDING.read_text().splitlines() for group in json.loads(line)["resourceSpans"]
    ]
}

_TYPES = {"stringValue": ("string", str), "intValue": ("int64", int), "doubleValue": ("float64", float)}
_TYPES |= {"boolValue": ("bool", bool), "arrayValue": ("string", json.dumps)}


def tempo(request):
    def encoded(match):
        return f'{match[1]}"{base64.b64encode(bytes.fromhex(match[2])).decode()}"'

    text = re.sub(r'("(?:trace|span|parentSpan)Id": )"(\w+)"', encoded, json.dumps(request["resourceSpans"]))
    return {"batches": json.loads(text.replace('"kind": 1', '"kind": "SPAN_KIND_INTERNAL"'))}


def _tags(attributes, **more):
    pairs = [(pair["key"], *next(iter(pair["value"].items()))) for pair in attributes]
    pairs += [(key, "stringValue", value) for key, value in more.items() if value]
    return [{"key": key, "type": _TYPES[kind][0], "value": _TYPES[kind][1](value)} for key, kind, value in pairs]


def _reference(kind, trace_id, span_id):
    return {"refType": kind, "traceID": trace_id, "spanID": span_id}


def _span(span, process):
    start_ns, end_ns = int(span["startTimeUnixNano"]), int(span["endTimeUnixNano"])
    parents = [_reference("CHILD_OF", span["traceId"], span["parentSpanId"])] if span.get("parentSpanId") else []
    fields = {"span.kind": "internal", "otel.scope.name": "gputrace", "w3c.tracestate": span.get("traceState")}
    fields["otel.status_description"] = span.get("status", {}).get("message")
    return {
        "traceID": span["traceId"],
        "spanID": span["spanId"],
        "operationName": span["name"],
        "references": parents
        + [_reference("FOLLOWS_FROM", to["traceId"], to["spanId"]) for to in span.get("links", [])],
        "startTime": start_ns // 1000,
        "duration": (end_ns - start_ns) // 1000,
        "tags": _tags(span["attributes"], **fields),
        "logs": [
            {
                "timestamp": int(log["timeUnixNano"]) // 1000,
                "fields": _tags(log.get("attributes", []), event=log["name"]),
            }
            for log in span.get("events", [])
        ],
        "processID": process,
        "warnings": None,
    }


def jaeger(request):
    traces = {}
    for number, group in enumerate(request["resourceSpans"]):
        tags = {tag["key"]: tag for tag in _tags(group["resource"]["attributes"])}
        process = {"serviceName": tags.pop("service.name")["value"], "tags": list(tags.values())}
        for span in (span for scoped in group["scopeSpans"] for span in scoped.get("spans", [])):
            trace = traces.setdefault(span["traceId"], {"traceID": span["traceId"], "spans": [], "processes": {}})
            trace["spans"].append(_span(span, f"p{number}"))
            trace["processes"][f"p{number}"] = process
    return {"data": list(traces.values()), "total": 0, "limit": 0, "offset": 0, "errors": None}
