import json
import re
import sys
import textwrap
from collections import Counter

import pytest

import gputrace

from support import simulated_cuda
from support.paths import ROOT

START = """
import asyncio, os, signal, sys, time
import dask, distributed

def cluster(workers=2, **options):
    # With no dashboard the scheduler still listens, and tests that run side by side would share the default port.
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "scheduler_kwargs": scheduler, **options}
    return distributed.Client(n_workers=workers, **options)
"""


def program(definitions, main):
    return f'{START}{textwrap.dedent(definitions)}\nif __name__ == "__main__":\n' + textwrap.indent(
        textwrap.dedent(main), "    "
    )


def test_the_module_imports_without_dask(python):
    python("import sys, gputrace.integrations.dask; assert 'dask' not in sys.modules")


@pytest.mark.full
def test_the_example_records_each_task_with_its_wait_its_worker_and_its_dependencies(run, tmp_path):
    done = run(sys.executable, ROOT / "examples" / "dask_cluster.py")

    tasks = gputrace.load(tmp_path / "traces")
    assert Counter(task.name for task in tasks) == {"load": 24, "project mlp": 24, "mean": 1}
    by_ids = {(task.trace_id, task.span_id): task for task in tasks}
    for task in tasks:
        earlier = [by_ids[link.trace_id, link.span_id] for link in task.links]
        assert [other.action for other in earlier] == {"project": ["load"], "mean": ["project"] * 24}.get(
            task.action, []
        )
        assert all(other.end_ns <= task.start_ns + 1e6 for other in earlier)
        assert task.queue_ns + task.prepare_ns + task.exec_ns == task.total_ns
        assert task.action_id.startswith(task.action)
    workers = {(task.pool, task.attributes["dask.worker"], task.resource["process.pid"]) for task in tasks}
    assert sorted(pool for pool, _, _ in workers) == ["dask-worker-0", "dask-worker-1"]
    status = [line for line in done.stderr.splitlines() if line.startswith("gputrace")]
    assert status[-2] == "gputrace: [cluster] Tasks: processed=49, failed=0, success=100.0%, pending=0"
    efficiency, of_capacity = map(float, re.findall(r"([\d.]+)%", status[-1]))
    assert 0 < of_capacity <= efficiency / 2 + 0.1 <= 50.1  # two of the four that were asked for came


@pytest.mark.full
def test_a_killed_workers_task_is_abandoned_and_then_run_again(python, tmp_path):
    done = python(
        program(
            """
            import gputrace
            from gputrace.integrations.dask import Plugin

            def fatal(marker):
                if not os.path.exists(marker):
                    open(marker, "w").close()
                    os.kill(os.getpid(), signal.SIGKILL)
                return os.getpid()

            def flaky():
                raise ValueError("planted")

            @gputrace.trace(model="m")
            def decorated():
                return gputrace.current_task().traceparent

            async def waiting():
                await asyncio.sleep(0.01)
            """,
            """
            with cluster(1) as client:
                gputrace.configure(export="file:traces", flush_interval="1h")
                client.register_plugin(Plugin(stats_interval="1h"))
                before = client.submit(os.getpid).result()
                assert client.submit(fatal, os.path.abspath("died")).result() != before
                assert isinstance(client.submit(flaky, retries=1).exception(), ValueError)
                assert client.submit(decorated).result()
                client.submit(waiting).result()
            """,
        )
    )

    tasks = sorted(gputrace.load(tmp_path / "traces"), key=lambda task: task.end_ns)
    assert [(task.name, task.result, task.error_type) for task in tasks if task.action != "getpid"] == [
        ("fatal", "abandoned", None),
        ("fatal", "ok", None),
        *[("flaky", "failed", "ValueError")] * 2,
        ("decorated m", "ok", None),
        ("decorated", "ok", None),
        ("waiting", "ok", None),
    ]
    assert tasks[-3].parent_span_id == tasks[-2].span_id
    assert tasks[-1].exec_ns >= 9e6
    assert re.findall(r"may not have written the last (\d+)", done.stderr) == ["1"]


@pytest.mark.full
def test_an_unchanged_program_is_traced_once_a_task_on_every_scheduler(cli, script, tmp_path):
    source = program(
        "",
        """
        for scheduler in ("threads", "sync", "processes"):
            parts = [dask.delayed(abs)(n, dask_key_name=f"{scheduler}-{n}") for n in range(3)]
            assert dask.compute(*parts, scheduler=scheduler, num_workers=1) == (0, 1, 2)
        with cluster(1) as client:
            assert client.submit(sum, client.map(abs, range(4))).result() == 6

            from gputrace.integrations.dask import Plugin

            client.register_plugin(Plugin())  # which must take over, and not add a second
            assert client.submit(round, 1.2).result() == 1
        """,
    )
    done = cli("run", "-o", "traces", "--", sys.executable, script(source))

    groups = json.loads(cli("report", "traces", "--json").stdout)["groups"]
    assert {group["action"]: group["count"] for group in groups} == {
        **dict.fromkeys(("threads", "sync", "processes"), 3),
        "abs": 4,
        "sum": 1,
        "round": 1,
    }
    assert [len(task.links) for task in gputrace.load(tmp_path / "traces") if task.action == "sum"] == [4]
    assert "Warning" not in done.stderr


@pytest.mark.full
def test_device_time_reaches_the_task_and_the_clusters_status(python, tmp_path):
    if reason := simulated_cuda.why_unavailable("strict"):
        pytest.skip(reason)
    done = python(
        program(
            """
            from gputrace.integrations.dask import Plugin
            from support import simulated_cuda

            def start_cuda():
                sim = simulated_cuda.load("strict")
                simulated_cuda.strict_module("cupy_on_sim").install(sim).cuda.Stream(non_blocking=True).use()
                distributed.get_worker().sim = sim

            def kernel():
                simulated_cuda.strict_module("cupy_on_sim").launch(distributed.get_worker().sim, 0.72)
            """,
            """
            with cluster(1) as client:
                client.register_plugin(Plugin(export="file:traces", stats_interval="1h"))
                client.submit(start_cuda).result()
                client.submit(kernel).result()
            """,
        )
    )

    tasks = gputrace.load(tmp_path / "traces")
    [task] = [task for task in tasks if task.action == "kernel"]
    assert task.gpu_ns >= 0.71e9 > task.exec_ns
    [hours] = re.findall(r"device hours=([\d.]+)", done.stderr)
    assert float(hours) == pytest.approx(sum(task.gpu_share_ns or 0 for task in tasks) / 3600e9, abs=0.00006)


@pytest.mark.full
def test_a_wrong_setting_is_refused_before_it_reaches_the_cluster():
    from gputrace.integrations.dask import Plugin

    with pytest.raises(gputrace.ConfigError, match="Did you mean capacity"):
        Plugin(capacty=3)


@pytest.mark.full
@pytest.mark.parametrize("under_run", [False, True])
def test_a_decorated_function_that_is_sent_by_value_follows_the_receivers_settings(run, script, python, under_run):
    sender = script(
        """
        import cloudpickle, gputrace

        @gputrace.trace(model="fixed")
        def plain():
            return 1

        @gputrace.trace(model=lambda: "computed")
        def generator():
            yield 2

        with open("functions", "wb") as file:
            cloudpickle.dump((plain, generator), file)
        """,
        "sender.py",
    )
    run(*[sys.executable, "-m", "gputrace", "run", "--"] * under_run, sys.executable, sender)

    python("""
        import pickle, gputrace.testing

        with open("functions", "rb") as file:
            plain, generator = pickle.load(file)
        with gputrace.testing.capture() as records:
            assert (plain(), *generator()) == (1, 2)
        assert [task.model for task in records] == ["fixed", "computed"]
    """)
