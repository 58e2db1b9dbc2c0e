"""An iteration's device time goes to its tasks."""


def test_device_time_is_shared_out_by_sizes(simulated):
    simulated("""
        from support.engines import complete, of_kind, request
        stream = sim.stream()
        with gputrace.testing.capture() as records:
            a, b = request(), request()
            for sizes in ([30, 10], [1, 3], None):
                with gputrace.iteration([a, b], sizes=sizes, stream=stream):
                    stream.launch(0.02)
                a.token(), b.token()
            complete(a, b)  # as a rule, while the device is still at work
            completed_ns = time.time_ns()
        first, second, third = (each.gpu_ns for each in of_kind(records, "iteration"))
        shares = {each.span_id: each.gpu_share_ns for each in of_kind(records, "task")}
        a, b = (shares[link.span_id] for link in records[0].links)
        assert min(first, second, third) > 0.019e9
        assert abs(a - (first * 3 / 4 + second / 4 + third / 2)) < 1e5 and abs(a + b - first - second - third) < 1e5
        last_ns = of_kind(records, "iteration")[-1].end_ns
        assert all(last_ns <= each.end_ns <= max(last_ns, completed_ns + 10**6) for each in of_kind(records, "task"))
    """)


def test_an_iteration_that_overlaps_the_next_has_only_its_own_device_time(simulated):
    simulated("""
        from support.engines import of_kind, request
        stream = sim.stream()
        with gputrace.testing.capture() as records:
            task = request()
            blocks = [gputrace.iteration([task], stream=stream) for _ in range(2)]
            began = time.monotonic_ns()
            for block, seconds in zip(blocks, (0.1, 0.4)):
                block.__enter__()
                second_start, _ = stream.launch(seconds)
            for block in blocks:
                block.__exit__(None, None, None)
            task.complete()
        first, second = sorted(of_kind(records, "iteration"), key=lambda each: each.start_ns)
        assert 0.099e9 < first.gpu_ns < second_start - began and second.gpu_ns > 0.399e9
        assert abs(of_kind(records, "task")[0].gpu_share_ns - first.gpu_ns - second.gpu_ns) < 1e5
    """)


def test_a_fault_of_the_device_fails_the_iterations_tasks(simulated):
    simulated(
        """
        from support.engines import of_kind, request
        stream = sim.stream()
        with gputrace.testing.capture() as records:
            task = request()
            with gputrace.iteration([task], stream=stream):
                stream.launch(30)
            sim.inject_error()
        assert [(each.kind, each.result) for each in records] == [("iteration", "failed"), ("task", "failed")]
        """,
        warnings=1,
    )


def test_device_time_is_counted_once_when_an_exec_holds_its_iterations(simulated):
    simulated("""
        from support.engines import of_kind
        stream = sim.stream()
        with gputrace.testing.capture() as records, gputrace.trace(model="llm", stream=stream) as task:
            for _ in range(3):
                with gputrace.iteration([task], stream=stream):
                    stream.launch(0.02)
                task.token()
        (generation,) = of_kind(records, "task")
        assert generation.gpu_ns > 0.059e9 and abs(generation.gpu_share_ns - generation.gpu_ns) < 1e5, generation
    """)
