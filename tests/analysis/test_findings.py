"""Each finding appears where the data proves it, and stays away from a schedule that only looks alike."""

import pytest

from support.scenes import MS, US, batch, on_stream, span


def backlog(**fields):
    return [span(n * MS, n * MS, 2 * MS, **fields) for n in range(50)]


def steady(work=lambda n: MS, size=lambda n: None):
    return [span(n * 200 * MS, 0, work(n), size=size(n)) for n in range(50)]


def starved(gpu):
    return [span(0, n * 10 * MS, 5 * MS, **on_stream(0, gpu, 5 * MS)) for n in range(20)]


def engine_loop():
    """Steps of 10 ms without a pause. Every third is a request's first, and ten of those wait behind a slow one."""
    waits = [None if n % 3 else 300 * MS if 90 <= n < 120 else 5 * MS for n in range(300)]
    return [span(n * 10 * MS - (wait or 0), wait, 10 * MS) for n, wait in enumerate(waits, 1)]


def batches(size, queued):
    starts = [n * 10 * MS for n in range(1, 30)]
    return [record for at in starts for record in batch([0 if queued else at - US] * size, at, MS)]


CASES = {
    "a backlog on a busy worker": (backlog, {"saturated_executor"}),
    "a busy worker that nobody waits for": (lambda: [span(n * MS, US, MS - US) for n in range(50)], set()),
    "an engine that is always busy, and takes a request within a step": (engine_loop, set()),
    "a backlog in a pool whose other worker has gone": (
        lambda: [span(0, 0, MS, executor="gone", pool="p"), *backlog(pool="p")],
        {"saturated_executor"},
    ),
    "a backlog in a pool whose other worker idles": (
        lambda: [*(span(at, 0, MS, executor="idle", pool="p") for at in (0, 99 * MS)), *backlog(pool="p")],
        set(),
    ),
    "a backlog behind prepare": (
        lambda: [span(n * MS, n * MS, MS, prepare_ns=MS) for n in range(50)],
        {"saturated_executor"},
    ),
    "a sample of a backlog": (lambda: backlog(weight=2.0), set()),
    "a slow first call": (lambda: steady(lambda n: MS if n else 90 * MS), {"slow_first_call"}),
    "a slow later call": (lambda: steady(lambda n: 90 * MS if n == 5 else MS), set()),
    "a first call among other slow ones": (lambda: steady(lambda n: MS if n % 10 else 90 * MS), set()),
    "large sizes": (
        lambda: steady(lambda n: MS if n % 10 else 90 * MS, lambda n: 9 if n % 10 else 900),
        {"large_size"},
    ),
    "large sizes that are quick": (lambda: steady(lambda n: 90 * MS if n == 5 else MS, lambda n: 9 + n % 2), set()),
    "a wait behind a slow call": (
        lambda: [*steady(lambda n: 90 * MS if n == 5 else MS), span(1010 * MS, 80 * MS, MS)],
        {"head_of_line"},
    ),
    "a wait beside a slow call": (
        lambda: [*steady(lambda n: 90 * MS if n == 5 else MS), span(1010 * MS, 80 * MS, MS, executor="other")],
        set(),
    ),
    "a starved stream": (lambda: starved(MS), {"idle_stream"}),
    "a fed stream": (lambda: starved(9 * MS), set()),
    "batches of one under a backlog": (lambda: batches(1, queued=True), {"batches_of_one"}),
    "batches of one with nothing queued": (lambda: batches(1, queued=False), set()),
    "full batches": (lambda: batches(4, queued=True), set()),
}


@pytest.mark.parametrize("case", CASES)
def test_findings_need_proof(report, case):
    make, expected = CASES[case]
    assert {finding["kind"] for finding in report(make(), "--json")["findings"]} == expected


def test_a_finding_gives_its_figures(says):
    assert "worker is saturated: it was busy 100% of the time, and tasks queued 25.0 ms on average" in says(backlog())


def test_the_costliest_finding_comes_first(report):
    def cold(model, first_ms, usual_ms):
        times = [first_ms, *[usual_ms] * 49]
        return [span(n * 900 * MS, 0, took * MS, model=model, executor=model) for n, took in enumerate(times)]

    records = [*cold("a", 90, 1), *cold("b", 800, 1), *cold("heavy", 400, 50)]
    assert [each["text"].split()[4] for each in report(records, "--json")["findings"]] == [
        "b/infer",
        "heavy/infer",
        "a/infer",
    ]
