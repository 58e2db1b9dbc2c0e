import pytest

import gputrace


@pytest.fixture
def records():
    with gputrace.testing.capture() as captured:
        yield captured


@pytest.fixture
def warnings_logged(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.name == "gputrace"]
