"""`gputrace.step`, and what the report, `diff` and the metrics make of steps."""

import json
import time

import pytest

import gputrace
from gputrace.schema.causes import Cause, from_text, to_text

from support.engines import of_kind
from support.recorded import spans_of_kind
from support.saving import save

MS = 1_000_000


def test_a_step_is_the_parent_of_its_tasks_and_is_divided_among_them_and_its_own_code():
    with gputrace.testing.capture() as records:
        for _ in range(2):
            with gputrace.step(model="net", size=8) as step, gputrace.step():
                step.set(epoch=1)
                time.sleep(0.002)
                with gputrace.trace(model="net", action="update"):
                    time.sleep(0.002)
        steps, tasks = of_kind(records, "step"), of_kind(records, "task")
        assert gputrace.stats()["processed"] == 2
    assert [(s.name, s.step_number, s.size, s.attributes) for s in steps] == [
        ("train net", n, 8, {"epoch": 1}) for n in (1, 2)
    ]
    for step, task in zip(steps, tasks, strict=True):
        times = from_text(step.causes)
        assert task.parent_span_id == step.span_id and sum(times.values()) == step.total_ns
        assert 2 * MS <= times[Cause("work", "net/update")] <= step.total_ns - 2 * MS


def test_an_exception_fails_a_step_and_the_end_of_the_data_is_no_step():
    with gputrace.testing.capture() as records:
        for error in (ValueError, StopIteration):
            with pytest.raises(error), gputrace.step():
                raise error
        assert [(each.kind, each.result) for each in records] == [("step", "failed"), ("remainder", "ok")]


def test_a_slow_step_is_kept_with_its_tasks(tmp_path):
    gputrace.configure(export=f"file:{tmp_path}", sample_rate=0, keep_slow=0.2)
    for seconds in (0, 0.2, 0):
        with gputrace.step(), gputrace.trace(model="net", size=int(seconds > 0)):
            time.sleep(seconds)
    gputrace.shutdown()
    steps, tasks = spans_of_kind(tmp_path, "step"), list(gputrace.load(tmp_path))
    assert all(step.total_ns >= 200 * MS for step in steps)  # a busy machine can make another one slow too
    assert sorted(task.parent_span_id for task in tasks) == sorted(step.span_id for step in steps)
    assert 1 in [task.size for task in tasks]


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ({"RANK": 3, "WORLD_SIZE": 8, "SLURM_PROCID": 0, "SLURM_NTASKS": 2}, 3),
        ({"SLURM_PROCID": 1, "SLURM_NTASKS": 2}, 1),
        ({"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 2}, 0),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 1}, None),
        ({"RANK": "first", "WORLD_SIZE": 2}, None),
    ],
)
def test_the_rank_comes_from_the_launcher(monkeypatch, variables, rank):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    with gputrace.testing.capture() as records:
        gputrace.trace(len)("")
        assert records[0].resource.get("gputrace.rank") == rank


def loop(directory, first_ms=None, after_last_ms=None, **parts_ms):
    """Save 40 steps with these parts."""
    rows = [("step", number, first_ms if number == 1 and first_ms else parts_ms) for number in range(1, 41)]
    records, now = [], 1_790_000_000 * 10**9
    for kind, number, parts in rows + [("remainder", None, after_last_ms)] * bool(after_last_ms):
        causes, start_ns = to_text({Cause(name): ms * MS for name, ms in parts.items()}), now
        now += sum(parts.values()) * MS
        ids = f"{len(records) + 1:032x}", f"{len(records) + 1:016x}"
        records.append(
            gputrace.Record(*ids, start_ns, now, kind=kind, action="train", step_number=number, causes=causes)
        )
    return save(directory, records)


def test_the_report_leads_with_the_whole_run(cli, tmp_path):
    loop(tmp_path / "out", {"data": 210}, {"checkpoint": 1400}, forward=4, backward=6)
    [unit] = json.loads(cli("report", "out", "--json").stdout)["units"]
    assert (unit["kind"], unit["count"], unit["first_ns"], unit["after_last_ns"]) == ("step", 40, 210 * MS, 1400 * MS)
    assert next((cause["kind"], cause["share"]) for cause in unit["causes"]) == ("checkpoint", 0.7)
    assert unit["tail"]["causes"][0]["kind"] == "backward"
    assert "train is slow because it saves checkpoints.\nTry: save less often" in cli("report", "out").stdout


def test_a_slow_start_and_the_loops_own_work_get_no_advice(cli, tmp_path):
    loop(tmp_path / "out", {"data": 5000}, forward=1, code=6)
    said = cli("report", "out").stdout
    assert "The first step took 5.00 s" in said and "Try:" not in said


def test_work_that_only_follows_the_last_step_gets_no_advice(cli, tmp_path):
    loop(tmp_path / "out", None, {"evaluation": 5000}, forward=4, backward=6)
    said = cli("report", "out").stdout
    assert "What followed the last step took 5.00 s" in said and "Try:" not in said


def test_diff_gates_on_the_median_step_and_names_the_part_that_grew(cli, tmp_path):
    loop(tmp_path / "before", {"compile": 10}, data=1, backward=9)
    loop(tmp_path / "after", {"compile": 9000}, data=13, backward=9)
    said = " ".join(cli("diff", "before", "after", status=1).stdout.split())
    assert "What grew most in train, from 1.00 ms to 13.0 ms each: data." in said
    cli("diff", "before", "after", "--gate", "exec", status=0)
