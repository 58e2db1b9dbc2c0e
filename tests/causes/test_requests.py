"""A FastAPI service with a planted cause, run unchanged. Its slowest request must be charged to that cause."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from support.raw_spans import raw_spans

pytestmark = [pytest.mark.full, pytest.mark.alone]

SERVICE = Path(__file__).parent / "programs" / "service.py"


@pytest.fixture
def explained(cli):
    """Run a case, and return its route's row of `units` and the summary."""

    def explained(case, *flags, settings=()):
        done = cli("run", "-o", "out", *settings, "--", sys.executable, SERVICE, case, *flags)
        assert "Traceback" not in done.stderr
        units = json.loads(cli("report", "out", "--json").stdout)["units"]
        return next(unit for unit in units if unit["action"] == f"GET /{case}"), done.stderr

    return explained


@pytest.mark.parametrize(
    ("case", "kind", "name", "function"),
    [
        ("loop_task", "event_loop", "large/run", "large"),
        ("loop_code --uvloop", "event_loop", "tokenise", "tokenise"),
        ("loop_gil", "event_loop", "match_slowly", "match_slowly"),
        ("callback", "event_loop", "tokenise", "tokenise"),
        ("stream", "event_loop", "tokenise", "tokenise"),
        ("gil", "gil", "match_slowly", "match_slowly"),
        ("gc", "gc", "generation 2", "collect"),
        ("lock", "lock", "tokenise", "tokenise"),
        ("model_pool", "lock", "large/run", "large"),
        ("limiter_code", "lock", "tokenise", "tokenise"),
        ("generator", "event_loop", "sum_on_loop", "sum_on_loop"),
        ("thread_lock", "lock", "large/run", "large"),
        ("async_lock --middleware", "lock", "large/run", "large"),
        ("limiter", "lock", "large/run", "large"),
        ("pool", "queue", "large/run", "large"),
        ("own_code", "code", "tokenise", "tokenise"),
        ("thread_batcher", "batching", "small/run", "ask_worker"),
        ("list_batcher", "batching", "small/run", "join_list"),
    ],
)
def test_the_planted_cause_leads_the_tail_with_its_place(explained, tmp_path, case, kind, name, function):
    # The line of a call that holds the GIL is seen only if one of our threads is the next to get it.
    for _ in range(4 if "gil" in case else 1):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        unit, _ = explained(*case.split())
        if (first := unit["tail"]["causes"][0])["name"] == name and not first["inferred"]:
            break
    assert (unit["count"], first["kind"], first["name"], first["inferred"]) == (30, kind, name, kind == "batching")
    assert first["where"].startswith("service.py:") and first["where"].endswith(f" in {function}")
    assert first["share"] > 0.5 and sum(cause["share"] for cause in unit["causes"]) == pytest.approx(1)
    spans = [span for span in raw_spans(tmp_path / "out", "request") if span["name"] == unit["action"]]
    slowest = max(spans, key=lambda span: int(span["endTimeUnixNano"]) - int(span["startTimeUnixNano"]))
    assert (slowest["cause_kind"], slowest["cause_name"], slowest["cause_where"]) == (kind, name, first["where"])


def test_a_request_that_awaits_through_a_blocked_loop_does_not_blame_it(explained, tmp_path):
    explained("awaits")
    spans = [span for span in raw_spans(tmp_path / "out", "request") if span["name"] == "GET /awaits"]
    first = min(spans, key=lambda span: int(span["startTimeUnixNano"]))
    assert (first["cause_kind"], first["cause_name"]) == ("code", "wait_for_a_timer")
    assert "large" not in first["causes"]


def test_a_wait_for_the_server_to_start_is_not_blamed_on_the_loop(explained, tmp_path):
    explained("late")
    first = min(raw_spans(tmp_path / "out", "request"), key=lambda span: int(span["startTimeUnixNano"]))
    assert (first["cause_kind"], first["cause_name"]) == ("queue", "the server's start-up")


def test_a_thread_that_a_request_starts_and_does_not_wait_for_is_not_blamed(explained):
    unit, _ = explained("background")
    assert unit["causes"][0]["name"] == "wait_beside_a_thread"
    assert "lock" not in {cause["kind"] for cause in unit["causes"]}


def test_causes_survive_sampling_with_keep_slow(explained):
    unit, _ = explained("lock", settings=("--sample-rate", "1/2", "--keep-slow", "100ms"))
    assert unit["tail"]["causes"][0]["kind"] == "lock"


def test_with_the_watchdog_off_what_it_would_have_seen_is_unknown(explained):
    unit, summary = explained("lock", settings=("--stall-after", "off"))
    assert unit["tail"]["causes"][0]["kind"] == "unknown" and "Try:" not in summary


def test_a_healthy_service_gets_no_advice(explained):
    assert "Try:" not in explained("healthy")[1]


def test_a_thread_that_runs_python_is_inferred_to_hold_the_gil(explained):
    unit, _ = explained("contention")
    held = next(cause for cause in unit["causes"] if cause["kind"] == "gil" and cause["name"])
    assert (held["name"], held["inferred"]) == ("spin", True)
