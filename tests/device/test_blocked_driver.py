"""A driver that blocks stops only the threads that call it."""

import pytest

# Whatever waited for the driver with the GIL held would keep the callback from ever returning.
UNDER_LOCK = """
    import faulthandler
    faulthandler.dump_traceback_later(60, exit=True)

    def while_locked(work):
        '''Start `work` on a thread while the driver's lock is held, and go on running Python meanwhile.'''
        entered, thread = threading.Event(), threading.Thread(target=lambda: (entered.set(), work()))

        def callback():
            thread.start()
            entered.wait()
            for _ in range(40):  # each wakes with the GIL, and together they outlast a poll
                time.sleep(0.002)

        sim.call_under_lock(callback)
        thread.join()
"""


def test_no_driver_call_holds_the_gil(simulated):
    simulated(f"""{UNDER_LOCK}
    from gputrace.flow import Executor

    stream = sim.stream()
    fake_cupy(sim.default_stream())

    @gputrace.trace(model="ends", stream=stream)
    def suspended():
        yield

    with timed_tasks() as records, Executor(1) as executor:
        while_locked(lambda: run_task(stream, model="first"))
        while_locked(lambda: run_task(stream, model="warm"))
        while_locked(lambda: run_task_by_default(sim.default_stream(), model="default"))
        next(generator := suspended())
        while_locked(lambda: list(generator))
        run_task(stream, 0.05, model="polled")
        while_locked(gputrace.flush)
        while_locked(lambda: executor.options(stream=stream, model="step").submit(int).result())
    assert len(records) == 6 and all(task.gpu_ns is not None for task in records), records
    """)


def test_flush_keeps_its_timeout_and_host_tasks_go_on_while_the_driver_is_blocked(simulated):
    simulated("""
        stream, seen = sim.stream(), []

        def callback():
            resume.set()
            with gputrace.trace(model="host", stream=False):
                pass
            seen.append((gputrace.flush(0.05), [task.model for task in records]))

        with gputrace.testing.capture() as records, paused_poller() as resume:
            run_task(stream, 0.05, model="pending")
            sim.call_under_lock(callback)
        assert seen == [(False, ["host"])] and records[1].gpu_ns >= 49.9e6
    """)


def test_an_interrupt_in_a_blocked_record_leaves_the_stream_timed(simulated):
    simulated("""
        import signal

        stream, is_held, main = sim.stream(), threading.Event(), threading.get_ident()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.setswitchinterval(60)  # so that the other thread sees this one only where it blocks
        is_native = os.environ["GPUTRACE_NATIVE"] == "1"  # whose record is over before the handler runs

        def interrupt():
            is_held.set()
            place = f"capture{os.sep}trace.py" if is_native else f"{os.sep}cuda{os.sep}"
            wait_until(lambda: place in sys._current_frames()[main].f_code.co_filename)
            signal.pthread_kill(main, signal.SIGINT)

        with gputrace.testing.capture() as records:
            try:
                with gputrace.trace(model="interrupted", stream=stream):
                    threading.Thread(target=sim.call_under_lock, args=[interrupt]).start()
                    is_held.wait()
            except KeyboardInterrupt as error:
                kept = error  # with its frames, as a notebook does
            run_task(stream, model="next")
            assert gputrace.flush(30) and kept
        assert {task.model: task.gpu_ns is not None for task in records} == {"interrupted": is_native, "next": True}
    """)


@pytest.mark.full
def test_many_threads_and_streams_leave_every_task_timed_and_no_time_counted_twice(simulated):
    simulated("""
        from concurrent.futures import ThreadPoolExecutor

        sys.setswitchinterval(1e-5)
        streams = [sim.stream(device=number % 2) for number in range(3)]

        def work(seed):
            for number in range(400):
                run_task(streams[(seed + number) % 3], 2e-5)

        started = time.monotonic_ns()
        with timed_tasks() as records, ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
        assert len(records) == 3200 and all(0 <= task.gpu_share_ns <= task.gpu_ns for task in records)
        for name in {task.stream for task in records}:
            assert sum(task.gpu_share_ns for task in records if task.stream == name) <= time.monotonic_ns() - started
    """)
