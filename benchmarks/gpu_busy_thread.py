"""Device timing beside a Python thread that never lets go of the GIL. `gpu.py` and `device.py` both measure this."""

import contextlib
import statistics
import threading
import time

import gputrace

ROUNDS, ROUND_S = 7, 0.4
STREAMS, TASKS_PER_STREAM, RATE = 8, 250, 2000
LONGEST_LAG_S = 0.15


@contextlib.contextmanager
def busy_thread():
    stop = []

    def spin():
        while not stop:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        stop.append(True)
        thread.join()


def costs_us(cupy, stream, pause_s=0):
    """Wall time of a traced task that launches nothing, and of recording two of CuPy's events by hand.

    With `pause_s`, Python works for that long between tasks, as a program does, and that is left out.
    """
    start, end = cupy.cuda.Event(), cupy.cuda.Event()

    def by_hand():
        start.record(stream)
        end.record(stream)

    def mean_us(task):
        spent, count, until = 0, 0, time.perf_counter() + ROUND_S
        while (started := time.perf_counter()) < until:
            task()
            ended = time.perf_counter()
            spent, count = spent + ended - started, count + 1
            while time.perf_counter() < ended + pause_s:
                pass
        assert gputrace.flush(60)
        return spent / count * 1e6

    traced = gputrace.trace(model="m", stream=stream)(lambda: None)
    traced()
    ours, theirs = zip(*((mean_us(traced), mean_us(by_hand)) for _ in range(ROUNDS)), strict=True)
    return statistics.median(ours), statistics.median(theirs)


def polling_lag_s(new_stream, launch):
    """How long after the device the last task ends, when it finishes RATE tasks a second beside a busy thread.

    The tasks are queued beforehand, as no thread that shares the GIL could be relied on to launch at that rate.
    """
    streams = [new_stream() for _ in range(STREAMS)]
    untimed = gputrace.stats()["untimed"]
    for stream in streams:
        launch(stream, 0.3)
    for _ in range(TASKS_PER_STREAM):
        for stream in streams:
            with gputrace.trace(model="m", stream=stream):
                launch(stream, STREAMS / RATE)
    with busy_thread():
        for stream in streams:
            stream.synchronize()
        finished = time.perf_counter()
        while gputrace.stats()["pending"]:  # `flush` would hurry the polling
            time.sleep(0.002)
        lag_s = time.perf_counter() - finished
    assert gputrace.stats()["untimed"] == untimed
    return lag_s
