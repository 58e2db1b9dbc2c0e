"""The causes of an outermost group's time, in a program that only imports gputrace."""

import threading
import time
import weakref

import gputrace

from support.scraping import scrape
from support.servers import free_ports


class Model:
    def __init__(self):
        self.lock = threading.Lock()

    def run(self, entered=None, leave=None):
        with self.lock:
            if entered:
                entered.release()
                leave.wait()


def wait_behind(*models):
    """Return the group of a call that waits for the first model, while other threads hold all of them."""
    entered, leave = threading.Semaphore(0), threading.Event()
    with gputrace.testing.capture() as records:
        for model in models:
            threading.Thread(target=gputrace.trace(model="holder")(model.run), args=(entered, leave)).start()
            entered.acquire()
        threading.Timer(0.3, leave.set).start()
        with gputrace.group(action="request"):
            models[0].run()
    return next(record for record in records if record.kind == "group")


def test_a_lock_is_named_with_its_holder():
    group = wait_behind(Model())
    assert (group.cause_kind, group.cause_name) == ("lock", "holder/run")
    assert group.cause_where.startswith("test_groups.py:") and group.total_ns / 2 < group.cause_ns <= group.total_ns


def test_nobody_is_named_where_two_locks_have_the_same_text():
    group = wait_behind(Model(), Model())
    assert (group.cause_kind, group.cause_name) == ("lock", None)


def test_the_watchdog_keeps_nothing_of_a_frame_that_it_saw():
    class Tensor:
        pass

    with gputrace.testing.capture() as records, gputrace.group():
        tensor = Tensor()
        reference = weakref.ref(tensor)
        time.sleep(0.2)
        del tensor
        assert reference() is None
    assert records[0].cause_kind == "code"


def test_metrics_count_a_units_time_by_kind():
    [port] = free_ports(1)
    gputrace.configure(metrics=f"prometheus:{port}", sample_rate=0)
    group = wait_behind(Model())
    gputrace.flush()
    page = scrape(port)
    assert page.sum("cause_time_seconds_total", cause_kind="lock") >= group.cause_ns / 1e9 * 0.999
    assert abs(page.sum("cause_time_seconds_total") - group.total_ns / 1e9) < 1e-6
