"""Waiting on a condition, in place of a sleep."""

import time


def wait_until(condition, timeout=60, what=None):
    """Return the first true result of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or condition}"
        time.sleep(0.005)
    return result
