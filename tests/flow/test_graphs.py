import concurrent.futures
import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gputrace
import gputrace.testing
from gputrace.flow import Executor, Run, push_next


def fail():
    raise ValueError("planted")


def test_a_node_waits_for_all_its_parents_whoever_made_them(on_or_off, executor):
    foreign = Future()
    with ThreadPoolExecutor() as pool, Executor(1) as other:
        parents = [foreign, pool.submit(int, 2), other.submit(int, 3), executor.submit(int, 4)]
        total = executor.after(*parents[:2]).after(*parents[1:]).submit(lambda: sum(p.result(0) for p in parents))
    assert not concurrent.futures.wait([total], timeout=0.02).done
    foreign.set_result(1)

    assert total.result() == 10
    assert executor.after().submit(int).result() == executor.after(total).submit(int).result() == 0


def test_a_failure_cancels_descendants_however_many_and_however_late(on_or_off, executor):
    gate = Future()
    line = [executor.after(gate).submit(fail)]
    for _ in range(1500):
        line.append(executor.after(line[-1]).submit(int))
    gate.set_result(None)

    assert not concurrent.futures.wait(line, timeout=60).not_done
    assert all(future.cancelled() for future in line[1:])
    assert executor.after(line[0], Future()).submit(int).cancelled()


def test_nodes_outside_a_group_join_their_parents_trace(records, executor):
    root = executor.options(action_id=3).submit(int)
    left, right = executor.after(root).submit(str), executor.after(root).submit(list)
    executor.after(left, right, left).submit(dict).result()

    tasks = {task.action: task for task in records}
    assert {(task.trace_id, task.action_id) for task in records} == {(tasks["int"].trace_id, "3")}
    assert [link.span_id for link in tasks["dict"].links] == [tasks["str"].span_id, tasks["list"].span_id]


def test_an_edge_from_a_chain_starts_at_its_last_step(records, executor):
    executor.after(executor.submit(push_next, str)).submit(int).result()

    _, last, child = records
    assert [link.span_id for link in child.links] == [last.span_id]


def test_a_run_ends_after_its_block_and_all_that_its_nodes_submit(records, executor):
    gate = Future()
    with Run(17, model="m") as run:
        executor.submit(lambda: executor.after(gate).submit(int)).result()
        assert run.outcome is None
    assert not run.done()
    gate.set_result(None)

    assert (run.result(30), run.outcome) == (None, "ok")
    assert [(task.kind, task.action_id) for task in records] == [("task", "17"), ("task", "17"), ("group", "17")]
    with pytest.raises(RuntimeError, match="only once"), run:
        pass


def test_cancelling_a_run_spares_other_runs_and_waits_for_its_running_step(records, executor):
    started, release, gate = threading.Event(), threading.Event(), Future()
    with Run("cancelled") as run:
        running = executor.submit(lambda: started.set() or release.wait(30))
        waiting = executor.after(running).submit(int)
    with Run("spared") as other:
        executor.after(gate).submit(int)
    assert started.wait(30)

    assert not run.cancel()
    assert waiting.cancelled()
    assert run.outcome is None
    release.set()
    gate.set_result(None)
    assert not concurrent.futures.wait([run, other], timeout=30).not_done
    assert (run.outcome, other.outcome) == ("cancelled", "ok")
    assert {task.action_id: task.result for task in records if task.kind == "group"} == {
        "cancelled": "cancelled",
        "spared": "ok",
    }


def test_an_exception_while_a_graph_is_built_fails_its_run(on_or_off, executor):
    with pytest.raises(ValueError, match="planted"), Run() as run:
        node = executor.after(Future()).submit(int)
        fail()

    assert node.cancelled()
    assert (run.outcome, type(run.exception())) == ("failed", ValueError)


def test_a_failure_that_a_retry_makes_good_does_not_fail_the_run(records, executor):
    def attempt(again):
        if again:
            gputrace.current_task().fail(MemoryError())
            push_next(attempt, False)

    with Run() as run:
        executor.submit(attempt, True)
    run.result(30)

    assert [task.result for task in records] == ["failed", "ok", "ok"]


@st.composite
def graphs(draw):
    """Each node has its parents, its number of steps, and a fate."""
    fates = st.sampled_from(["ok"] * 6 + ["failed", "cancelled"])
    return [
        (draw(st.sets(st.integers(0, at - 1), max_size=3)) if at else set(), draw(st.integers(1, 3)), draw(fates))
        for at in range(draw(st.integers(1, 10)))
    ]


def expected_results(graph):
    results = []
    for parents, _, fate in graph:
        results.append(fate if all(results[parent] == "ok" for parent in parents) else "cancelled")
    return results


def submit_graph(executor, graph, ran):
    futures = []

    def step(at, left):
        parents, _, fate = graph[at]
        assert all(futures[parent].done() for parent in parents)
        ran.append(at)
        if left > 1:
            push_next(step, at, left - 1)
        elif fate == "failed":
            fail()

    for at, (parents, steps, fate) in enumerate(graph):
        waits = [futures[parent] for parent in parents] + [Future()] * (fate == "cancelled")
        futures.append(executor.after(*waits).options(model=str(at)).submit(step, at, steps))
    for future, (_, _, fate) in zip(futures, graph, strict=True):
        if fate == "cancelled":
            assert future.cancel()
    return futures


@given(st.lists(graphs(), min_size=1, max_size=4), st.integers(1, 4))
def test_random_graphs_with_random_failures_each_end_once_as_one_trace(many, workers):
    runs, endings = [], []
    with gputrace.testing.capture() as records, Executor(workers) as executor:
        for number, graph in enumerate(many):
            with Run(number) as run:
                run.add_done_callback(endings.append)
                ran = []
                runs.append((run, graph, ran, submit_graph(executor, graph, ran)))

    assert sorted(map(id, endings)) == sorted(id(run) for run, *_ in runs)
    assert len({record.trace_id for record in records}) == len(many)
    for number, (run, graph, ran, futures) in enumerate(runs):
        expected = expected_results(graph)
        assert ["cancelled" if f.cancelled() else "failed" if f.exception() else "ok" for f in futures] == expected
        assert run.outcome == next(result for result in ("failed", "cancelled", "ok") if result in expected)
        *tasks, group = [record for record in records if record.action_id == str(number)]
        assert (group.kind, group.result) == ("group", run.outcome)
        assert {(task.trace_id, task.parent_span_id) for task in tasks} == {(group.trace_id, group.span_id)}
        node_of = {task.span_id: int(task.model) for task in tasks}
        for at, (parents, steps, _) in enumerate(graph):
            first, *later = [task for task in tasks if task.model == str(at)]
            assert ran.count(at) == (0 if expected[at] == "cancelled" else steps) == len(later) + bool(first.exec_ns)
            assert [first, *later][-1].result == expected[at]
            assert sorted(node_of[link.span_id] for link in first.links) == sorted(parents)


def test_the_report_shows_the_critical_path_of_a_run(cli, executor, tmp_path):
    gputrace.configure(export=f"file:{tmp_path}")
    with gputrace.group(model="net", action="infer", action_id=1):
        load = executor.options(action="load").submit(int)
        quick = executor.after(load).options(action="quick").submit(int)
        slow = executor.after(load).options(action="slow").submit(quick.result)
        executor.after(quick, slow).options(action="join").submit(int).result()
    gputrace.shutdown()

    [path] = json.loads(cli("report", tmp_path, "--json").stdout)["critical_paths"]
    assert [step["action"] for step in path["slowest"]["steps"]] == ["load", "slow", "join"]
