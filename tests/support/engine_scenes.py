"""Recordings of an engine loop that run on a made-up clock, so that every figure is exact and no test sleeps."""

import itertools
from array import array
from collections import Counter
from dataclasses import dataclass, field

from gputrace.schema import causes, iteration_periods
from gputrace.schema.causes import Cause, prefill_name
from gputrace.schema.iteration_periods import Period
from gputrace.schema.record import Record
from gputrace.schema.token_gaps import GapHistogram

from support.scenes import EPOCH_NS, MS, span

_WORK = Cause("work", "llm/generate")
_DEVICE = {"device": "cuda:0", "device_uuid": "GPU-0", "stream": "7"}


@dataclass(eq=False)
class Request:
    record: Record
    hosted: bool
    periods: list = field(default_factory=list)
    last_token: int | None = None
    gaps: GapHistogram = field(default_factory=GapHistogram)
    times: Counter = field(default_factory=Counter)
    gap_times: Counter = field(default_factory=Counter)


class Engine:
    """Times count from the start of the recording. Every iteration gives each of its tasks a token."""

    def __init__(self, on_device=False):
        self.now, self.records, self._open, self._decoding, self._on_device = 0, [], [], [], on_device

    def arrive(self, prompt=8, hosted=False, **fields):
        """Start a generation. A `hosted` one runs its iterations inside its own exec, as its children."""
        fields = {"model": "llm", "action": "generate", "executor": "engine", "holds_executor": hosted} | fields
        record = span(self.now, 0, 0, size=prompt, iterations=0, output_tokens=0, **fields)
        self._open.append(Request(record, hosted))
        return self._open[-1]

    def step(self, tasks, time_ns=10 * MS, prefilling=(), prefill_ns=None):
        alone = len(prefilling) == len(tasks)
        prefill_ns = time_ns * alone if prefill_ns is None else prefill_ns
        fields = {"batch_size": len(tasks), "prefill_tasks": len(prefilling), "prefill_ns": prefill_ns}
        fields |= _DEVICE | {"gpu_wait_ns": 0, "gpu_ns": time_ns} if self._on_device else {}
        step = span(self.now, run=time_ns, kind="iteration", model="llm", action="step", executor="engine", **fields)
        if tasks[0].hosted:
            step.trace_id, step.parent_span_id = tasks[0].record.trace_id, tasks[0].record.span_id
        prefill = Cause("prefill", prefill_name("llm", prefilling[0].record.size if prefilling else None))
        for task in self._open:
            times = Counter({_WORK if task in tasks else Cause("queue", "llm/step"): time_ns - prefill_ns})
            times[_WORK if task in prefilling else prefill] += prefill_ns
            task.times.update(times)
            task.gap_times.update(times)
        for task in tasks:
            self._take_part(task, time_ns, alone, len(tasks))
        self._decoding = self._decoding if alone else list(tasks)
        self.now += time_ns
        self.records.append(step)
        return step

    def _take_part(self, task, time_ns, alone, batch_size):
        record, offset_ns = task.record, EPOCH_NS + self.now - task.record.start_ns
        if not alone and task in self._decoding and not task.periods[-1].only_prefill:
            task.periods[-1] = task.periods[-1]._replace(last_ns=offset_ns)
        else:
            task.periods.append(Period(offset_ns, offset_ns, alone))
        if task.last_token is None:
            record.queue_ns, record.first_token_ns = offset_ns, offset_ns + time_ns
        else:
            gap = GapHistogram()  # alone in one, it is long, and so has causes of its own
            [long] = gap.add(array("q", [task.last_token, self.now + time_ns]))
            task.gaps.merge(gap)
            task.gaps.explain(long, +task.gap_times)
            record.token_gap_max_ns = max(record.token_gap_max_ns or 0, self.now + time_ns - task.last_token)
        task.last_token, task.gap_times = self.now + time_ns, Counter()
        record.iterations += 1
        record.output_tokens += 1
        if self._on_device:
            record.device, record.device_uuid, record.stream = _DEVICE.values()
            record.gpu_share_ns = (record.gpu_share_ns or 0) + time_ns // batch_size

    def prefill(self, task, time_ns=10 * MS):
        return self.step([task], time_ns, prefilling=[task])

    def decode(self, tasks, count, time_ns=10 * MS):
        return [self.step(tasks, time_ns) for _ in range(count)]

    def complete(self, *tasks):
        for task in tasks:
            record = task.record
            record.end_ns = EPOCH_NS + self.now
            record.exec_ns = record.total_ns - record.queue_ns
            record.token_gaps, record.causes = task.gaps.to_text(), causes.to_text(task.times)
            record.iteration_periods = iteration_periods.to_text(task.periods)
            self._open.remove(task)
            self.records.append(record)


def stalled(tokens=60, on_device=False, **fields):
    """One generation of `tokens`, which sits out 5 iterations and waits 600 ms for a prompt of 6,000 tokens.

    Returns the records, that generation's, and the long prompt's.
    """
    engine = Engine(on_device)
    victim, other = engine.arrive(**fields), engine.arrive(attributes={"tenant": "b"})
    engine.prefill(other)
    engine.prefill(victim, 20 * MS)
    engine.decode([victim, other], 20)
    engine.decode([other], 5)
    engine.decode([victim, other], 10)
    engine.prefill(long := engine.arrive(6000, attributes={"tenant": "b"}), 600 * MS)
    engine.decode([victim, other, long], 9)
    engine.complete(other, long)
    engine.decode([victim], tokens - 40)
    engine.complete(victim)
    return engine.records, victim.record, long.record


def waves(count, batch_size, tokens, times_ns):
    """`count` batches, one after another, whose iterations take the times that `times_ns` yields."""
    engine = Engine()
    for _ in range(count):
        tasks = [engine.arrive() for _ in range(batch_size)]
        for at, time_ns in enumerate(itertools.islice(times_ns, tokens)):
            engine.step(tasks, time_ns, prefilling=() if at else tasks)
        engine.complete(*tasks)
    return engine.records
