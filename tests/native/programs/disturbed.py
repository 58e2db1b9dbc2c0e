"""Make tasks while other code cuts in wherever Python lets it: python disturbed.py HOW STEPS"""

import gc
import logging
import os
import signal
import sys
import threading
import warnings

from support import sanitizers

sanitizers.load_if_asked()

from workload import Workload

import gputrace

from support import simulated_cuda
from support.waiting import wait_until

how, steps = sys.argv[1], int(sys.argv[2])
streams = [] if how == "forks" else [simulated_cuda.load().stream()]  # a forked child cannot use CUDA
traced = gputrace.trace(model="cuts in", stream=streams[0] if streams else None)(int)
cuts, children, parent = 0, [], os.getpid()


def cut_in(*_):
    """Trace, and end the task that was cut into, as a finaliser that holds its handle might."""
    global cuts
    cuts += 1
    traced()
    gputrace.enqueue(model="dropped")
    if cuts % 5 == 0:
        gputrace.current_task().cancel()
    if how == "forks" and cuts % 199 == 0 and len(children) < 8 and os.getpid() == parent:
        children.append(os.fork())


class Garbage:
    """Each collection finalises one and leaves another, so on 3.11 nearly every allocation runs `cut_in`."""

    is_wanted = True

    def __init__(self):
        self.itself = self

    def __del__(self):
        if Garbage.is_wanted:
            if threading.current_thread() is threading.main_thread():
                cut_in()
            Garbage()


def work(seed):
    workload = Workload(seed, streams)
    for _ in range(steps):
        workload.step()
        if os.getpid() != parent:  # the child has finished the call that it was forked in
            traced()
            os._exit(0 if gputrace.flush(60) else 1)


def with_finalisers():
    Garbage()
    gc.set_threshold(3, 1, 1000)
    work(1)
    Garbage.is_wanted = False
    gc.set_threshold(700)


def with_signals():
    def on_alarm(*_):
        cut_in()
        signal.setitimer(signal.ITIMER_REAL, 0.00003 * is_working)

    is_working = True
    signal.signal(signal.SIGALRM, on_alarm)
    on_alarm()
    work(2)
    is_working = False
    signal.setitimer(signal.ITIMER_REAL, 0)


def with_threads():
    sys.setswitchinterval(1e-6)
    threads = [threading.Thread(target=work, args=[seed]) for seed in range(3)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        cut_in()


def with_interrupts():
    def by_hand():
        with gputrace.enqueue().exec(stream=streams[0]):
            pass

    global cuts
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for call in (traced, by_hand, gputrace.trace(lambda: traced())) * (steps // 3):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.00005)
            while True:
                call()
        except KeyboardInterrupt:
            cuts += 1
            assert gputrace.current_task().traceparent == ""


class Faults(logging.Handler):
    def emit(self, record):
        if "internal error" in record.getMessage():
            print(record.getMessage(), file=sys.stderr)


warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
logging.getLogger("gputrace").addHandler(Faults())
gputrace.configure(sample_rate=0, buffer_size=10**6)
globals()["with_finalisers" if how == "forks" else f"with_{how}"]()
if os.getpid() != parent:
    os._exit(0)
assert [os.waitpid(child, 0)[1] for child in children] == [0] * len(children) and bool(children) == (how == "forks")
# The handles that a workload kept go with a collection, which does nothing while another thread is in one.
wait_until(lambda: (gc.collect(), gputrace.stats()["pending"])[1] == 0, what="the last task to end")
assert gputrace.flush(60) and cuts >= steps / 2, cuts
stats = gputrace.stats()
print("pending", stats["pending"], "untimed", stats["untimed"])
