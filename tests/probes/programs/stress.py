"""Sample back to back, beside finalisers, gc callbacks, and threads and coroutines that come and go."""

import asyncio
import faulthandler
import gc
import sys
import threading
import time
import weakref

from support import sanitizers

sanitizers.load_if_asked()

from gputrace.probes import collector, stacks  # noqa: E402

faulthandler.enable()
faulthandler.dump_traceback_later(100, exit=True)
seconds, is_audited = float(sys.argv[1]), "audited" in sys.argv
done, coroutines, failures, seen = threading.Event(), [], [], {"threads": 0, "coroutines": 0}
finalised = 0
threading.excepthook = sys.unraisablehook = failures.append


class Cycle:
    def __init__(self):
        self.me = self

    def __del__(self):
        global finalised
        # Letting other threads in every time, it would fall ever further behind the garbage that they make.
        if (finalised := finalised + 1) % 100 == 0:
            time.sleep(0)


class Tensor:
    pass


def descend(levels):
    Cycle()
    return descend(levels - 1) if levels else time.sleep(0)


def start_threads():
    for thread in (threads := [threading.Thread(target=descend, args=(20,)) for _ in range(4)]):
        thread.start()
    for thread in threads:
        thread.join()


async def produce():
    for _ in range(3):
        Cycle()
        yield await asyncio.sleep(0)


async def consume(levels):
    if levels:
        return await consume(levels - 1)
    return [item async for item in produce()]


async def start_coroutines():
    coroutines[:] = [consume(levels) for levels in range(6)]
    tasks = [asyncio.ensure_future(each) for each in coroutines]
    await asyncio.sleep(0)
    tasks[-1].cancel()
    await asyncio.wait(tasks)


def drop_tensor():
    tensor = Tensor()
    reference = weakref.ref(tensor)
    stacks.of_threads([threading.get_ident()])
    time.sleep(0)
    del tensor
    assert reference() is None


def switch_collector():
    for switch, is_on in ((gc.disable, False), (gc.enable, True)):
        switch()
        for _ in range(3 if not is_on else 30):
            time.sleep(0)
            assert gc.isenabled() == is_on


def sample():
    found = stacks.of_threads([thread.ident for thread in threading.enumerate() if thread.ident])
    seen["threads"] += len(found)
    for coroutine in list(coroutines):
        seen["coroutines"] += bool(stacks.of_coroutine(coroutine))


def repeat(work):
    while not done.is_set():
        work()


if is_audited:
    sys.addaudithook(lambda event, _: event in ("sys._current_frames", "object.__getattr__") and time.sleep(0))
collector.CollectionTimer().apply()
gc.callbacks.append(lambda phase, details: time.sleep(0))
gc.set_threshold(5, 9, 1000)
thresholds = gc.get_threshold()
sys.setswitchinterval(1e-5)
loop = asyncio.new_event_loop()
works = (sample, start_threads, lambda: loop.run_until_complete(start_coroutines()), drop_tensor, switch_collector)
workers = [threading.Thread(target=repeat, args=(work,)) for work in works]
for worker in workers:
    worker.start()
deadline = time.monotonic() + seconds
while not failures and (time.monotonic() < deadline or min(seen.values()) < 50):
    time.sleep(0.05)
done.set()
for worker in workers:
    worker.join()
loop.close()
assert not failures, failures
assert gc.get_threshold() == thresholds
print(seen)
