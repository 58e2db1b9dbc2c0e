"""Trace files laid out as Triton writes them, from made-up requests."""

import json

US = 1000


def stamp(number, name, time_ns):
    return f'{{"id":{number},"timestamps":[{{"name":"{name}","ns":{time_ns}}}]}}'


def model(number, name, request_id=None, parent=None, version=1):
    """Triton escapes nothing."""
    more = (f',"request_id":"{request_id}"' if request_id else "") + (f',"parent_id":{parent}' if parent else "")
    return f'{{"id":{number},"model_name":"{name}","model_version":{version}{more}}}'


def tensor(number, data):
    return (
        f'{{"id":{number},"activity":"TENSOR_QUEUE_INPUT",'
        f'"tensor":{{"name":"X","data":"{data}","shape":"1,4","dtype":"BYTES"}}}}'
    )


def times(at_ns, queue_ns=100 * US, exec_ns=500 * US, *, http=True, ran=True, ended=True):
    """The stamps of a request that is queued at `at_ns`."""
    began, done = at_ns + queue_ns, at_ns + queue_ns + exec_ns
    found = {"HTTP_RECV_START": at_ns - 30 * US, "HTTP_RECV_END": at_ns - 20 * US} if http else {}
    found |= {"REQUEST_START": at_ns - 5 * US, "QUEUE_START": at_ns}
    if ran:
        found |= {"COMPUTE_START": began, "COMPUTE_INPUT_END": began + 10 * US}
        found |= {"COMPUTE_OUTPUT_START": done - 20 * US, "COMPUTE_END": done}
    if ended:
        found |= {"REQUEST_END": done + 2 * US}
        found |= {"HTTP_SEND_START": done + 3 * US, "HTTP_SEND_END": done + 10 * US} if http else {}
    return found


def request(number, at_ns=None, name="net", *, request_id=None, parent=None, payload=None, **timing):
    """Its fragments. By default each request has a millisecond to itself."""
    at_ns = 10**9 + number * 10**6 if at_ns is None else at_ns
    fragments = [stamp(number, *item) for item in times(at_ns, **{"http": not parent} | timing).items()]
    fragments.insert(0 if parent else 2, model(number, name, request_id, parent))
    if payload is not None:
        fragments.insert(5, tensor(number, payload))
    return fragments


def pipeline(number, at_ns=None):
    """An ensemble of two steps, which take the next two ids and are written before it."""
    at_ns = 10**9 + number * 10**6 if at_ns is None else at_ns
    return [
        *request(number + 2, at_ns + 700 * US, "post", parent=number),
        *request(number + 1, at_ns + 10 * US, "pre", parent=number),
        *request(number, at_ns, "pipeline", ran=False, exec_ns=1300 * US),
    ]


def trace(*requests, closed=True):
    return "[" + ",".join(fragment for fragments in requests for fragment in fragments) + "]" * closed


def numbered(first, last, **options):
    """A file of requests whose request ids are their numbers."""
    return trace(*(request(number, request_id=number) for number in range(first, last + 1)), **options)


def otel_spans(number, at_ns, name="net", *, parent="", trace_number=None, **timing):
    """A request in OpenTelemetry mode: `compute`, the model's span and, unless it is a step, `InferRequest`."""
    stamps = times(at_ns, **timing)

    def span(title, place, parent_id, prefixes, **labels):
        events = [{"name": key, "timeUnixNano": str(ns)} for key, ns in stamps.items() if key.startswith(prefixes)]
        attributes = [{"key": f"triton.{key}", "value": {"stringValue": str(value)}} for key, value in labels.items()]
        ids = {"traceId": f"{trace_number or number:032x}", "spanId": f"{number:015x}{place}"}
        return [ids | {"parentSpanId": parent_id, "name": title, "events": events, "attributes": attributes}] * bool(
            events
        )

    front = f"{number:015x}1"
    step = bool(trace_number)
    return [
        *span("compute", 3, f"{number:015x}2", "COMPUTE"),
        *span(name, 2, parent if step else front, ("REQUEST", "QUEUE"), model_name=name, model_version=1),
        *([] if step else span("InferRequest", 1, parent, "HTTP")),
    ]


def otel_line(spans):
    return (
        json.dumps({"resourceSpans": [{"scopeSpans": [{"scope": {"name": "triton-server"}, "spans": spans}]}]}) + "\n"
    )
