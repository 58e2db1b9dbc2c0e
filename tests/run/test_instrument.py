"""The setting `instrument`: the hooks of `gputrace run`, for a program that imports gputrace."""

import sys
import textwrap

import pytest

import gputrace
from gputrace.integrations.table import INTEGRATIONS

from support.hooked_cases import PROGRAMS

_PROBE = """
import queue
from concurrent.futures import ThreadPoolExecutor

def hooked():
    functions = {"futures": ThreadPoolExecutor.submit, "queues": queue.Queue.put}
    return [name for name, function in functions.items() if hasattr(function, "__wrapped__")]

def work(function):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()
"""


def probing(source):
    return _PROBE + textwrap.dedent(source)


def test_hooks_follow_the_setting_though_their_libraries_were_imported_first(python, script, tmp_path):
    python(
        probing("""
        import pathlib, sys, time, gputrace

        gputrace.configure(export="file:out")
        assert hooked() == [] and "gputrace.integrations.table" not in sys.modules
        for value, names, function in [
            ("auto", ["futures", "queues"], dict),
            ("queues", ["queues"], set),
            (["futures", "pytorch"], ["futures"], list),
            (None, [], set),
            ("Queues, futures", ["futures", "queues"], tuple),
        ]:
            gputrace.configure(instrument=value)
            assert hooked() == names, (value, hooked())
            work(function)
        assert "torch" not in sys.modules
        gputrace.shutdown()
        assert hooked() == []
        gputrace.configure(settings_file="settings.toml")
        assert hooked() == []
        pathlib.Path("settings.toml").write_text('instrument = ["queues"]')
        while hooked() != ["queues"]:
            time.sleep(0.01)
        """)
    )
    assert [task.action for task in gputrace.load(tmp_path / "out")] == ["dict", "list", "tuple"]


def test_a_library_that_is_imported_while_its_hooks_are_off_gets_them_later(python):
    python("""
        import gputrace
        gputrace.configure(instrument="futures"), gputrace.configure(instrument="off")
        from concurrent.futures import ProcessPoolExecutor
        assert not hasattr(ProcessPoolExecutor.submit, "__wrapped__")
        gputrace.configure(instrument="futures")
        assert not hasattr(ProcessPoolExecutor.submit.__wrapped__, "__wrapped__")
    """)


def test_variables_need_only_the_import(python, tmp_path):
    python(probing("import gputrace; work(dict)"), env={"GPUTRACE_EXPORT": "file:out", "GPUTRACE_INSTRUMENT": "auto"})
    assert [task.action for task in gputrace.load(tmp_path / "out")] == ["dict"]


def test_a_wrong_name_lists_the_names_of_all_integrations():
    with pytest.raises(gputrace.ConfigError, match="pytroch") as caught:
        gputrace.configure(instrument="asgi,pytroch")
    listed = str(caught.value).rstrip(".").rpartition(": ")[2].split(", ")
    assert {name for integration in INTEGRATIONS for name in integration.names} <= set(listed)


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "variable", "names"),
    [
        (["--instrument", "queues"], "", ["queues"]),
        (["--instrument", "off"], "auto", []),
        ([], "futures", ["futures"]),
        (["--no-auto"], "auto", []),
        (["--no-auto", "--instrument", "futures"], "", ["futures"]),
    ],
)
def test_under_run_a_value_narrows_the_hooks(traced, flags, variable, names):
    assert traced(probing("print(hooked())"), *flags, env={"GPUTRACE_INSTRUMENT": variable}).stdout == f"{names}\n"


@pytest.mark.full
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_children_inherit_it(python, tmp_path, method):
    python(
        probing(f"""
        if __name__ == "__main__":
            import multiprocessing, gputrace
            from concurrent.futures import ProcessPoolExecutor
            gputrace.configure(export="file:out", instrument="futures")
            with ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:
                assert pool.submit(hooked).result() == ["futures"]
                pool.submit(work, dict).result()
        """)
    )
    assert sorted(task.action for task in gputrace.load(tmp_path / "out")) == ["dict", "hooked", "work"]


@pytest.mark.full
def test_a_process_pool_works_where_its_workers_cannot_import_gputrace(traced, run, script):
    run(sys.executable, "-m", "venv", "--without-pip", "bare")
    program = script("""
        import os
        if __name__ == "__main__":
            del os.environ["PYTHONPATH"]
            import multiprocessing
            from concurrent.futures import ProcessPoolExecutor
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(pool.submit(abs, -2).result())
    """)
    assert traced(["bare/bin/python", program]).stdout == "2\n"


@pytest.mark.full
def test_pytorch_is_traced_and_compiles_though_it_was_imported_first(python):
    python(f"""
        import sys
        sys.path.insert(0, {str(PROGRAMS)!r})
        import gputrace, torch_cases
        gputrace.configure(instrument="auto")
        torch_cases.case_only_the_outermost_call_is_a_task_with_its_rows()
        torch_cases.check_compiled_api(between=lambda: None)
    """)
