"""The kit's tests/conftest.py. It saves each test's outcome at once, so that a run that is killed keeps them."""

import json
from pathlib import Path

import pytest

pytest_plugins = ["support.process_fixtures"]

_OUTCOMES = Path(__file__).with_name("outcomes.jsonl")


def _save(name: str, outcome: str) -> None:
    with _OUTCOMES.open("a") as file:
        print(json.dumps([name, outcome]), file=file)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _save(report.nodeid, report.outcome)


def pytest_runtest_logstart(nodeid: str) -> None:
    _save(nodeid, "unfinished")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _save(report.nodeid, report.outcome)
