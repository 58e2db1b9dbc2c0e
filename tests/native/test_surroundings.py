"""The extension keeps to what Python would do in a process that is out of the ordinary, or stays out of it."""

import ast

import pytest

from support.paths import ROOT


def test_the_same_file_by_another_path_is_left_to_the_first_copy_too(python, tmp_path):
    (tmp_path / "link").mkdir()
    (tmp_path / "link" / "gputrace").symlink_to(ROOT / "gputrace")
    source = f"""
        import sys, gputrace as first, gputrace.testing

        with first.testing.capture() as records:
            for name in [name for name in sys.modules if name.startswith("gputrace")]:
                del sys.modules[name]
            sys.path.insert(0, {str(tmp_path / "link")!r})
            import gputrace as second

            first.trace(model="first")(int)()
        print(records[0].model, "another copy" in second.native.why_unused())
    """
    assert python(source, env={"GPUTRACE_NATIVE": 1}).stdout == "first True\n"


def test_a_free_threaded_python_never_loads_the_extension(python):
    source = """
        import sys
        sys.abiflags = "t"
        import gputrace
        print(gputrace.native.why_unused(), "gputrace.native._extension" in sys.modules)
    """
    assert python(source, env={"GPUTRACE_NATIVE": 1}).stdout == "this Python is free-threaded False\n"


def test_a_clock_that_is_replaced_as_by_freezegun_gives_every_stamp(python):
    source = """
        import itertools, threading, time, gputrace, gputrace.testing, sys

        def frozen(ticks=itertools.count(1_700_000_000 * 10**9, 10), real=time.monotonic_ns):
            return next(ticks) if threading.current_thread() is threading.main_thread() else real()

        with gputrace.testing.capture() as records:
            for module in [each for name, each in sys.modules.items() if name.startswith("gputrace")]:
                if "monotonic_ns" in vars(module):
                    module.monotonic_ns = frozen
            task = gputrace.enqueue()
            task.dequeue()
            with task.exec():
                pass
        print(records[0].queue_ns, records[0].prepare_ns, records[0].exec_ns)
    """
    assert python(source, env={"GPUTRACE_NATIVE": 1}).stdout == "10 10 10\n"


def test_tokens_are_counted_on_a_clock_that_is_frozen_beyond_64_bits(python):
    source = """
        import gputrace, gputrace.testing, sys

        with gputrace.testing.capture() as records:
            with gputrace.iteration([task := gputrace.enqueue()]):
                pass
            for module in [each for name, each in sys.modules.items() if name.startswith("gputrace.core")]:
                if "monotonic_ns" in vars(module):
                    module.monotonic_ns = lambda: 1 << 63
            task.token(), task.token(2)
            task.complete()
        print([record.output_tokens for record in records if record.kind == "task"])
    """
    assert python(source, env={"GPUTRACE_NATIVE": 1}).stdout == "[3]\n"


@pytest.mark.full
def test_execs_of_greenlets_overlap_as_those_of_threads_do(python):
    pytest.importorskip("gevent")
    source = """
        from gevent import monkey; monkey.patch_all()
        import gevent, gputrace, gputrace.testing
        from support import simulated_cuda

        def task(model, inside=int):
            with gputrace.trace(model=model, stream=stream):
                stream.launch(0.001)
                inside()

        stream = simulated_cuda.load().stream()
        with gputrace.testing.capture() as records:
            task("first", lambda: task("inside the first"))  # Python begins one, and the extension the other
            task("a", lambda: gevent.spawn(task, "b").join())
            assert gputrace.flush(30)
        print(sorted(each.model for each in records if each.gpu_overlapped))
    """
    for is_native in (0, 1):
        assert python(source, env={"GPUTRACE_NATIVE": is_native}).stdout == "['a', 'b']\n"


def test_the_stub_lists_what_the_extension_has(python):
    stub = ast.parse((ROOT / "gputrace" / "native" / "_extension.pyi").read_text()).body
    listed = [getattr(node, "name", None) or node.target.id for node in stub if not isinstance(node, ast.ImportFrom)]
    source = "from gputrace.native import _extension; print(*[name for name in dir(_extension) if name[0] != '_'])"
    assert python(source).stdout.split() == sorted(listed)
