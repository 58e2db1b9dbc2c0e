"""What the report and `diff` say of causes, and when they keep quiet."""

import re

import pytest

from gputrace.schema.causes import START_UP, UNKNOWN, Cause, to_text

from support.saving import save
from support.scenes import MS, process, span
from support.unit_scenes import LOOP, WORK, request, service, task, under

LOCK = Cause("lock", "rerank", "app.py:9 in embed")


def test_the_report_leads_with_requests_and_ends_with_the_cause_and_one_fix(says):
    text = says(service({LOOP: 485, WORK: 15}) + service({LOCK: 90, WORK: 10}, took=100, action="GET /other"))
    assert text.startswith("gputrace: 400 requests, 0 failed, over")
    assert "GET /embed 200 0 4.00 ms 8.96 ms 97% event loop, held by Rerank/forward" in text
    assert "because Rerank/forward blocks the event loop, at app.py:41 in rerank_route. Try: run that call in" in text
    assert (text.count("Try:"), text.count(" is slow "), text.count("Only model calls")) == (1, 2, 0)


@pytest.mark.parametrize(
    ("causes", "said"),
    [
        ({UNKNOWN: 400, WORK: 100}, "cannot tell where 80% of the time of the slowest 1% of GET /embed went"),
        ({LOOP: 200, LOCK: 200, WORK: 100}, "No one cause has half of the time"),
        ({Cause("event_loop"): 500}, "it waits for the event loop, which is busy, or short of the GIL or a CPU."),
        ({Cause("novel", "{x}"): 500}, "is slow because of novel {x}."),
    ],
)
def test_there_is_no_advice_without_a_known_cause_that_has_half(says, causes, said):
    text = says(service(causes))
    assert said in text and "Try:" not in text


def test_a_wait_that_takes_most_of_every_request_is_named_and_called_inferred(says):
    causes = {Cause("batching", "embed", inferred=True): 80, WORK: 20}
    text = says([request(at * 200, 100, causes) for at in range(100)])
    assert "waits for a batch of embed to fill (inferred). That is 80% of all its time" in text
    assert "Try: shorten the batch timeout" in text


def test_a_healthy_service_gets_one_calm_line_despite_a_cold_start(report, says):
    cold = request(-1000, 90, {WORK: 90})
    records = [cold, under(cold, task(-1000, run=90)), *service()]
    text = says(records)
    assert text.count("Nothing stands out") == 1
    assert not any(words in text for words in ("Try:", "is slow", "Warm it up", "The slowest"))
    assert report(records, "--json")["findings"] == []


@pytest.mark.parametrize(
    ("others", "said"),
    [
        ([span(n * MS, run=MS, result="failed") for n in range(50)], "is slow, but 20% of embed/infer failed."),
        (service(count=2, action="GET /rare", result="failed"), "is slow, but 100% of GET /rare failed."),
        ([span(0, kind="loss", dropped=600)], "is slow, but 75% of the tasks were dropped."),
        ([span(0, run=MS, result="failed"), span(0, kind="loss", dropped=1)], "Nothing stands out"),
    ],
)
def test_a_quick_service_is_not_called_healthy_if_much_failed_or_was_dropped(says, others, said):
    text = says([*service(), *others])
    assert said in text and text.count("Nothing") == 1


def test_long_names_that_differ_in_the_middle_read_differently_in_tables_and_sentences(says):
    records, languages = [], ("english", "deutsch")
    for at, language in enumerate(languages):
        model, start = f"{'a' * 100}-{language}-{'b' * 100}", (at + 1) * 10**6 * MS
        records += service({Cause("lock", f"{model}/infer"): 500}, action=f"GET /{at}")
        records += [span(start + n * 10 * MS, run=MS, model=f"light{at}") for n in range(99)]
        records += [
            span(start - 900 * MS, run=500 * MS, model=model),
            span(start - 900 * MS, 500 * MS, MS, model=f"light{at}"),
        ]
    text = says(records)
    for language in languages:
        for before in ("that is held for", "lock, held for", "of that behind"):
            assert re.search(rf"{before} a+\.\.\.a+-{language}-b", text), before
        assert re.search(rf"a-{language}-b\S* infer 1 0 500 ms", text)


def test_too_few_requests_for_a_tail_get_a_row_and_no_sentence(says):
    text = says(service({LOOP: 500}, count=20))
    assert "100% event loop" in text
    assert not any(words in text for words in ("Try:", "is slow", "Nothing stands out", "too few"))


def test_a_sentence_on_tasks_does_not_contradict_their_request(says):
    records = service(count=99)
    slow = request(200_000, 500, {LOOP: 500})
    text = says([*records, slow, under(slow, task(200_000, 497, 3))])
    assert "blocks the event loop" in text and "executor was idle" not in text


def test_tasks_alone_are_said_to_leave_out_the_time_around_them_and_name_a_collection(says):
    paused = task(5000, run=100, causes=to_text({Cause("gc", "generation 2"): 97 * MS, WORK: 3 * MS}))
    text = says([paused, *(task(at * 10, run=3) for at in range(99))])
    assert "leave out the time around them" in text
    assert "lost 97% of their time because the garbage collector (generation 2) stops every thread. Try:" in text


def test_a_missing_watchdog_is_said_once(says):
    resources = [process(pid) | {"gputrace.watchdog": "it needs the C extension"} for pid in (1, 2)]
    assert says([request(0, 4, resource=resource) for resource in resources]).count("it needs the C extension") == 1


def test_single_requests_have_their_causes(report, says):
    records = service({LOOP: 485, WORK: 15}, count=3)
    (slowest,) = report(records, "--json", "--slowest", 1)["slowest"]
    assert (slowest["kind"], slowest["causes"][0]["where"]) == ("request", LOOP.where)
    assert LOOP.where in says(records, "--slowest", 1)
    assert f"485 ms 97% event loop, held by Rerank/forward, at {LOOP.where}" in says(
        records, "--trace-id", slowest["trace_id"]
    )
    records[-1].parent_span_id = "f" * 16
    trace = report(records, "--json", "--trace-id", records[-1].trace_id)["trace"]
    assert [(each["kind"], each["depth"]) for each in trace] == [("request", 0), ("task", 1)]


def test_diff_gates_on_requests_and_names_the_cause_that_grew(gputrace_command, tmp_path):
    before = save(tmp_path / "before", [request(at * 100, 30, {WORK: 30}) for at in range(20)])
    after = save(tmp_path / "after", [request(at * 100, 50, {WORK: 30, LOCK: 20}) for at in range(20)])
    result = gputrace_command("diff", before, after, "--json", status=1)
    (unit,) = result["units"]
    assert (unit["regression"], result["groups"], result["unit_gates"]) == (True, [], ["total.p50"])
    assert (unit["grew"]["kind"], unit["grew"]["before_ns"], unit["grew"]["after_ns"]) == ("lock", 0, 20 * MS)
    assert "lock, held for rerank, at app.py:9" in " ".join(gputrace_command("diff", before, after, status=1).split())
    gputrace_command("diff", before, after, "--gate", "total", status=0)
    gputrace_command("diff", before, after, "--gate", "unit.mean", status=1)


def test_requests_on_one_side_only_do_not_fail_diff(gputrace_command, tmp_path):
    records = service(count=20)
    result = gputrace_command("diff", save(tmp_path / "a", records[1::2]), save(tmp_path / "b", records), "--json")
    assert (result["added"], [unit["action"] for unit in result["added_units"]]) == ([], ["GET /embed"])


def test_heavy_requests_that_hold_up_the_rest_of_their_route_get_the_advice_for_that_wait(says):
    waiting = [request(at * 1000, 200, {Cause("queue", "rerank"): 200}) for at in range(20)]
    text = says(waiting + service({Cause("work", "rerank"): 500}, count=180))
    assert "because of its own rerank. The others wait for that" in text
    assert "Try: give that work its own worker" in text


def test_those_held_up_are_named_even_if_their_wait_is_not_most_of_the_routes_time(says):
    waiting = [request(at * 1000, 200, {Cause("queue", "rerank"): 200}) for at in range(7)]
    assert "The others wait for that, so 44%" in says(waiting + service({Cause("work", "rerank"): 500}, count=193))


def test_one_request_that_came_before_the_server_was_up_does_not_hide_the_tail(report, says):
    early = request(-20_000, 15_000, {START_UP: 15_000})
    records = [early, *service({LOOP: 500}, count=199)]
    (unit,) = report(records, "--json")["units"]
    assert (unit["count"], unit["total_ns"]["max"]) == (200, 15_000 * MS)
    assert (unit["causes"][0]["name"], unit["tail"]["causes"][0]["name"]) == (START_UP.name, LOOP.name)
    assert "leave out 1 request that came while the server was starting (inferred), and took 15.0 s" in says(records)
    assert "Nothing stands out" in says([early, *service()])


def test_many_requests_that_waited_for_a_start_are_the_tail(says):
    text = says([request(at, 900, {START_UP: 900}) for at in range(5)] + service())
    assert "queues behind the server's start-up (inferred). Try: send no traffic" in text


def test_requests_that_are_all_slow_for_no_known_reason_are_not_called_healthy(says):
    text = says([request(at * 100, 3000) for at in range(100)])
    assert "cannot tell where 100% of the time of GET /embed went" in text and "Nothing stands out" not in text


def test_a_thread_is_not_advised_for_fastapis_own_encoding(says):
    text = says(service({Cause("event_loop", "fastapi.encoders.jsonable_encoder"): 500}))
    assert "Try: encode large results yourself" in text


def test_a_program_that_warmed_up_is_not_told_to(says):
    assert "Warm it up" not in says([task(-2000, run=400), *service({LOOP: 500})])


def test_a_tail_of_a_few_milliseconds_in_exec_does_not_crowd_the_real_cause(says):
    others = [task(at * 10, run=10 if at > 197 else 2, model="other") for at in range(200)]
    assert "in exec" not in says(others + service({LOOP: 500}))


@pytest.mark.parametrize("held_up", [0, 3])
def test_a_long_generation_is_nothing_to_complain_of_unless_others_wait_for_it(says, held_up):
    own, lock = Cause("work", "llm/generate"), Cause("lock", "llm/generate", "app.py:9 in run")
    records = []
    for number, causes in enumerate([{own: 900}, *[{lock: 450, own: 50}] * held_up, *[{own: 50}] * 26]):
        outer = request(number * 1000, sum(causes.values()), causes)
        generation = task(number * 1000, run=causes[own], model="llm", action="generate", iterations=5, output_tokens=5)
        records += [outer, under(outer, generation)]
    text = says(records)
    said = "Another 3 took up to 500 ms, against 50.0 ms as a rule, and their time was 90% lock, held for llm/generate"
    assert (said in text, "Try: hold it" in text, "Nothing stands out" not in text) == (bool(held_up),) * 3
