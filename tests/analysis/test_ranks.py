"""A row for each rank, and the one that the others wait for."""

import pytest

from support.job_scenes import host_range, job, kernel, late, loop
from support.scenes import MS


def stragglers(found):
    return [finding["rank"] for finding in found["findings"] if finding["kind"] == "straggler"]


@pytest.mark.parametrize("wait_in", ["collective", "backward", "forward"])
def test_the_late_rank_is_named_with_its_line_though_clocks_disagree(report, wait_in):
    found = report(list(job(10, late(9), wait_in, skew=-60_000)), "--json")
    (finding,) = found["findings"]
    assert (finding["kind"], finding["rank"]) == ("straggler", 9)
    assert "in its own code, at train.py:12 in augment" in finding["text"]
    assert ("inferred" in finding["text"]) == (wait_in != "collective")
    assert [(rank["rank"], rank["steps"]) for rank in found["ranks"]] == [(n, 20) for n in range(10)]


def test_a_rank_has_its_own_figures(report):
    victim, culprit = report(list(job(2, late(1, jitter=0))), "--json")["ranks"]
    assert (victim["step_ns"]["p50"], victim["collective_ns"], culprit["collective_ns"]) == (51 * MS, 420 * MS, 20 * MS)
    assert (victim["causes"][0]["kind"], victim["device_busy_ns"]) == ("collective", None)
    victim, culprit = report(list(job(2, late(1, jitter=0), "backward")), "--json")["ranks"]
    assert (victim["device_busy_share"], culprit["device_busy_ns"]) == (1, 620 * MS)


def independent():
    """Two ranks that never meet, of which one has less to do."""
    work = [({"forward": 5, "backward": n}, {"forward": (0, 5), "backward": (5, n)}) for n in (10, 30)]
    return [record for rank, each in enumerate(work) for record in loop(*each, rank=rank)]


def waiting_after_backward():
    """The rank with less to do waits on its stream, in a collective that is not traced."""
    host = {"forward": 1, "backward": 1, "device": 38}
    device = [{"forward": (0, 5), "backward": (5, n)} for n in (10, 35)]
    return [record for rank in (0, 1) for record in loop(host, device[rank], rank=rank)]


BALANCED = {
    "equal ranks": lambda: job(4, late(None)),
    "noise": lambda: job(2, late(None, jitter=40)),
    "noise among many": lambda: job(32, late(None, jitter=40), steps=8),
    "ranks that are late in turn": lambda: job(2, lambda rank, number: 30 * (rank == number % 2)),
    "a late start": lambda: job(2, lambda rank, number: 5000 * (rank == number == 1)),
    "one hiccup": lambda: job(2, lambda rank, number: 500 * (rank == 1 and number == 9)),
    "one early rank": lambda: job(4, lambda rank, number: 20 * (rank > 0)),
    "a victim with short passes": waiting_after_backward,
    "ranks that never meet": independent,
}


@pytest.mark.parametrize("case", BALANCED)
def test_no_rank_is_blamed_without_proof(report, case):
    assert stragglers(report(list(BALANCED[case]()), "--json")) == []


def test_a_rank_that_saves_now_and_then_is_a_straggler(says):
    text = says(list(job(2, lambda rank, number: 100 * (rank == 0 and number % 5 == 0), cause="checkpoint")))
    assert "Rank 0 is the straggler" in text
    assert "saving checkpoints. Try: on rank 0, save less often" in text


def test_ranks_that_sampled_different_steps_are_compared_as_a_sample(report):
    records = list(job(2, late(1), steps=40, weight=2.0))
    kept = {
        each.trace_id
        for each in records
        if (each.step_number or -1) % 2 == each.resource["gputrace.rank"] and each.kind == "step"
    }
    (finding,) = report([each for each in records if each.trace_id in kept], "--json")["findings"]
    assert (finding["rank"], "sampled steps" in finding["text"]) == (1, True)


def test_the_report_on_many_ranks_is_one_screen(report, tmp_path):
    records = list(job(64, lambda rank, _: 20 * (rank in (40, 41)) + (rank == 41), "backward", steps=6, cause="data"))
    text = report(records, "--html", tmp_path / "page.html")
    assert len(text.splitlines()) <= 40
    assert "41 (late)" in text
    assert "Rank 40 is nearly as late. Try: on rank 41, " in " ".join(text.split())
    assert all(words in (tmp_path / "page.html").read_text() for words in ("41 (late)", "<b>Try:</b> on rank 41"))


@pytest.mark.parametrize(("delay", "expected"), [(20, [2]), (0, [])])
def test_the_rank_with_the_shortest_collective_kernels_is_the_late_one(report, says, delay, expected):
    records = []
    for rank, own in enumerate((0, 0, delay)):
        for at in range(0, 10 * (12 + delay), 12 + delay):
            records += [host_range(at + 10, own, "data", rank), kernel(at, 10, rank=rank)]
            records.append(kernel(at + 10 + own, 2 + delay - own, "collective", "nccl", stream="8", rank=rank))
    found = report(records, "--json")
    assert stragglers(found) == expected
    assert [rank["collective_ns"] // MS for rank in found["ranks"]] == [20 + 10 * delay, 20 + 10 * delay, 20]
    assert ("200 ms more than they do waiting for data" if delay else "Nothing stands out") in says(records)
