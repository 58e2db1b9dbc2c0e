"""Requests and outermost groups, and the causes of their time."""

import itertools
import random
from collections import Counter

import pytest

import gputrace
from gputrace.schema.causes import UNKNOWN, Cause, to_text

from support.saving import save
from support.scenes import MS, batch, on_stream, process
from support.unit_scenes import LOOP, WORK, group, request, service, task, under

WORKER = process(pid=200)


def shares(causes):
    assert sum(cause["share"] for cause in causes) == pytest.approx(1)
    assert causes == sorted(causes, key=lambda cause: -cause["share"])
    return {(cause["kind"], cause["name"]): round(cause["share"], 3) for cause in causes}


def test_requests_are_units_and_not_tasks(report, tmp_path):
    records = service({LOOP: 485, WORK: 3, UNKNOWN: 12})
    records[0].result = "failed"
    result = report(records, "--json")
    (unit,) = result["units"]
    assert unit.items() >= {"kind": "request", "model": None, "action": "GET /embed", "count": 200, "failed": 1}.items()
    assert (unit["total_ns"]["p50"], unit["total_ns"]["max"]) == (4 * MS, 500 * MS)
    assert unit["tail"]["causes"][0] == {**LOOP._asdict(), "share": 0.97}
    assert shares(unit["causes"]) == {LOOP[:2]: 0.541, WORK[:2]: 0.335, ("unknown", None): 0.124}
    assert (result["tasks"], result["failed"], len(result["groups"])) == (200, 0, 1)
    assert len(gputrace.load(save(tmp_path / "saved", records))) == 200


def test_causes_merge_by_kind_and_name_with_the_place_that_had_most_time(report):
    elsewhere = LOOP._replace(where="app.py:7 in other")
    (unit,) = report([request(0, 100, {LOOP: 20, elsewhere: 30, WORK: 40})], "--json")["units"]
    assert shares(unit["causes"]) == {LOOP[:2]: 0.5, WORK[:2]: 0.4, ("unknown", None): 0.1}
    assert unit["causes"][0]["where"] == elsewhere.where


def test_a_holder_seen_as_its_method_and_as_its_task_is_one_cause(report):
    as_task, as_method = Cause("lock", "Embed/forward"), Cause("lock", "Embed.forward")
    records = [request(0, 100, {as_task: 60, as_method: 40}), task(0, run=1, model="Embed", action="forward")]
    assert shares(report(records, "--json")["units"][0]["causes"]) == {as_task[:2]: 1.0}


@pytest.mark.parametrize(
    "text", ["", "[", "{}", '[["gc"]]', '[["gc",null,null,false,-1]]', f'[["gc",null,null,false,{10**30}]]']
)
def test_corrupt_causes_are_ignored(report, text):
    outer = request(0, 100)
    outer.causes = text
    assert shares(report([outer], "--json")["units"][0]["causes"]) == {("unknown", None): 1}


def test_only_outermost_groups_are_units(report):
    outer, served = group(0, 10), request(20, 10)
    inner = under(outer, group(0, 10, model="inner"))
    records = [outer, inner, under(inner, task(0, run=8)), served, under(served, group(21, 5), through="f" * 16)]
    units = report(records, "--json")["units"]
    assert [(unit["kind"], unit["count"]) for unit in units] == [("request", 1), ("group", 1)]
    assert shares(units[1]["causes"]) == {WORK[:2]: 0.8, ("unknown", None): 0.2}


def test_a_task_under_another_tracers_span_belongs_to_the_request_that_it_began_in(report):
    first, second = request(0, 100), request(10, 10, action="GET /other")
    second.trace_id = first.trace_id
    tasks = [under(first, task(at, run=run), through="f" * 16) for at, run in ((12, 5), (30, 50), (200, 9))]
    units = report([first, second, *tasks], "--json")["units"]
    assert [shares(unit["causes"])[WORK[:2]] for unit in units] == [0.5, 0.5]


def test_a_wait_behind_the_units_own_task_is_work_and_behind_anothers_is_queue(report):
    outer = group(0, 100)
    records = [outer, task(0, run=40, model="rerank"), under(outer, task(0, 40, 30)), under(outer, task(0, 70, 30))]
    (unit,) = report(records, "--json")["units"]
    assert shares(unit["causes"]) == {("queue", "rerank/infer"): 0.4, WORK[:2]: 0.6}


def test_a_wait_for_the_stream_is_queue_and_device_time_is_work(report):
    outer, ahead = request(1, 10), task(0, run=1, model="rerank", **on_stream(0, 7 * MS, MS))
    records = [outer, ahead, under(outer, task(1, run=1, **on_stream(6 * MS, 4 * MS, MS)))]
    assert shares(report(records, "--json")["units"][0]["causes"]) == {("queue", "rerank/infer"): 0.6, WORK[:2]: 0.4}


@pytest.mark.parametrize("seed", range(5))
def test_overlapping_tasks_count_once(report, seed):
    chance, outer = random.Random(seed), group(0, 200)
    spans = [(at, chance.randint(1, 40)) for at in chance.sample(range(190), 15)]
    tasks = [under(outer, task(at, run=run, model=str(at), action=None, thread_id=at + 1)) for at, run in spans]
    latest = Counter(max((at for at, run in spans if at <= now < at + run), default=None) for now in range(200))
    expected = {("unknown", None) if at is None else ("work", str(at)): time / 200 for at, time in latest.items()}
    assert shares(report([outer, *tasks], "--json")["units"][0]["causes"]) == expected


def test_another_processs_tasks_explain_a_requests_unknown_time(report):
    heavy = request(0, 520, {UNKNOWN: 520}, action="POST /heavy")
    victim = request(100, 500, {UNKNOWN: 490, Cause("gc", "generation 2"): 10})
    there = {"resource": WORKER, "model": "Api", "action": "predict"}
    first, second = batch([0], 10 * MS, 500 * MS, **there), batch([100 * MS], 530 * MS, 20 * MS, **there)
    nested = [task(10, run=5, resource=WORKER), task(15, run=490, model="rerank", resource=WORKER)]
    records = [heavy, victim, first[0], under(heavy, first[1]), second[0], under(victim, second[1])]
    result = report(records + [under(first[0], each) for each in nested], "--json")
    waited, ran = (unit["tail"]["causes"] for unit in result["units"])
    assert shares(waited) == {
        ("queue", "rerank/infer"): 0.82,
        ("unknown", None): 0.08,
        ("batching", "Api/predict"): 0.04,
        ("work", "Api/predict"): 0.04,
        ("gc", "generation 2"): 0.02,
    }
    assert [cause["kind"] for cause in waited if cause["inferred"]] == ["batching"]
    assert (ran[0]["kind"], ran[0]["name"]) == ("work", "rerank/infer")


def test_a_tasks_tail_has_stored_or_derived_causes(report):
    paused = to_text({Cause("compile", "forward, for a new shape"): 90 * MS, WORK: 10 * MS})
    groups = report([task(0, run=100, causes=paused), task(50, 50, 50, model="late")], "--json")["groups"]
    assert shares(groups[0]["tail"]["causes"]) == {("compile", "forward, for a new shape"): 0.9, WORK[:2]: 0.1}
    assert shares(groups[1]["tail"]["causes"]) == {("queue", "embed/infer"): 0.5, ("work", "late/infer"): 0.5}


def test_sampled_requests_are_weighted_and_kept_ones_serve_only_the_tail(report):
    records = [request(at * 10, 4, weight=10.0) for at in range(20)]
    records += [request(at, 500, {LOOP: 500}, weight=0.0, kept="slow") for at in (1000, 2000)]
    result = report(records, "--json")
    (unit,) = result["units"]
    assert (result["estimated"], unit["count"], unit["total_ns"]["max"]) == (True, 200, 4 * MS)
    assert (shares(unit["causes"]), shares(unit["tail"]["causes"])) == ({("unknown", None): 1}, {LOOP[:2]: 1})


def test_a_group_weighs_what_its_tasks_do(report):
    outer = group(0, 10)
    assert report([outer, under(outer, task(0, run=5, weight=8.0))], "--json")["units"][0]["count"] == 8


def test_filters_select_and_split_units(report):
    records = [*service(count=10), request(20_000, 4, action="GET /health")]
    for record, tenant in zip(records[1::2], itertools.cycle("ab")):
        record.attributes = {"tenant": tenant}

    def counts(*flags):
        return [(unit["action"], unit.get("by"), unit["count"]) for unit in report(records, "--json", *flags)["units"]]

    assert counts("--action", "GET /h*") == [("GET /health", None, 1)]
    assert counts("--since", "2s", "--until", "5s") == [("GET /embed", None, 3)]
    assert counts("--by", "tenant") == [("GET /embed", "a", 5), ("GET /embed", "b", 5), ("GET /health", None, 1)]


def test_compilations_of_one_function_are_one_cause_whatever_their_reasons(report):
    first, second = (Cause("compile", f"forward: recompiled, as the size was {size}") for size in (3, 4))
    (unit,) = report([request(0, 100, {first: 40, second: 60})], "--json")["units"]
    assert shares(unit["causes"]) == {second[:2]: 1}


def test_a_critical_path_and_the_time_outside_it_add_up(report):
    outer = group(0, 100)
    (path,) = report([outer, under(outer, task(10, run=2)), under(outer, task(50, run=3))], "--json")["critical_paths"]
    assert [step["critical_ns"] for step in path["slowest"]["steps"]] == [2 * MS, 3 * MS]
    assert path["slowest"]["outside_ns"] == 95 * MS
