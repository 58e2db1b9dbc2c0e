"""`gpu_timing=sampled` times the tasks that are exported, whoever decided that."""


def test_the_tasks_that_a_parent_lets_through_are_timed_and_no_others(small):
    small("""
        os.environ.update(OTEL_TRACES_SAMPLER="parentbased_traceidratio", OTEL_TRACES_SAMPLER_ARG="0.1")
        stream = sim.stream()
        for choice, expected in ("follow", [(10, True), (0, False)]), ("ignore", [(10, True), (10, True)]):
            gputrace.configure(gpu_timing="sampled", parent_sampling=choice)
            with timed_tasks() as records:
                for flags in ("01", "00"):
                    with gputrace.trace(parent=f"00-{1:032x}-{2:016x}-{flags}", stream=stream):
                        stream.launch(0.001)
            records.sort(key=lambda record: record.start_ns)
            assert [(record.weight, record.gpu_ns is not None) for record in records] == expected, records
    """)
