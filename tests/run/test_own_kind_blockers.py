"""A wait behind tasks with the waiter's own label is explained by what those ran."""

import pytest


@pytest.mark.full
@pytest.mark.alone
@pytest.mark.parametrize(("own_s", "phase"), [(0.2, "queue"), (0.9, "exec")])
def test_the_summary_names_the_child_that_took_the_blockers_time(traced, own_s, phase):
    done = traced(f"""
        import time, gputrace
        from concurrent.futures import ThreadPoolExecutor

        def handle(is_heavy):
            gputrace.trace(time.sleep, model="heavy")(0.5) if is_heavy else time.sleep({own_s})

        with ThreadPoolExecutor(1) as pool:
            pool.submit(handle, True), pool.submit(handle, False)
    """)
    assert "(mostly their heavy/sleep)" in done.said and f"of its time in {phase}" in done.said
