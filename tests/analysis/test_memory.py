"""Running out of device memory, and the allocator's retries, from the program to the report."""

import contextlib
import threading

import pytest

import gputrace

from support.scenes import MS, batch, span

GIB, MIB = 1 << 30, 1 << 20
CACHING = (
    "CUDA out of memory. Tried to allocate {}. GPU 0 has a total capacity of 80.00 GiB of which 512.00 MiB is free. "
    "Including non-PyTorch memory, this process has 79.00 GiB memory in use. {}Of the allocated memory {} is "
    "allocated by PyTorch, {}and {} is reserved by PyTorch but unallocated. If reserved but unallocated memory is large"
)
FULL = CACHING.format("2.00 GiB", "", "78.00 GiB", "", "256.00 MiB")
ASYNC = (
    "Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated     : 3.00 GiB\n"
    "Requested               : 1.50 MiB\nDevice limit            : 4.00 GiB\nFree (according to CUDA): 0 bytes"
)
CUPY = "Out of memory allocating 1,000 bytes (allocated so far: 2,000,000 bytes, limit set to: 2,000,500 bytes)."
FIGURES = {"requested": 2 * GIB, "allocated": 78 * GIB, "reserved": 78 * GIB + 256 * MIB}
FIGURES |= {"free": 512 * MIB, "capacity": 80 * GIB}


def fail(error, **labels):
    with contextlib.suppress(BaseException), gputrace.trace(**{"model": "llm", "action": "prefill"} | labels):
        raise error


def linked(outer, **links):
    for name, inner in links.items():
        setattr(outer, f"__{name}__", inner)
    return outer


@pytest.mark.parametrize(
    ("error", "allocator", "figures"),
    [
        (RuntimeError(FULL), "PyTorch", FIGURES),
        (RuntimeError("Caught it in a worker.\n" + "  File x\n" * 9000 + FULL), "PyTorch", FIGURES),
        (linked(ValueError("CUDA out of memory"), cause=RuntimeError(FULL)), "PyTorch", FIGURES),
        (linked(KeyError(3), context=linked(OSError(), cause=RuntimeError(FULL))), "PyTorch", FIGURES),
        (ExceptionGroup("several", [KeyError(), RuntimeError(FULL)]), "PyTorch", FIGURES),
        (
            RuntimeError(
                CACHING.format("2.00 GiB", "40.00 GiB allowed; ", "78.00 GiB", "with 1.00 GiB in pools, ", "256.00 MiB")
            ),
            "PyTorch",
            FIGURES | {"limit": 40 * GIB},
        ),
        (
            RuntimeError(ASYNC),
            "PyTorch",
            {"requested": 3 * MIB // 2, "allocated": 3 * GIB, "capacity": 4 * GIB, "free": 0},
        ),
        (MemoryError(CUPY), "CuPy", {"requested": 1000, "reserved": 2_000_000, "limit": 2_000_500}),
        (RuntimeError("CUDA error: out of memory"), "CUDA", {}),
        (RuntimeError(f"CUDA out of memory. Tried to allocate {'9' * 24} GiB"), "PyTorch", {}),
    ],
)
def test_a_failure_carries_the_allocators_figures(records, error, allocator, figures):
    fail(error, size=7, attributes={"tenant": "a"})
    expected = {"tenant": "a", "oom.allocator": allocator, "oom.size": 7, "oom.running_count": 0}
    assert records[0].attributes == expected | {f"oom.{name}_bytes": size for name, size in figures.items()}
    assert records[0].error_type == type(error).__name__


def test_other_failures_carry_nothing(records):
    cycle = ValueError("bad memory layout")
    for error in (MemoryError(), RuntimeError("DefaultCPUAllocator: not enough memory"), linked(cycle, cause=cycle)):
        fail(error)
    assert [(each.result, each.attributes) for each in records] == [("failed", {})] * 3


def test_the_report_and_the_trace_say_what_else_was_running(gputrace_command, tmp_path):
    gputrace.configure(export=f"file:{tmp_path}")
    began, may_end = threading.Event(), threading.Event()

    def neighbour():
        waiting = [gputrace.enqueue(model="rerank", action="infer", size=4) for _ in range(3)]
        with gputrace.trace(model="handler"), gputrace.batch(waiting):
            began.set()
            may_end.wait()

    for size in range(20):
        with gputrace.trace(model="llm", action="prefill", size=size):
            pass
    thread = threading.Thread(target=neighbour)
    thread.start()
    began.wait()
    route, model = (
        gputrace.trace(model="route", action="post"),
        gputrace.trace(model="llm", action="prefill", size=9000),
    )
    with contextlib.suppress(RuntimeError), gputrace.group(model="chat"), route, model:
        raise RuntimeError(FULL)
    may_end.set()
    thread.join()
    gputrace.shutdown()

    result = gputrace_command("report", tmp_path, "--json")
    inner, outer = result["failures"]
    noted = {"allocator": "PyTorch", "limit_bytes": None} | {f"{name}_bytes": size for name, size in FIGURES.items()}
    noted |= {"size": 9000, "running_count": 1, "running": ["rerank/infer of size 12"]}
    assert (inner["out_of_memory"], outer["out_of_memory"]) == (noted, noted | {"size": None})
    figures = (
        "PyTorch was asked for 2.00 GiB, had 78.0 GiB in use and held 78.2 GiB in all; 512.0 MiB of the device's "
        "80.0 GiB was free. The exec's size was 9,000, and it ran beside 1 other exec (rerank/infer of size 12)."
    )
    [trace_id] = inner["trace_ids"]
    text = f"llm/prefill ran out of device memory in 1 task, in trace {trace_id}. {figures}"
    finding = {"kind": "out_of_memory", "text": f"{text} The largest recorded size that succeeded is 19."}
    assert (
        [each for each in result["findings"] if each["kind"] == "out_of_memory"] == result["findings"][:1] == [finding]
    )
    assert "Nothing stands out" not in gputrace_command("report", tmp_path)
    drawn = " ".join(gputrace_command("report", tmp_path, "--trace-id", trace_id).split())
    assert f"llm/prefill ran out of device memory. {figures}" in drawn and drawn.count("ran out") == 1
    assert gputrace_command("report", tmp_path, "--json", "--trace-id", trace_id)["trace"][-1]["out_of_memory"] == noted
    assert "ran out" not in gputrace_command("report", tmp_path, "--model", "rerank")


def test_the_members_of_a_batch_and_of_an_iteration_carry_its_figures(records):
    for verb in (gputrace.batch, gputrace.iteration):
        tasks = [gputrace.enqueue(model="llm", size=size) for size in (3, 4)]
        with contextlib.suppress(RuntimeError), verb(tasks):
            raise RuntimeError(FULL)
        if verb is not gputrace.batch:
            for task in tasks:
                task.complete()
    members = [each.attributes for each in records if each.kind == "task"]
    assert [(each["oom.requested_bytes"], each["oom.running_count"]) for each in members] == [(2 * GIB, 0)] * 4
    assert [each["oom.size"] for each in members[:2]] == [7, 7]


@pytest.mark.parametrize(
    ("requested", "allocated", "unallocated", "said"),
    [
        ("2.00 GiB", "78.00 GiB", "256.00 MiB", "running in the process."),
        ("2.00 GiB", "70.00 GiB", "8.00 GiB", "try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."),
        ("2.00 GiB", "9.00 GiB", "512.00 MiB", "70.0 GiB, was held by other processes or libraries."),
        ("90.00 GiB", "9.00 GiB", "512.00 MiB", "That one allocation could never fit."),
    ],
)
def test_it_says_only_what_the_figures_prove(records, report, requested, allocated, unallocated, said):
    fail(RuntimeError(CACHING.format(requested, "", allocated, "", unallocated)))
    assert report(list(records), "--json")["findings"][0]["text"].endswith(said)


def test_a_programs_own_attributes_of_the_same_names_do_no_harm(says):
    attributes = {"oom.allocator": 3, "oom.free_bytes": "x", "oom.running": 1.5, "allocator.retries": "many"}
    assert "3 gave no figures" in says([span(0, run=MS, result="failed", attributes=attributes)])


def execs(slow_ms, retried=5):
    """100 batches of two. The first ten are slow, and some of those retried."""
    for number in range(100):
        attributes = {"allocator.retries": 2, "allocator.peak_bytes": 3 * GIB} if number < retried else {}
        at, run = number * 100 * MS, (slow_ms if number < 10 else 4) * MS
        yield from batch([at, at], at, run, attributes=attributes)


def test_the_report_says_when_retries_go_with_slow_execs(report, says):
    records = list(execs(40))
    assert (
        "retried in 5 of the 10 slow recorded execs of embed/infer. An exec with a retry took 40.0 ms, against 4.00 ms"
        in says(records)
    )
    assert "2 allocator retries, new peak of 3.00 GiB" in says(records, "--trace-id", records[1].trace_id)
    [member] = report(records, "--json", "--trace-id", records[1].trace_id)["trace"]
    assert (member["allocator_retries"], member["allocator_peak_bytes"]) == (2, 3 * GIB)
    assert "retried" not in says(list(execs(6))) + says(list(execs(40, retried=2)))


@pytest.mark.full
def test_the_real_libraries_exceptions_are_known(python):
    python("""
        import contextlib, cupy, torch, gputrace, gputrace.testing
        with gputrace.testing.capture() as records:
            for error in (cupy.cuda.memory.OutOfMemoryError(10**9, 2 * 10**9), torch.cuda.OutOfMemoryError("no more")):
                with contextlib.suppress(Exception), gputrace.trace(model="net", stream=False):
                    raise error
            found = [[r.attributes.get(f"oom.{key}") for key in ("allocator", "requested_bytes")] for r in records]
        assert found == [["CuPy", 10**9], ["PyTorch", None]], found
    """)
