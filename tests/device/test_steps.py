"""How the time of a step or a group is divided while its streams are busy."""


def test_a_wait_for_the_stream_is_the_devices_and_the_time_after_it_is_not(simulated):
    simulated("""
        from collections import Counter
        from gputrace.schema.causes import from_text
        stream = sim.stream()
        with timed_tasks() as records:
            with gputrace.step():
                _, _, end = run_task(stream, 0.3)
            with gputrace.step():  # the last one's work goes on
                left_ns = end - time.monotonic_ns()
                stream.synchronize()
                assert gputrace.flush(30)
                time.sleep(0.3)
        times = Counter()
        for cause, time_ns in from_text(records[-1].causes).items():
            times[cause.kind] += time_ns
        assert records[-1].step_number == 2 and times["device"] > left_ns / 2 and times["code"] > 0.15e9, times
    """)


def test_a_groups_wait_for_its_own_task_on_another_stream_is_that_tasks_work(simulated):
    simulated("""
        from gputrace.schema.causes import Cause, from_text
        upload, compute = sim.stream(), sim.stream()
        with timed_tasks() as records:
            with gputrace.group():
                run_task(upload, 0.3, model="copy")
                compute.launch(0.3)  # holds the stream as a wait for the upload's event would
                run_task(compute, 0.01, model="net")
        [group] = [record for record in records if record.kind == "group"]
        assert from_text(group.causes)[Cause("work", "copy/run_task")] > 0.29e9, group.causes
    """)
