"""Compare the extension's encoders with Python's on seeded records: python encoders.py ROUNDS"""

import contextlib
import dataclasses
import gc
import itertools
import os
import random
import signal
import sys
import time
import types
import weakref

from support import sanitizers

sanitizers.load_if_asked()

from gputrace.exporters.encoding.document import Documents
from gputrace.exporters.encoding.otlp_json import JsonSpans
from gputrace.exporters.encoding.otlp_protobuf import ProtobufSpans
from gputrace.exporters.encoding.span_parts import PHASE_MASKS
from gputrace.schema.attributes import ATTRIBUTES
from gputrace.schema.record import Link, Mark, Record

draw = random.Random(1)
RESOURCES = [{"service.name": "api", "process.pid": 7}, {"service.name": 'é"\n', "zones": ("a", "b")}]
CHARACTERS = 'abc [],=/"\\\0\b\f\n\r\t\x1f\x7f\x80é\u07ff\u0800\u2028模\uffff\U00010000😀\U0010ffff'
FLOATS = [0.0, -0.0, 1.0, 0.1, 1e16, 1e-7, 5e-324, 1.7976931348623157e308]


def text():
    return "".join(draw.choices(CHARACTERS, k=draw.choice([0, 1, 3, 8, 8, 8, 8, 40]))) + "x" * draw.choice(
        [0] * 40 + [100, 127, 128, 16_384]
    )


def integer(bits=63):
    edge = draw.choice([1, 1, -1]) * 2 ** draw.randrange(bits + 1) + draw.choice([-1, 0, draw.randrange(1000)])
    return max(-(2**63), min(edge, 2**63 - 1))


def number():
    return draw.choice([*FLOATS, draw.random() * 10 ** draw.randrange(-30, 30)])


def flag():
    return draw.random() < 0.5


def some(make, most=3):
    return tuple(make() for _ in range(draw.randrange(most + 1)))


def value():
    make = draw.choice([text, integer, number, flag])
    return some(make) if draw.random() < 0.3 else make()


def span_id():
    """Some are those that would give a phase the id 0."""
    mask = draw.choice([*PHASE_MASKS.values(), *[draw.getrandbits(64)] * 20])
    return mask.to_bytes(8, "little").hex()


def time_ns():
    return draw.choice([2**60, 1_790_000_000 * 10**9]) + draw.choice([0, 1, 999_999_999, draw.getrandbits(34)])


def record():
    makers, share = {str: text, int: integer, float: number, bool: flag}, draw.choice([0.03, 0.2, 0.9])
    fields = {row.field: makers[row.type]() for row in ATTRIBUTES if draw.random() < share}
    fields |= {f"{name}_ns": integer(40) if flag() else None for name in PHASE_MASKS}
    fields |= {name: text() for name in ("error_message", "error_stack") if draw.random() < share / 2}
    fields |= {
        "kind": draw.choice(["task", "task", "batch", "request"]),
        "result": draw.choice([*["ok"] * 5, "failed"]),
    }
    return Record(
        *(draw.randbytes(16).hex(), span_id(), time_ns(), time_ns(), draw.choice(RESOURCES)),
        parent_span_id=span_id() if flag() else None,
        trace_state=draw.choice(["", "ot=th:c"]),
        random_trace_id=draw.choice([None, True]),
        attributes=dict(some(lambda: (text(), value()))),
        marks=some(lambda: Mark(text(), time_ns()), 2),
        links=some(lambda: Link(draw.randbytes(16).hex(), span_id(), draw.choice(["batch", "after"])), 2),
        **fields,
    )


def encoders(phase_spans):
    bulk = Documents(phase_spans=phase_spans, for_bulk=True)
    return [bulk, *(kind(phase_spans=phase_spans) for kind in (ProtobufSpans, JsonSpans, Documents))]


def outcome(encode, records):
    try:
        return encode(records)
    except Exception:
        return "an error"


def check_records_that_keep_their_promise(rounds):
    everyone = encoders(False) + encoders(True)
    for _ in range(rounds):
        records = some(record, 6)
        records += tuple(dataclasses.replace(each, span_id=span_id()) for each in records[:2])  # with the same labels
        for encoder in everyone:
            assert encoder.native.encode(records, encoder.phase_spans) == encoder.fill(records), (encoder, records)


def check_records_that_do_not():
    """Whatever a field holds, the result is the reference's."""
    odd = [None, True, -1, 2**63 - 1, -(2**63), 2**64, float("nan"), "", "\ud800", "G" * 16, b"x", [], (1,), ((),)]
    odd += [
        {1: 2},
        {"a": None},
        {"a": ((1,),)},
        {"thread.id": 1, "user.thread.id": 2},
        types.MappingProxyType({"a": 1}),
    ]
    plain = Record("1" * 32, "2" * 16, 10, 20, queue_ns=1, exec_ns=9, gpu_ns=3, attributes={"a": 1})
    names = "trace_id span_id parent_span_id start_ns end_ns resource kind model queue_ns gpu_ns size causes"
    for encoder in encoders(True):
        for name, wrong in itertools.product([*names.split(), "attributes", "marks", "links", "error_stack"], odd):
            records = [plain, dataclasses.replace(plain, **{name: wrong})]
            assert outcome(encoder.spans, records) == outcome(encoder.fill, records), (encoder, name, wrong)
        assert encoder.native.encode([plain, object()], True) is None


def check_finalisers_in_mid_call(encoder):
    """They encode too, and empty the records and the list that the call is reading."""
    records = []

    def interfere(*_):
        assert encoder.spans([Record("1" * 32, "2" * 16, 10, 20)])
        while records:
            each = records.pop()
            each.attributes.clear()
            each.attributes, each.marks, each.links, each.model, each.span_id = {}, (), (), text(), span_id()

    for threshold in range(1, 60, 2):
        records += [record() for _ in range(3)]
        gc.collect(0)
        gc.callbacks.append(interfere)
        gc.set_threshold(threshold)
        outcome(encoder.spans, records)
        gc.set_threshold(700)
        gc.callbacks.remove(interfere)
        records.clear()


def check_signals_and_forks_in_mid_call(kind):
    """A handler runs wherever the extension calls Python, which with a new encoder is often."""
    records = [record() for _ in range(6)]
    expected, parent, children = kind(phase_spans=True).fill(records), os.getpid(), []
    for delay_s in (0.00002, 0.0001, 0.0005):
        encoder = kind(phase_spans=True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay_s)
            encoder.spans(records)
            for _ in range(6000):  # a signal that comes just before a sleep does not cut it short
                time.sleep(0.01)
        assert encoder.native.encode(records, True) == expected
    signal.signal(signal.SIGALRM, lambda *_: children.append(os.fork()))
    encoder = kind(phase_spans=True)
    signal.setitimer(signal.ITIMER_REAL, 0.0001)
    is_same = encoder.native.encode(records, True) == expected
    while not children:
        time.sleep(0.001)
    if os.getpid() != parent:
        os._exit(not is_same)
    assert is_same and os.waitpid(children[0], 0)[1] == 0


def check_that_an_encoder_is_freed():
    references = [weakref.ref(each.templates) for each in encoders(True) if each.spans([record()])]
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


check_records_that_keep_their_promise(int(sys.argv[1]))
check_records_that_do_not()
for each in encoders(True):
    check_finalisers_in_mid_call(each)
for each in (ProtobufSpans, JsonSpans, Documents):
    check_signals_and_forks_in_mid_call(each)
check_that_an_encoder_is_freed()
print("checked")
