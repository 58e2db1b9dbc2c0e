"""A generation's device time on a real GPU."""

import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("is_overlapped", [False, True])
def test_an_iterations_device_time_goes_to_its_tasks_by_sizes(on_gpu, is_overlapped):
    on_gpu(f"""
    stream, blocks = gpu.stream(), []
    with gpu.using(stream):
        gpu.spin(0.1)
        truth = 10 * gpu.synchronised_ns(stream, 0.01)
        with timed_tasks() as records:
            tasks = [gputrace.enqueue(model="llm", size=size) for size in (3, 1)]
            for _ in range(10):
                blocks.append(gputrace.iteration(tasks, sizes=[3, 1]))
                blocks[-1].__enter__()
                gpu.spin(0.01)
                while len(blocks) > {is_overlapped}:
                    blocks.pop(0).__exit__(None, None, None)
            for block in blocks:
                block.__exit__(None, None, None)
            for task in tasks:
                task.complete()
    shares = {{task.size: task.gpu_share_ns for task in records if task.kind == "task"}}
    assert close([shares[3], shares[1]], [truth * 3 / 4, truth / 4])
    """)
