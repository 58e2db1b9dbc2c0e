"""Under a profiler each exec is an NVTX range. An injection library plays the profiler, behind the real `nvtx`."""

import contextlib
import sqlite3
from collections import Counter

import pytest

import gputrace

from support import nvtx_tool
from support.recorded import spans_of_kind

pytest.importorskip("nvtx")

PROGRAM = """
import asyncio, contextlib, sys, threading
import gputrace
gputrace.configure(export="file:out")
assert "numpy" not in sys.modules  # the program may yet set the number of its threads

@gputrace.trace(model="net", action="inner")
def inner():
    pass

with gputrace.trace(model="net", action="outer"):
    inner()
with contextlib.suppress(ValueError), gputrace.trace(model="net", action="raises"):
    raise ValueError
with gputrace.batch([gputrace.enqueue(model="batched", action="infer") for _ in range(3)]):
    pass

@gputrace.trace(model="net", action="awaits")
async def awaits(began, other):
    began.set()
    await other.wait()

async def both():
    first, second = asyncio.Event(), asyncio.Event()
    async def later():
        await first.wait()
        asyncio.get_running_loop().call_soon(third.set)
        await awaits(second, fourth)
    third, fourth = asyncio.Event(), asyncio.Event()
    following = asyncio.create_task(later())
    await awaits(first, third)
    fourth.set()
    await following
asyncio.run(both())

def numbers():
    yield from range(2)

for action, make in (("yields", numbers), ("returns", lambda: numbers())):
    generator = gputrace.trace(model="net", action=action)(make)()
    next(generator)
    inner()
    thread = threading.Thread(target=list, args=[generator])
    thread.start()
    thread.join()

for number in range(1100):
    with gputrace.trace(model="many", action=str(number)):
        pass
"""


@pytest.fixture
def profiled(python, tmp_path):
    assert python(PROGRAM, env=nvtx_tool.attached(tmp_path)).stderr == ""
    return nvtx_tool.ranges(tmp_path)


def as_nsight_export(path, ranges, launches):
    """An export of these ranges, and of a kernel that is launched at each of these times on the first one's thread."""
    process = 1 << 48 | 7 << 24
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(f"""
            PRAGMA synchronous = OFF;
            CREATE TABLE NVTX_EVENTS (start, end, eventType, globalTid, text, textId, domainId, int64Value);
            CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, correlationId, globalPid);
            CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, correlationId, globalTid);
            CREATE TABLE StringIds (id, value);
            INSERT INTO NVTX_EVENTS VALUES (1, NULL, 75, {process | 1}, 'gputrace', NULL, 1, NULL);
        """)
        for number, each in enumerate(ranges):
            row = each.start_ns, each.end_ns, process | each.thread, number, each.payload
            database.execute("INSERT INTO NVTX_EVENTS VALUES (?, ?, 60, ?, NULL, ?, 1, ?)", row)
            database.execute("INSERT INTO StringIds VALUES (?, ?)", (number, each.name))
        for number, at_ns in enumerate(launches):
            for table, owner in (("KERNEL", process), ("RUNTIME", process | ranges[0].thread)):
                row = at_ns, at_ns + 1, number, owner
                database.execute(f"INSERT INTO CUPTI_ACTIVITY_KIND_{table} VALUES (?, ?, ?, ?)", row)
        database.commit()
    return path


def test_each_exec_is_a_range_that_the_nsight_reader_knows_again(profiled, tmp_path):
    outer, inner, raises, batch, first, second, yields, between, returns, *_ = profiled
    assert [each.name for each in profiled[:9]] == [
        *("net/outer", "net/inner", "net/raises", "batched/infer", *["net/awaits (suspends)"] * 2),
        *("net/yields (suspends)", "net/inner", "net/returns"),
    ]
    assert {each.domain for each in profiled} == {"gputrace"}
    assert outer.start_ns < inner.start_ns < inner.end_ns < outer.end_ns < raises.start_ns
    assert first.start_ns < second.start_ns < first.end_ns < second.end_ns
    assert yields.end_ns > between.end_ns and yields.thread != yields.end_thread
    assert returns.thread != returns.end_thread

    tasks = {task.span_id: task for task in gputrace.load(tmp_path / "out")}
    assert Counter(each.span_id in tasks for each in profiled) == {True: len(tasks) - 3, False: 1}
    assert {task.links[0].span_id for task in tasks.values() if task.batch_size} == {batch.span_id}
    assert [tasks[each.span_id].action for each in (outer, inner, yields)] == ["outer", "inner", "yields"]
    names = Counter(each.name for each in profiled)
    assert (len(names), names["(other)"]) == (1025, 1100 - (1024 - 7))

    launches = [each.start_ns for each in (outer, inner, second, yields)]
    export = as_nsight_export(tmp_path / "run.sqlite", profiled, launches)
    assert [task.model for task in gputrace.load(export)] == ["net/outer", "net/inner", "(no label)", "net/yields"]
    groups = {group.model: group.action_id for group in spans_of_kind(export, "group")}
    assert groups == {"net/outer": outer.span_id, "net/inner": inner.span_id, "net/yields": yields.span_id}


def test_with_no_profiler_nothing_follows_execs_and_numpy_is_not_imported(python):
    python("""
        import sys, gputrace
        from gputrace.core import observers
        before = list(observers.everywhere)
        gputrace.configure(export="file:out")
        with gputrace.trace(model="net"):
            assert not {"numpy", "nvtx"} & set(sys.modules)
        import numpy
        assert "nvtx" in sys.modules and observers.everywhere == before
    """)


def test_a_profiler_is_found_without_the_environment_and_in_a_forked_child(python, tmp_path):
    source = """
        import os, sys, warnings, gputrace
        warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
        library = os.environ.pop("NVTX_INJECTION64_PATH")
        gputrace.configure(export="file:out")
        os.putenv("NVTX_INJECTION64_PATH", library)
        import nvtx
        with gputrace.trace(model="net", action="parent"):
            pass
        if not os.fork():
            with gputrace.trace(model="net", action="child"):
                pass
            os._exit(0)
        os.wait()
    """
    assert python(source, env=nvtx_tool.attached(tmp_path)).stderr == ""
    assert [each.name for each in nvtx_tool.ranges(tmp_path)] == ["net/parent", "net/child"]


def test_without_the_package_one_line_says_what_to_install(python):
    source = """
        import sys, gputrace
        sys.modules["nvtx"] = None
        gputrace.configure(export="file:out")
        for _ in range(2):
            with gputrace.trace(model="net"):
                pass
    """
    [line] = python(source, env={"NVTX_INJECTION64_PATH": "absent.so"}).stderr.splitlines()
    assert "pip install 'nvtx" in line
