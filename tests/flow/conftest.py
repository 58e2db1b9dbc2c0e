import contextlib

import pytest

import gputrace.testing
from gputrace.flow import Executor


@pytest.fixture
def executor():
    executor = Executor(2)
    yield executor
    executor.shutdown(cancel_futures=True)


@pytest.fixture(params=["on", "off"])
def on_or_off(request):
    with gputrace.testing.capture() if request.param == "on" else contextlib.nullcontext():
        yield
