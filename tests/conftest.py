"""Fixtures for every test. Those of one area live in that area's own conftest.py."""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import gputrace

from support.paths import SHARED

pytest_plugins = ["support.process_fixtures", "support.server_fixtures"]

# A shell starts a background job with Ctrl-C ignored, and the programs under test would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def nothing_is_left_for_the_next_test():
    before = {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
    yield
    gputrace.shutdown()
    assert {name: value for name, value in os.environ.items() if name.startswith("PYTHON")} == before


@pytest.fixture
def shared():
    """The folder of outside data and tools beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip(f"the outside data is not in {SHARED}")
    return SHARED


@pytest.fixture
def records():
    with gputrace.testing.capture() as captured:
        yield captured


@pytest.fixture
def warnings_logged(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.name == "gputrace"]
