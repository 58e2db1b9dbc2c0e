"""`gputrace run` finds the steps of unchanged PyTorch programs."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from gputrace.schema.causes import from_text

from support.hooked_cases import GPUTRACE
from support.recorded import spans_of_kind

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("found steps"), pytest.mark.timeout(300)]

PROGRAMS = Path(__file__).with_name("programs")
# The part in which each loop sleeps, and for how many seconds. Its other parts take longer on a slower machine.
PLANTED = {
    "data": ("data", 0.3),
    "accumulation": ("forward", 0.3),
    "overflow": ("forward", 0.25),
    "two_optimisers": ("forward", 0.25),
    "subclass": ("optimizer", 0.2),
    "closure": ("forward", 0.2),
    "raising_step": ("forward", 0.2),
    "recomputed": ("backward", 0.2),
    "reentrant": ("backward", 0.2),
    "teacher": ("forward", 0.2),
    "evaluation": ("evaluation", 0.3),
    "saving": ("checkpoint", 0.3),
    "own_code": ("code", 0.3),
    "prefetch": ("data", 0.25),
    "averaged": ("evaluation", 0.3),
    "serving_a_queue": ("forward", 0.1),
    "serving_by_hand": ("forward", 0.1),
    "serving_requests": ("forward", 0.1),
}
IDLE_S = {"serving_a_queue": 0.7, "serving_by_hand": 0.7, "inside_task": 1, "pooled": 1}  # outside any run


def traced(program, directory):
    command = [GPUTRACE, "run", "-o", "out", "--", sys.executable, PROGRAMS / program]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and not any(
        text in done.stderr for text in ("internal error", "not traced", "Traceback")
    )
    return done.stdout, spans_of_kind(directory / "out", "step", "remainder", "part", "task")


def times_of(spans, name):
    """The steps of one thread's loop, and the time of its whole run by cause."""
    own = [span for span in spans if span.executor == name and span.kind in ("step", "remainder")]
    return [span for span in own if span.kind == "step"], sum((Counter(from_text(s.causes)) for s in own), Counter())


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    printed, spans = traced("loops.py", tmp_path_factory.mktemp("loops"))
    counts, lengths_ns = json.loads(printed)
    return counts, spans, {name: length_ns - IDLE_S.get(name, 0) * 1e9 for name, length_ns in lengths_ns.items()}


def by_kind(times):
    return sum((Counter({cause.kind: time_ns}) for cause, time_ns in times.items()), Counter())


@pytest.mark.parametrize("name", [*PLANTED, "compiled"])
def test_the_count_is_exact_and_the_planted_part_has_its_time(loops, name):
    counts, spans, busy_ns = loops
    steps, times = times_of(spans, name)
    assert [step.step_number for step in steps] == list(range(1, counts[name] + 1))
    assert all(sum(from_text(step.causes).values()) == step.total_ns for step in steps)
    assert times.total() <= busy_ns[name]
    if name == "compiled":  # which is all computing, and so leads at any speed
        assert (by_kind(times) - Counter(gc=times.total())).most_common(1)[0][0] == "compile"
    else:
        kind, seconds = PLANTED[name]
        assert by_kind(times)[kind] > 0.7e9 * seconds, times


def test_a_compiled_loop_does_not_begin_with_the_forward_pass_of_the_loop_before(loops):
    (before, _), (compiled, _) = (times_of(loops[1], name) for name in ("prefetch", "compiled"))
    assert compiled[0].start_ns > before[-1].end_ns


@pytest.mark.parametrize(("name", "thread"), [("inside_task", "inside_task"), ("pooled", "pooled_0")])
def test_the_pause_between_two_runs_is_in_neither(loops, name, thread):
    steps, times = times_of(loops[1], thread)
    assert [step.step_number for step in steps] == [1, 2] * (loops[0][name] // 2)
    assert times.total() <= loops[2][name]


def test_a_backward_pass_that_runs_out_of_memory_fails_its_step(loops):
    steps, _ = times_of(loops[1], "out_of_memory")
    found = [(step.error_type, step.attributes.get("oom.requested_bytes")) for step in steps]
    assert found == [(None, None), ("torch.OutOfMemoryError", 2 << 30)]


def test_threads_that_have_ended_make_room_for_new_loops(loops):
    assert len(times_of(loops[1], "many_threads")[0]) == loops[0]["many_threads"]


def test_inference_keeps_its_own_traces_even_if_an_optimiser_was_made(loops):
    own = [(span.kind, span.parent_span_id) for span in loops[1] if span.executor == "never_trains"]
    assert own == [("task", None)] * 2


def test_own_code_has_its_line(loops):
    cause = next(cause for cause, _ in times_of(loops[1], "own_code")[1].most_common() if cause.kind != "gc")
    number = int(cause.where.removeprefix("loops.py:").split()[0])
    assert (PROGRAMS / "loops.py").read_text().splitlines()[number - 1].endswith("# the slow line")


def test_forward_calls_stay_tasks_inside_their_steps_and_none_fails(loops):
    spans = {span.span_id: span for span in loops[1]}
    tasks = [span for span in spans.values() if span.kind == "task"]
    assert {task.result for task in tasks} == {"ok"}
    assert [task.model for task in tasks if task.executor == "recomputed"] == ["Net"] * 4
    assert [spans[task.parent_span_id].step_number for task in tasks if task.executor == "data"] == [1, 2, 3, 4, 5, 6]
    assert sum(task.queue_ns is not None for task in tasks if task.executor == "prefetch") <= 1


def test_the_hugging_face_trainer_and_lightning(tmp_path):
    _, spans = traced("trainers.py", tmp_path)
    for name in ("hugging_face", "lightning_fit"):
        steps, times = times_of(spans, name)
        kinds = by_kind(times)  # of 0.24 s and 0.16 s of sleep, a collection on another thread may take some
        assert len(steps) == 6 and kinds["data"] > 0.17e9 and kinds["evaluation"] > 0.11e9 and kinds["checkpoint"]
