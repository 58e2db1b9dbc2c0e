"""`gputrace diff` fails on a real slowdown, and only then."""

import random

import pytest

from support.scenes import MS, batch, on_stream, span


def run_of(seed, scale=1.0, count=300, spread=0.1, queue=MS, drift=0.0, **fields):
    """With `drift`, the machine's speed takes a new value every 40 tasks, and the run has an offset as large."""
    chance = random.Random(seed)
    offset, records = chance.lognormvariate(0, drift), []
    for n in range(count):
        if n % 40 == 0:
            speed = offset * chance.lognormvariate(0, drift)
        records.append(
            span(n * 20 * MS, queue, int(2 * MS * scale * speed * chance.lognormvariate(0, spread)), **fields)
        )
    return records


@pytest.fixture
def fires(diff):
    return lambda before, after: diff(before, after, "--json", "--fail-over", "10%", status=None)["regression"]


@pytest.mark.parametrize("noise", [{}, {"count": 25, "spread": 0.5}, {"drift": 0.1}])
def test_identical_runs_rarely_fire(fires, noise):
    assert sum(fires(run_of(seed, **noise), run_of(-seed, **noise)) for seed in range(1, 21)) <= 1


@pytest.mark.parametrize("noise", [{}, {"count": 30, "spread": 0.05}, {"drift": 0.03}])
def test_a_slowdown_of_30_percent_is_caught_every_time(fires, noise):
    assert all(fires(run_of(seed, **noise), run_of(-seed, 1.3, **noise)) for seed in range(1, 21))


def test_a_warm_up_does_not_hide_a_slowdown(fires):
    before, after = run_of(1), run_of(2, 1.3)
    for record in (*before[:35], *after[:35]):
        record.end_ns += 19 * record.exec_ns
        record.exec_ns *= 20
    assert fires(before, after)


def test_the_lowest_decile_sees_through_a_busy_neighbour(diff):
    before, after = run_of(1, spread=0.01), run_of(2, 1.3, spread=0.01)
    chance = random.Random(0)
    for record in (*before, *after):
        record.exec_ns += chance.choice((0, chance.randrange(40 * MS)))
    assert "Noise could hide" in diff(before, after)
    assert "exec.p10 went from" in diff(before, after, "--gate", "exec.p10", status=1)


def test_the_members_of_a_batch_are_one_measurement(fires):
    assert not fires(batch([0] * 200, 0, MS), batch([0] * 200, 0, 2 * MS))


def test_a_regression_is_named_with_its_interval(diff):
    before, after = run_of(1), run_of(2, 1.3)
    assert "Regression: embed/infer exec.p50 went from 2.0" in diff(before, after, status=1)
    result = diff(before, after, "--json", status=1)
    (change,) = (change for change in result["groups"][0]["changes"] if change["regression"])
    assert change["metric"] == "exec.p50"
    assert 0.2 < change["low"] < 0.3 < change["high"] < 0.4
    assert "No regression" in diff(before, after, "--fail-over", "50%")
    assert "faster" in diff(after, before)


def test_device_time_is_gated(diff):
    before, after = (run_of(1, count=20, **on_stream(0, gpu, MS)) for gpu in (5 * MS, 7 * MS))
    assert "gpu.p50 went from 5.00 ms to 7.00 ms (+40%)" in diff(before, after, status=1)


def test_latency_fails_only_when_it_is_chosen(diff):
    before, after = run_of(1), run_of(2, queue=9 * MS)
    assert "slower" in diff(before, after)
    for gate in ("total.p99", "exec,queue", "total.mean"):
        assert "Regression" in diff(before, after, "--gate", gate, status=1)


def test_groups_that_appear_vanish_or_are_too_small_are_listed(diff):
    before = [*run_of(1, count=3), *run_of(1, count=9, model="old")]
    after = [*run_of(2, 5, count=3), *run_of(1, count=8, model="new")]
    text = diff(before, after)
    for line in ("New: new/infer (8 tasks).", "Gone: old/infer (9 tasks).", "too few measurements: embed/infer"):
        assert line in text
    assert "No regression" not in text
    assert [group["model"] for group in diff(before, after, "--json", "--model", "new")["added"]] == ["new"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--fail-over", "10"], "Write 10%"),
        (["--fail-over", "nan%"], "a share such as"),
        (["--gate", "exec.p42"], "p50, p95, p99, mean"),
        (["--model", "embd"], "No task has the model embd"),
    ],
)
def test_a_wrong_flag_is_not_mistaken_for_a_pass(diff, flags, cause):
    assert cause in diff(run_of(1, count=1), run_of(2, count=1), *flags, status=2)
