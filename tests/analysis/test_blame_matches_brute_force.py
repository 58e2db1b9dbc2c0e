"""The analysis against a reference that follows the definitions one nanosecond at a time."""

import math
import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from gputrace.analysis.report import analyse

from support.scenes import batch, on_stream, process, span

PROCESSES = (process(1), process(2), process(1, "node-b"))
PHASES = ("queue", "prepare", "exec", "gpu_wait", "gpu", "async")


def random_schedule(chance):
    """Crowded and coarse, so that intervals often nest, touch, tie and overlap."""
    records = []
    for _ in range(chance.choice((3, 12, 40, 130))):
        start, run = chance.randrange(30, 130), chance.choice((0, 1, 5, 10, 10, 40))
        fields = {
            "resource": chance.choice(PROCESSES[: chance.choice((1, 1, 3))]),
            "model": chance.choice(("a", "a", "a", "a", "b", None)),
            "executor": chance.choice(("w0", "w0", "w1", "w2", None)),
            "pool": chance.choice((None, None, "local", "shared@1")),
            "thread_id": chance.choice((1, 1, 2, None)),
            "result": chance.choice(("ok", "unknown")),
            "holds_executor": chance.choice((True, True, True, None, False)),
        }
        if chance.random() < 0.6:
            fields |= on_stream(chance.choice((0, 3, 25)), chance.choice((0, 4, 30)), run, chance.choice("778"))
            fields["tail"] += chance.choice((0, 0, 9))
        shape = chance.random()
        if shape < 0.2:
            whole, *members = batch([start - chance.randrange(30) for _ in range(3)], start, run, **fields)
            members[0].model = chance.choice(("a", "c"))
            for member in members[: chance.randrange(4)]:
                member.prepare_ns = chance.randint(0, member.queue_ns)
                member.queue_ns -= member.prepare_ns
            whole.model, whole.action = chance.choice(((None, None), ("mixed", None), (whole.model, whole.action)))
            made = [*members, whole][: chance.choice((3, 4))]
        elif shape < 0.3:
            made = [span(start, chance.randrange(40), **{key: fields[key] for key in ("model", "executor", "pool")})]
        else:
            queue, prepare = chance.choice((None, 0, 7, 28)), chance.choice((None, 2, 15))
            made = [span(start - (queue or 0) - (prepare or 0), queue, run, prepare_ns=prepare, **fields)]
        if records and chance.random() < 0.4:
            parent = chance.choice(records)
            made[0].trace_id, made[0].parent_span_id = parent.trace_id, parent.span_id
        records += made
    chance.shuffle(records)
    return records


def instants(start, length):
    return range(start, start + (length or 0))


def host_time(record):
    return instants(record.exec_start_ns, record.exec_ns)


def stream_time(record):
    return instants(record.exec_start_ns + (record.gpu_wait_ns or 0), record.gpu_ns)


def executor_of(record):
    return record.resource["host.name"], record.resource["process.pid"], record.executor


def stream_of(record):
    return *executor_of(record)[:2], record.device, record.stream


def pool_of(record):
    return record.pool and (record.pool if "@" in record.pool else (*executor_of(record)[:2], record.pool))


class Reference:
    def __init__(self, records):
        self.records = records
        self.by_id = {record.span_id: record for record in records}
        holding = [r for r in records if r.exec_ns and r.executor and r.holds_executor is not False]
        execs = self.merge(holding, executor_of, host_time)
        self.host = {key: own for key, own in execs.items() if not self.nested(key, execs)}
        self.stream = self.merge([r for r in records if r.gpu_ns], stream_of, stream_time)
        self.running = Counter((executor, instant) for executor, times in self.host for instant in times)
        self.holds = {key: range(self.held_from(key, execs), key[1].stop) for key in self.host}
        self.holding = defaultdict(Counter)
        for (executor, _), held in self.holds.items():
            self.holding[executor].update(held)

    @staticmethod
    def merge(records, lane, times):
        execs = {}
        for record in records:
            execs.setdefault((lane(record), times(record)), []).append(record)
        return execs

    def ancestors(self, record):
        parent = self.by_id.get(record.parent_span_id)
        return [parent, *self.ancestors(parent)] if parent else []

    @staticmethod
    def one_thread(a, b):
        return a.thread_id == b.thread_id and (a.thread_id or "unknown" not in (a.result, b.result))

    def nested(self, key, execs):
        lane, times = key
        return any(
            self.one_thread(inner, outer)
            or (None in (inner.thread_id, outer.thread_id) and outer in self.ancestors(inner))
            for (outer_lane, around), outers in execs.items()
            if outer_lane == lane and around != times and around.start <= times.start and times.stop <= around.stop
            for inner in execs[key]
            for outer in outers
        )

    def held_from(self, key, execs):
        """The earliest dequeue among an exec's tasks, but not before the earlier execs of its thread have ended."""
        lane, times = key
        earlier = [record for (on, _), own in execs.items() if on == lane for record in own]
        earlier = [r for r in earlier if (r.exec_start_ns, -r.exec_ns) < (times.start, -len(times))]
        starts = [
            max([r.start_ns + (r.queue_ns or 0), *(host_time(e).stop for e in earlier if self.one_thread(r, e))])
            for r in execs[key]
        ]
        return min(times.start, *starts)

    def workers(self, executors, instant, until):
        """Those that held something both by `instant`, and from then until the wait ended."""

        def most_at_once(executor, first, last):
            return max((n for at, n in self.holding[executor].items() if first <= at <= last), default=0)

        return sum(min(most_at_once(each, 0, instant), most_at_once(each, instant, until)) for each in executors)

    def names(self, own, lane, times):
        def rank(record):
            if record.kind == "batch":
                return 0 if record.model or record.action else 2
            parent = self.by_id.get(record.parent_span_id)
            return 3 if parent and (lane(parent), times(parent)) == (lane(record), times(record)) else 1

        return [(record.model, record.action) for record in own if rank(record) == min(map(rank, own))]

    def blame(self, task):
        blamed = Counter()

        def charge(own, lane, times, amount):
            for name in (names := self.names(own, lane, times)):
                blamed[name] += amount / len(names)

        peers = [r for r in self.records if pool_of(r) == pool_of(task)] if task.pool else [task]
        executors = {executor_of(peer) for peer in peers if peer.executor}
        wait = instants(task.start_ns, task.queue_ns)
        workers = {instant: self.workers(executors, instant, wait.stop) for instant in wait}
        for key, own in self.host.items():
            if key[0] in executors:
                charge(own, executor_of, host_time, sum(1 / workers[at] for at in self.holds[key] if at in wait))
        for instant in instants(task.exec_start_ns, task.gpu_wait_ns):
            if covering := [key for key in self.stream if key[0] == stream_of(task) and instant in key[1]]:
                outermost = min(covering, key=lambda key: (key[1].start, -key[1].stop))
                charge(self.stream[outermost], stream_of, stream_time, 1)
        return +blamed

    def tail(self, tasks):
        slowest = sorted(tasks, key=lambda task: (-task.total_ns, task.start_ns, task.span_id))
        spent, blamed, waited = Counter(), Counter(), 0
        for task in slowest[: math.ceil(len(tasks) / 100)]:
            spent.update(queue=task.queue_ns or 0, prepare=task.prepare_ns or 0, exec=task.exec_ns or 0)
            for instant in instants(task.end_ns - (task.async_ns or 0), task.async_ns):
                waiting = instant in instants(task.exec_start_ns, task.gpu_wait_ns)
                spent["gpu_wait" if waiting else "gpu" if instant in stream_time(task) else "async"] += 1
            blamed += self.blame(task)
            waited += (task.queue_ns or 0) + (task.gpu_wait_ns or 0)
        phase = max(PHASES, key=spent.__getitem__)
        return phase, spent[phase] / max(1, spent.total()), {name: time / waited for name, time in blamed.items()}


def charged(report, rows):
    table, found = report.blame.table, Counter()
    for charges in report.blame.charges(rows, np.ones(len(rows))):
        for row, blocked_ns in zip(charges.rows, charges.blocked_ns, strict=True):
            found[table.labels[table.label[row]]] += blocked_ns
    return found


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 160), marks=pytest.mark.full)])
def test_tails_blame_and_busy_time_follow_their_definitions(seeds):
    for seed in seeds:
        records = random_schedule(random.Random(seed))
        report, reference = analyse(records), Reference(records)

        for group in report.groups:
            tasks = [r for r in records if r.kind == "task" and (r.model, r.action) == group.label]
            phase, share, blocked_by = reference.tail(tasks)
            assert (group.count, group.tail.phase, group.tail.share) == (len(tasks), phase, pytest.approx(share)), seed
            assert {cause.label: cause.share for cause in group.tail.blocked_by} == pytest.approx(blocked_by), seed
            assert sum(blocked_by.values()) <= 1 + 1e-9
            expected = np.percentile([task.total_ns for task in tasks], [50, 95, 99])
            assert [group.total.p50, group.total.p95, group.total.p99] == pytest.approx(expected, abs=0.501)

        together = sum((reference.blame(records[row]) for row in report.rows), Counter())
        assert charged(report, report.rows) == pytest.approx(together), seed
        for row in report.rows[:10]:
            assert charged(report, np.array([row])) == pytest.approx(reference.blame(records[row])), seed

        for use in report.executors:
            key = use.executor.host, use.executor.pid, use.executor.name
            assert use.busy_ns == sum(executor == key for executor, _ in reference.running), seed
            assert use.workers == max([1, *(n for (executor, _), n in reference.running.items() if executor == key)])
        for use in report.devices:
            busy = {instant for (host, *_), times in reference.stream if host == use.device.host for instant in times}
            assert use.busy_ns == len(busy), seed
