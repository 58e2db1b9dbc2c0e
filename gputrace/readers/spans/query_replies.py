"""Turn what the query APIs of Jaeger and Tempo return into the OTLP/JSON request that it was sent as."""

from typing import Any

from gputrace.readers.context import ReadContext
from gputrace.readers.validation import check_version
from gputrace.schema.attributes import FORMAT_KEY
from gputrace.schema.record import HOST_PHASES

Json = dict[str, Any]

_VALUE_KEYS = {"string": "stringValue", "int64": "intValue", "float64": "doubleValue", "bool": "boolValue"}
# Jaeger keeps these fields of a span as tags.
_FIELD_TAGS = frozenset(
    (
        *(
            "span.kind",
            "error",
            "w3c.tracestate",
            "internal.span.format",
            "otel.status_code",
            "otel.status_description",
        ),
        *("otel.scope.name", "otel.scope.version", "otel.library.name", "otel.library.version", FORMAT_KEY),
    )
)
_PHASE_KEYS = [f"gputrace.{phase}_ns" for phase in HOST_PHASES]
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, ArithmeticError)


def as_request(reply: Json, context: ReadContext) -> Json | None:
    """The request in a reply, or None if the object is not one. Raises `ValueError` if it is malformed."""
    try:
        groups = _resource_spans(reply, context)
    except _MALFORMED:
        raise ValueError("a malformed reply") from None
    if groups is None:
        return None
    context.note("Spans from Jaeger or Tempo are only those that the query returned, and not all the service's work.")
    return {"resourceSpans": groups}


def _resource_spans(reply: Json, context: ReadContext) -> list[Json] | None:
    if "spans" in reply and "traceID" in reply:
        return _from_jaeger(reply, context)
    if isinstance(traces := reply.get("data"), list):
        return [group for trace in traces for group in _from_jaeger(trace, context)]
    inner = reply.get("trace") or reply.get("result") or reply  # version 2 of Tempo's API, and version 3 of Jaeger's
    if not isinstance(inner, dict) or (groups := inner.get("batches", inner.get("resourceSpans"))) is None:
        return None
    for group in groups:
        group.setdefault("scopeSpans", group.pop("instrumentationLibrarySpans", []))
        for scoped in group["scopeSpans"]:
            scoped.setdefault("scope", scoped.pop("instrumentationLibrary", None))
            for span in scoped.get("spans", ()):
                if span.get("parentSpanId") in ("0" * 16, "AAAAAAAAAAA="):  # as Grafana saves a root
                    del span["parentSpanId"]
    return list(groups)


def _from_jaeger(trace: Json, context: ReadContext) -> list[Json]:
    groups: dict[tuple[object, object], Json] = {}
    for span in trace["spans"]:
        try:
            tags = {tag["key"]: tag.get("value") for tag in span.get("tags") or ()}
            scope = str(tags.get("otel.scope.name") or tags.get("otel.library.name") or "")
            key = span.get("processID") or id(span), scope
            if key not in groups:
                process = span.get("process") or trace["processes"][span["processID"]]
                service = {"key": "service.name", "value": process.get("serviceName")}
                resource = {"attributes": _attributes([service, *(process.get("tags") or ())])}
                groups[key] = {"resource": resource, "scopeSpans": [{"scope": {"name": scope}, "spans": []}]}
            groups[key]["scopeSpans"][0]["spans"].append(_span(span, tags))
        except _MALFORMED:
            context.skip()
        else:
            check_version(tags.get(FORMAT_KEY))
    return list(groups.values())


def _span(span: Json, tags: Json) -> Json:
    start_ns, length_ns = _whole(span["startTime"]) * 1000, _whole(span["duration"]) * 1000
    # Jaeger keeps microseconds, but a task's phases must still add up to its length.
    phases_ns = sum(_whole(tags.get(key) or 0) for key in _PHASE_KEYS)
    if phases_ns and abs(phases_ns - length_ns) <= 1000:
        length_ns = phases_ns
    references = span.get("references") or []
    parent = next(
        (each for each in references if each["refType"] == "CHILD_OF" and each["traceID"] == span["traceID"]), None
    )
    return _ids(span) | {
        "parentSpanId": parent and _ids(parent)["spanId"],
        "startTimeUnixNano": start_ns,
        "endTimeUnixNano": start_ns + length_ns,
        "traceState": tags.get("w3c.tracestate") or "",
        "attributes": _attributes([tag for tag in span.get("tags") or () if tag["key"] not in _FIELD_TAGS]),
        "events": [_event(log) for log in span.get("logs") or ()],
        "links": [_ids(each) for each in references if each is not parent],
        "status": {"message": tags.get("otel.status_description") or ""},
    }


def _whole(value: Any) -> int:
    if not 0 <= float(value) < 2**63:
        raise ValueError("not a time")
    return int(value)


def _ids(holder: Json) -> Json:
    """Jaeger leaves out leading zeros."""
    return {"traceId": holder["traceID"].zfill(32), "spanId": holder["spanID"].zfill(16)}


def _event(log: Json) -> Json:
    fields = log.get("fields") or ()
    return {
        "name": next((str(field["value"]) for field in fields if field["key"] == "event"), ""),
        "timeUnixNano": _whole(log["timestamp"]) * 1000,
        "attributes": _attributes([field for field in fields if field["key"] != "event"]),
    }


def _attributes(tags: list[Json]) -> list[Json]:
    return [
        {"key": tag["key"], "value": {_VALUE_KEYS.get(tag.get("type", ""), "stringValue"): tag.get("value")}}
        for tag in tags
    ]
