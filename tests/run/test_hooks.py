"""The automatic hooks. The cases themselves are in programs/, and each file runs once under `gputrace run`."""

import functools

import pytest

from support.hooked_cases import PROGRAMS, names_in, outcomes

pytestmark = pytest.mark.xdist_group("hooks")  # or each worker would run each file


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    run = functools.cache(lambda program: outcomes(program, tmp_path_factory.mktemp("cases")))

    def check(program, case):
        if failure := run(program)[case]:
            pytest.fail(failure, pytrace=False)

    return check


@pytest.mark.parametrize("case", names_in("queue_cases.py"))
def test_queues(check, case):
    check("queue_cases.py", case)


@pytest.mark.parametrize("case", names_in("pool_cases.py"))
def test_thread_pools(check, case):
    check("pool_cases.py", case)


@pytest.mark.full
def test_pytorch(tmp_path):
    """One test, so that parallel workers do not each pay for PyTorch's compiler."""
    failures = outcomes("torch_cases.py", tmp_path)
    assert list(failures) == names_in("torch_cases.py")
    assert not any(failures.values()), "\n".join(filter(None, failures.values()))


@pytest.mark.full
def test_the_api_compiles_once_though_tracing_is_turned_on_later(python):
    python(f"""
        import sys
        sys.path.insert(0, {str(PROGRAMS)!r})
        import gputrace, torch_cases
        torch_cases.check_compiled_api(between=lambda: gputrace.configure(export="file:traces"))
    """)
