"""The hooks of `gputrace run` on a real GPU."""

import pytest

pytestmark = pytest.mark.gpu
with_cupy = pytest.mark.parametrize("framework", ["CuPy"])
with_torch = pytest.mark.parametrize("framework", ["PyTorch"])

IN_TURN = """
    def sleep():
        time.sleep(0.01)

    def in_turn(*functions):
        with ThreadPoolExecutor(1) as pool:
            for function in functions:
                pool.submit(function).result()
"""


def timed(tasks):
    return [task.action for task in tasks if task.gpu_ns is not None]


@with_cupy
def test_cupy_work_in_a_pool_is_timed_and_waiting_is_not(under_run):
    tasks = under_run(f"""{IN_TURN}
    cupy, stream = gpu.cupy, gpu.stream()
    x = cupy.ones(1024)
    kernel = cupy.RawKernel('extern "C" __global__ void noop() {{}}', "noop")

    def allocates():
        assert float(cupy.arange(5).sum()) == 10

    def in_place():
        cupy.add(x, 1, out=x)

    def launches():
        kernel((1,), (1,), ())

    def enters_a_stream():
        with stream:
            gpu.spin(0.05)

    in_turn(sleep, allocates, sleep, in_place, launches, enters_a_stream, sleep)
    """)
    assert timed(tasks) == ["allocates", "in_place", "launches", "enters_a_stream"]
    assert tasks[-2].gpu_share_ns > 15e6 and tasks[-2].stream != tasks[1].stream


@with_torch
def test_pytorch_work_in_a_pool_is_timed_and_waiting_is_not(under_run):
    tasks = under_run(f"""{IN_TURN}
    torch, stream, other = gpu.torch, gpu.stream(), gpu.stream()
    x = torch.ones(64, 64, device="cuda")
    on_gpu, on_cpu = torch.nn.Linear(64, 64).cuda(), torch.nn.Linear(64, 64)

    def operators():
        assert (x @ x).sum().item() == 64**3

    def makes_a_tensor():
        torch.ones(8, device="cuda").sum().item()

    def module():
        on_gpu(x)

    def module_on_the_cpu():
        on_cpu(torch.ones(64))

    def sets_a_stream():
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)

    def enters_a_stream():
        with other:
            torch.cuda._sleep(50_000_000)

    def compiled():
        def with_a_stream(x):
            with torch.cuda.stream(stream):
                return x + 1

        torch.compile(with_a_stream, fullgraph=True, backend="eager")(x)

    in_turn(sleep, operators, sleep, makes_a_tensor, module, module_on_the_cpu, sets_a_stream, enters_a_stream, sleep)
    in_turn(compiled)
    """)
    assert timed(tasks) == [
        *("operators", "makes_a_tensor", "module", "forward", "sets_a_stream", "enters_a_stream", "compiled")
    ]
    on_streams = [task for task in tasks if task.action.endswith("_a_stream")]
    assert all(task.gpu_share_ns > 10e6 for task in on_streams) and len({task.stream for task in on_streams}) == 2


@with_cupy
def test_cupys_kernels_are_tasks_when_asked_for(under_run):
    source = """
        cupy = gpu.cupy
        raw = cupy.RawKernel('extern "C" __global__ void noop() {}', "noop")
        add = cupy.ElementwiseKernel("T x", "T y", "y = x + 1", "add_one")
        total = cupy.ReductionKernel("T x", "T y", "x", "a + b", "y = a", "0", "total")
        with gpu.stream():
            x = cupy.ones(1024)
            raw((1,), (1,), ())
            assert total(add(x)).get() == 2048
    """
    assert timed(under_run(source, "--cupy-kernels")) == ["noop", "add_one", "total"]


@with_torch
def test_a_module_is_timed_on_its_own_device_and_can_be_captured(under_run):
    tasks = under_run("""
        torch = gpu.torch
        last = torch.device("cuda", gpu.device_count() - 1)
        net, x, graph = torch.nn.Linear(64, 64).to(last), torch.ones(8, 64, device=last), torch.cuda.CUDAGraph()
        with torch.no_grad():
            expected = net(x)
            with torch.cuda.device(last), torch.cuda.graph(graph):
                y = net(x)
        graph.replay()
        assert torch.allclose(y, expected)
        gputrace.trace(model=str(last), stream=False)(int)()
    """)
    assert [(task.size, task.device) for task in tasks[:2]] == [(8, tasks[2].model), (8, None)]
