"""Print the device times that come of random marks and readings, with no driver: python timelines.py STEPS"""

import random
import sys

from support import sanitizers

sanitizers.load_if_asked()

from gputrace.cuda.clock import Clock
from gputrace.cuda.driver import NOT_READY
from gputrace.cuda.events import EventPool
from gputrace.cuda.timeline import Interval, Timeline

chosen = random.Random(19)
pool = EventPool(None, None, 1, 1)
clock = Clock(None, None, pool, 1, 1)
timeline = Timeline(pool, clock, 5, False, ("cuda:0", "GPU-0", "5"))
now_ns, positions, unended = 10**12, {}, []


def new_event():
    """The device runs it a little later or much later, on a clock that drifts, and not always in the marks' order."""
    positions[event := 1000 + len(positions)] = int(now_ns * 1.0002) + chosen.choice([0, 9000, -60_000, 4 * 10**6])
    return event


clock.adopt(new_event())
for _ in range(int(sys.argv[1])):
    now_ns += chosen.choice([100, 10**4, 10**4, 10**6, 3 * 10**8])
    action = chosen.random()
    if action < 0.35 or not unended:
        interval = Interval(chosen.choice([1, 1, 2]), new_event() * (action > 0.03), now_ns, chosen.randrange(4))
        interval.lead_ns = chosen.choice([0, 500])
        unended.append(interval)
        if interval.start:
            timeline.mark_start(interval)
    elif action < 0.75:
        timeline.mark_end(interval := unended.pop(chosen.choice([0, -1])))
        interval.end, interval.end_recorded_ns = new_event(), now_ns
    elif action < 0.8:
        timeline.drop(unended.pop())
    else:
        pairs, finished = timeline.next_pairs(), []
        elapsed = [positions[event] - positions[since] for event, since in zip(pairs[::2], pairs[1::2], strict=True)]
        ready = chosen.choice([len(elapsed), chosen.randrange(len(elapsed) + 1)])
        has_more = timeline.take((NOT_READY * (ready < len(elapsed)), now_ns, elapsed[:ready]), finished)
        print(pairs, has_more, timeline.pending, [times for _, times in finished], pool._free, clock._fixed_until_ns)
        pool._free.clear()
