"""The automatic hooks. The cases themselves are in programs/, and run once under `gputrace run`."""

import pytest

from support.hooked_cases import PROGRAMS, check_cases, names_in, outcomes

STANDARD_LIBRARY = ("queue_cases", "queue_batch_cases", "pool_cases")


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return outcomes(tmp_path_factory.mktemp("cases"), *STANDARD_LIBRARY)


@pytest.mark.xdist_group("hooks")  # or each worker would run them all
@pytest.mark.parametrize("case", names_in(*STANDARD_LIBRARY))
def test_queues_and_thread_pools(failures, case):
    if failures[case]:
        pytest.fail(failures[case], pytrace=False)


@pytest.mark.full
@pytest.mark.timeout(600)
def test_pytorch(tmp_path):
    """One test, so that parallel workers do not each pay for PyTorch's compiler."""
    check_cases(tmp_path, "torch_cases")


@pytest.mark.full
def test_the_api_compiles_once_though_tracing_is_turned_on_later(python):
    python(f"""
        import sys
        sys.path.insert(0, {str(PROGRAMS)!r})
        import gputrace, torch_cases
        torch_cases.check_compiled_api(between=lambda: gputrace.configure(export="file:traces"))
    """)
