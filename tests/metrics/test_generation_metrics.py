"""The metrics of generations and iterations."""

import pytest

import gputrace
from gputrace.schema.token_gaps import buckets_of

from support.engines import complete, decode, of_kind, request, step
from support.scraping import scrape
from support.waiting import wait_until


def gen_ai(page, name):
    """The samples of gen_ai_server_NAME, by their labels' values in the order of the labels' names."""
    return {
        tuple(value for label, value in sorted(labels) if label != "service_name"): value
        for (sample, labels), value in page.samples.items()
        if sample == f"gen_ai_server_{name}"
    }


@pytest.mark.parametrize("rate", [1, 0])
def test_every_generation_and_gap_is_counted_whatever_the_sample_rate(port, tmp_path, rate):
    gputrace.configure(export=f"file:{tmp_path}/traces", sample_rate=rate, metrics=f"prometheus:{port}")
    with gputrace.testing.capture() as records:
        chat = request(attributes={"gen_ai.operation.name": "chat", "gen_ai.provider.name": "acme"})
        tasks = plain, failing, cancelled = request(), request(), request()
        decode([chat, *tasks], 70, 0)
        step([chat, plain], 0.031)
        complete(chat, plain)
        failing.fail(MemoryError())
        cancelled.cancel()
    assert gputrace.flush(30)
    page, generations, iterations = scrape(port), of_kind(records, "task"), of_kind(records, "iteration")
    buckets = [bucket for each in generations for bucket in buckets_of(each.token_gaps)]
    assert page.sum("output_tokens_total", model="llm", action="generate") == 282
    assert page.sum("token_gap_seconds_count") == 278 >= page.sum("token_gap_seconds_bucket", le="0.03") + 2
    assert page.sum("token_gap_seconds_sum") == pytest.approx(sum(bucket.sum_ns for bucket in buckets) / 1e9)
    assert [page.sum(f"iteration_batch_size_{part}", action="step") for part in ("count", "sum")] == [71, 282]
    assert (page.sum("tasks_total"), page.sum("batch_size_count")) == (4, None)
    assert page.sum("executor_busy_seconds_total") == pytest.approx(sum(i.exec_ns for i in iterations) / 1e9, abs=1e-6)

    usual, given = ("text_completion", "self_hosted", "llm"), ("chat", "acme", "llm")
    ended = [usual, given, ("MemoryError", *usual), ("cancelled", *usual)]
    assert gen_ai(page, "request_duration_seconds_count") == dict.fromkeys(ended, 1)
    (record,) = (each for each in generations if "gen_ai.provider.name" in each.attributes)
    gaps_ns = sum(bucket.sum_ns for bucket in buckets_of(record.token_gaps))
    for name, time_ns in {"time_to_first_token": record.first_token_ns, "time_per_output_token": gaps_ns // 70}.items():
        assert gen_ai(page, f"{name}_seconds_count") == {usual: 1, given: 1}
        assert gen_ai(page, f"{name}_seconds_sum")[given] == pytest.approx(time_ns / 1e9)


def test_an_exec_that_holds_its_iterations_keeps_its_executor_busy_once(port):
    gputrace.configure(metrics=f"prometheus:{port}")
    with gputrace.testing.capture() as records, gputrace.trace(model="llm", action="generate") as task:
        decode([task], 3)
    assert gputrace.flush(30)
    assert scrape(port).sum("executor_busy_seconds_total") == pytest.approx(records[-1].exec_ns / 1e9)


def test_processes_add_up_and_share_the_limit_on_labels(port, start, script):
    program = script("""
        import sys, gputrace
        from support.engines import decode, request
        gputrace.configure(metrics=f"prometheus:{sys.argv[1]}")
        for number in range(300):
            task = request(attributes={"gen_ai.request.model": f"{sys.argv[2]}{number}"})
            decode([task], 2, 0)
            task.complete()
        gputrace.flush(30)
        print("done", flush=True)
        sys.stdin.read()
    """)
    for process in [start(program, port, name) for name in "ab"]:
        assert process.stdout.readline() == "done\n"
    page = wait_until(lambda: scrape(port))
    counts = gen_ai(page, "time_to_first_token_seconds_count")
    assert (len(counts), sum(counts.values()), counts[("(other)",) * 3]) == (401, 600, 200)
    assert (page.sum("output_tokens_total", model="llm"), page.sum("token_gap_seconds_count")) == (1200, 600)
