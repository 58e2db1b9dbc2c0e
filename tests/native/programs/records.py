"""Print the records, totals and token gaps of seeded spans, to compare the two paths: python records.py ROUNDS"""

import contextlib
import dataclasses
import gc
import itertools
import random
import sys
from array import array

from support import sanitizers

sanitizers.load_if_asked()

from gputrace import native
from gputrace.core.generations import generation_of
from gputrace.core.sites import Site
from gputrace.core.span import Span
from gputrace.core.values import Failure
from gputrace.core.worker import Worker
from gputrace.cuda.timeline import Times
from gputrace.pipeline.generations import GenerationSummary
from gputrace.pipeline.span_groups import by_kind_and_site, time_held
from gputrace.pipeline.to_record import make_records
from gputrace.schema.record import Record
from gputrace.schema.token_gaps import GAP_BOUNDS_NS, GapHistogram
from gputrace.schema.tracecontext import Identity

draw = random.Random(2)
KINDS = ["task"] * 8 + ["batch", "group", "request", "iteration", "step", "part", "remainder"]
STAMPS = ("enqueued_ns", "dequeued_ns", "started_ns", "completed_ns", "ended_ns")
OFFSET_NS, LONG_WAIT_NS, SLOW_NS = 1_790_000_000 * 10**9, 30, 70


def maybe(value, share=0.5):
    return value if draw.random() < share else None


def stamp():
    return draw.choice([0, *draw.sample(range(100), 8), 10**16])


def bits(count):
    return draw.getrandbits(draw.choice([count, count, count, 7]))


def times():
    return Times(stamp(), stamp(), stamp(), stamp(), draw.random() < 0.3, "cuda:0", "GPU-1", "7")


SITES = [Site(*(maybe(f"{name}{at}") for name in "mavfep")) for at in range(20)]
WORKERS = [Worker(at, maybe("pool")) for at in range(3)]


def add_details(span):
    span.detailed = True
    span.result = draw.choice(["ok", "failed", "cancelled"])
    span.failure = maybe(Failure("ValueError", draw.choice(["", "no"]), draw.choice(["", "a stack"])), 0.3)
    span.action_id, span.size, span.batch_size = maybe("id"), maybe(bits(63)), maybe(draw.randrange(4))
    span.queue_inferred, span.joined, span.step_number = maybe(True), maybe(True), maybe(7)
    span.marks = maybe([("mark", stamp()) for _ in range(draw.randrange(3))])
    span.links = tuple((bits(128), bits(64), "after") for _ in range(draw.randrange(3)))
    span.device, span.prefill, span.times_ns = maybe(times()), maybe((1, 5), 0.2), maybe({}, 0.1)
    if draw.random() < 0.2:
        summary = GenerationSummary(3, maybe(3), maybe(9), 4, "[]", [(1, 2, False)], 5, maybe(times()), {}, {}, [])
        generation_of(span).summary = maybe(summary, 0.8)


def new_span():
    span = Span(draw.choice(SITES))
    span.random_ids, span.kind = bits(64) << 128 | bits(128), draw.choice(KINDS)
    for name in STAMPS:
        setattr(span, name, maybe(stamp(), 0.6))
    span.parent = maybe(Identity(bits(128), bits(64), True, 0, "", draw.randrange(4)))
    span.worker, span.outermost = maybe(draw.choice(WORKERS), 0.8), draw.random() < 0.7
    span.executor = draw.choice([None, "", "MainThread", "größe", "half \ud800"])
    span.holds_executor = draw.choice([None, True, False])
    span.attributes = draw.choice([None, {}, {"rows": 3}])
    if draw.random() < 0.6:
        add_details(span)
    return span


def choices_of(spans):
    return [(span, maybe(2.0), draw.choice(["", "ot=th:8"]), maybe("slow")) for span in spans]


def show(rounds):
    blank = Record("", "", 0, 0)
    for _ in range(rounds):
        spans = [new_span() for _ in range(draw.randrange(30))]
        records, notable = make_records(choices_of(spans), {"pid": 1}, OFFSET_NS, LONG_WAIT_NS, SLOW_NS)
        for record in records:
            names = [field.name for field in dataclasses.fields(record)]
            print({name: value for name in names if (value := getattr(record, name)) is not getattr(blank, name)})
        print([(spans.index(span), record.span_id) for span, record in notable], [span.randomness for span in spans])
        for group in by_kind_and_site(spans):
            held_ns, workers = time_held(group)
            print([spans.index(span) for span in group], held_ns, sorted(worker.thread_id for worker in workers))


def gap_ns(usual_ns):
    """Some are on a bucket's edge, and some negative, as two threads may note their times out of order."""
    odd = [draw.choice(GAP_BOUNDS_NS) + draw.randrange(-1, 2), draw.randrange(-5, 1002), 2 ** draw.randrange(50)]
    return draw.choice([*odd, *[usual_ns, usual_ns + draw.randrange(usual_ns)] * 4])


def show_gaps(rounds):
    for _ in range(rounds):
        histogram, usual_ns = GapHistogram(), 10 ** draw.randrange(3, 9)
        for _ in range(3):
            gaps = [gap_ns(usual_ns) for _ in range(draw.choice([0, 1, 2, 5, 128]))]
            print(histogram.add(array("q", itertools.accumulate(gaps, initial=10**15))), histogram.to_text())


def attempt(spans):
    """Each of these may raise, and must do no worse."""
    for work in (by_kind_and_site, time_held, lambda _: make_records(choices_of(spans), {}, OFFSET_NS, 0, 0)):
        with contextlib.suppress(TypeError, OverflowError, AttributeError):
            work(spans)


def give_wrong_values():
    fields = (*STAMPS, *("site", "kind", "parent", "worker", "executor", "failure", "marks", "links", "device"))
    for name in (*fields, "batch_size"):
        for wrong in (None, 2**63 - 1, -(2**63), 2**200, 1.5, "text", (), (None,), [()], [(None,) * 9], (None,) * 9):
            add_details(span := new_span())
            setattr(span, name, wrong)
            attempt([span])
    attempt([None])
    for wrong in ([1, 2], b"12345678" * 2, array("d", [1, 2]), array("q", [2**63 - 1, -(2**63), 2**63 - 1] * 9)):
        with contextlib.suppress(TypeError, OverflowError):
            GapHistogram().add(wrong)


def interfere_in_mid_call():
    """A finaliser empties the spans that a call is reading."""
    spans = []

    def interfere(*_):
        while spans:
            span = spans.pop()
            span.site, span.parent, span.worker, span.executor = Site(*"mavfep"), None, None, None
            span.failure, span.marks, span.links, span.device = None, None, (), None

    for threshold in range(1, 40):
        spans += [new_span() for _ in range(20)]
        gc.collect(0)
        gc.callbacks.append(interfere)
        gc.set_threshold(threshold)
        attempt(spans)
        gc.set_threshold(700)
        gc.callbacks.remove(interfere)


show(int(sys.argv[1]))
show_gaps(int(sys.argv[1]))
if native.extension():
    give_wrong_values()
    interfere_in_mid_call()
