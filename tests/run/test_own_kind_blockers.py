"""A wait behind tasks with the waiter's own label is explained by what those ran."""

import json

import pytest


@pytest.mark.full
def test_the_cause_is_the_child_that_took_the_blockers_time(traced, cli):
    traced("""
        import time, gputrace
        from concurrent.futures import ThreadPoolExecutor

        def handle(is_heavy):
            gputrace.trace(time.sleep, model="heavy")(0.8) if is_heavy else time.sleep(0.4)

        with ThreadPoolExecutor(1) as pool:
            pool.submit(handle, True), pool.submit(handle, False)
    """)
    [handle] = [group for group in json.loads(cli("report", "out", "--json").stdout)["groups"] if not group["model"]]
    assert next((cause["kind"], cause["name"]) for cause in handle["tail"]["causes"]) == ("queue", "heavy/sleep")
