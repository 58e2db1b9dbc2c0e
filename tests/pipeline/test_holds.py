"""Blame follows its rule, however many holds are indexed together."""

import random
from collections import Counter

import pytest

from gputrace.core.sites import Site
from gputrace.core.span import Span
from gputrace.core.worker import Worker
from gputrace.cuda.timeline import Times
from gputrace.pipeline.blame import Window


def overlapping_spans(draw):
    """Execs of a few workers, pools and streams, of which some come late."""
    sites = [Site(model, None, None, None, draw.choice([None, "named"]), draw.choice([None, "p"])) for model in "abc"]
    workers = [Worker(number, draw.choice([None, "p"])) for number in range(draw.randint(1, 3))]
    spans, now_ns = [], 1000
    for _ in range(40):
        spans.append(span := Span(draw.choice(sites)))
        span.worker, span.outermost = draw.choice(workers), True
        span.executor = span.site.executor or f"thread {span.worker.thread_id}"
        now_ns += draw.randint(0, 20)
        span.started_ns = started_ns = now_ns - draw.choice([0, 0, 0, 0, draw.randint(0, 100)])
        span.enqueued_ns, span.completed_ns = started_ns - draw.randint(20, 200), started_ns + draw.randint(0, 30)
        span.dequeued_ns = draw.choice([None, started_ns - draw.randint(0, 20)])
        at_ns, length_ns = started_ns + draw.randint(-2, 40), draw.randint(0, 30)
        span.device = Times(at_ns, at_ns + length_ns, length_ns, length_ns, False, "cuda:0", "GPU-1", draw.choice("01"))
    return spans


@pytest.mark.parametrize("seed", range(3))
def test_holds_give_the_same_blame_one_by_one_and_all_at_once(seed):
    draw = random.Random(seed)
    for _ in range(15):
        spans, one_by_one, at_once = overlapping_spans(draw), Window(), Window()
        for span in spans:
            one_by_one.add([span], [])
            one_by_one.blocked_ns(span)
        at_once.add(spans, [])
        blamed = [at_once.blocked_ns(span) for span in spans]
        assert any(blamed)
        for span, blocked_ns in zip(spans, blamed, strict=True):
            assert one_by_one.blocked_ns(span) == pytest.approx(blocked_ns)


def test_where_work_on_a_stream_overlaps_the_first_to_begin_holds_it():
    draw, sites, spans = random.Random(0), [Site(model, *[None] * 5) for model in "abc"], []
    for start_ns in range(1000, 1300, 10):
        spans.append(span := Span(draw.choice(sites)))
        span.started_ns, length_ns = start_ns - draw.randint(0, 100), draw.randint(0, 40)
        span.device = Times(start_ns, start_ns + length_ns, length_ns, length_ns, False, "cuda:0", "GPU-1", "0")
    holder = {at: span for span in reversed(spans) for at in range(span.device.start_ns, span.device.end_ns)}
    window = Window()
    window.add(spans, [])
    for span in spans:
        held = Counter(holder[at].site.label for at in range(span.started_ns, span.device.start_ns) if at in holder)
        assert +Counter(window.blocked_ns(span)) == held
