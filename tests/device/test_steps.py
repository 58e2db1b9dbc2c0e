"""A step's host time is the device's while the stream is still busy."""


def test_a_wait_for_the_stream_is_the_devices_and_the_time_after_it_is_not(simulated):
    simulated("""
        from collections import Counter
        from gputrace.schema.causes import from_text
        stream = sim.stream()
        with timed_tasks() as records:
            with gputrace.step():
                run_task(stream, 0.3)
            with gputrace.step():  # the last one's work goes on
                stream.synchronize()
                time.sleep(0.3)
        times = Counter()
        for cause, time_ns in from_text(records[-1].causes).items():
            times[cause.kind] += time_ns
        assert records[-1].step_number == 2 and min(times["device"], times["code"]) > 0.15e9, times
    """)
