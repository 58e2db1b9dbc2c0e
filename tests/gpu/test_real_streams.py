"""Each library's way to name a stream, or to say that work is done, on a real GPU."""

import importlib.util

import pytest

pytestmark = pytest.mark.gpu
with_cupy = pytest.mark.parametrize("framework", ["CuPy"])


def need_module(name):
    """It is not imported here, where it could start CUDA."""
    if not importlib.util.find_spec(name.partition(".")[0]) or not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")


@pytest.mark.parametrize("framework", ["PyTorch"])
def test_pytorchs_stream_for_any_device_is_timed_and_waited_for(on_gpu):
    on_gpu("""
        from gputrace.flow import Executor

        gpu.stream(), gpu.spin(0)
        stream = gpu.torch.Stream(device="cuda")
        with timed_tasks() as records, Executor(1) as executor:
            with gputrace.trace(model="named", stream=stream), gpu.using(stream):
                gpu.spin(0.05)
            executor.options(stream=stream).submit(gpu.spin, 0.05).result()
            assert stream.query()
        assert [task.gpu_ns > 15e6 for task in records] == [True, True] and records[0].stream == records[1].stream
    """)


@with_cupy
def test_cuda_cores_default_streams_are_timed_on_a_new_thread(on_gpu):
    need_module("cuda.core")
    on_gpu("""
        import cuda.core

        def work(stream, same):
            with gputrace.trace(model="m", stream=stream), same:
                gpu.spin(0.05)

        gpu.spin(0)
        with timed_tasks() as records:
            on_thread(work, cuda.core.LEGACY_DEFAULT_STREAM, gpu.cupy.cuda.Stream.null)
            on_thread(work, cuda.core.PER_THREAD_DEFAULT_STREAM, gpu.cupy.cuda.Stream.ptds)
        assert [task.gpu_ns > 15e6 for task in records] == [True, True] and records[0].stream != records[1].stream
    """)


@with_cupy
@pytest.mark.parametrize("native", [1, 0], ids=["native", "python"])
def test_a_green_contexts_streams_are_timed_and_may_be_destroyed(on_gpu, native):
    need_module("cuda.bindings")
    source = """
        from cuda.bindings import driver

        def call(function, *arguments):
            code, *results = function(*arguments)
            assert code == 0, code
            return results

        gpu.spin(0)
        [whole] = call(driver.cuDeviceGetDevResource, 0, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
        parts, _, _ = call(driver.cuDevSmResourceSplitByCount, 1, whole, 0, 16)
        [green] = call(driver.cuGreenCtxCreate, *call(driver.cuDevResourceGenerateDesc, parts[:1], 1), 0, 1)
        [stream] = call(driver.cuGreenCtxStreamCreate, green, 1, 0)
        with timed_tasks() as records:
            with gputrace.trace(model="named", stream=int(stream)), gpu.cupy.cuda.ExternalStream(int(stream)):
                gpu.spin(0.05)
            call(driver.cuCtxPushCurrent, *call(driver.cuCtxFromGreenCtx, green))
            spin(0.05), spin(0.05)
            call(driver.cuCtxSynchronize), call(driver.cuCtxPopCurrent)
            call(driver.cuStreamSynchronize, stream)
            call(driver.cuStreamDestroy, stream), call(driver.cuGreenCtxDestroy, green)
            spin(0.05)
        assert [task.gpu_ns > 15e6 for task in records] == [True] * 4, records
        assert len({task.stream for task in records}) == 3
    """
    on_gpu(source, env={"GPUTRACE_NATIVE": native})


def test_a_numba_stream_is_timed(need, python):
    need("driver")
    need_module("numba_cuda")
    python("""
        import numpy
        from numba import cuda
        import gputrace
        from support.device_checks import timed_tasks

        stream, array = cuda.stream(), cuda.pinned_array(1 << 26, numpy.float32)
        on_device = cuda.to_device(array)
        with timed_tasks() as records, gputrace.trace(model="copy", stream=stream):
            on_device.copy_to_device(array, stream=stream)
        assert records[0].gpu_ns > 200_000 and records[0].async_ns > 0, records
    """)


def test_a_task_ends_with_the_jax_arrays_in_a_pytree(need, python):
    need("driver")
    need_module("jax")
    source = """
        import dataclasses, sys, time
        import jax, jax.numpy as jnp
        import gputrace, gputrace.testing
        from support.waiting import wait_until

        if jax.default_backend() != "gpu":
            sys.exit(77)

        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Output:
            logits: object

        @jax.jit
        def model(x):
            return Output(jax.lax.fori_loop(0, 20_000, lambda _, x: jnp.sin(x) + 1, x, unroll=20))

        x = jnp.ones(1 << 22)
        jax.block_until_ready(model(x))
        with gputrace.testing.capture() as records:
            with gputrace.trace(model="m") as task:
                task.complete_when(output := model(x))
            wait_until(lambda: len(records))
            assert output.logits.is_ready()
        print(f"exec {records[0].exec_ns / 1e6:.1f} ms, async {records[0].async_ns / 1e6:.1f} ms")
    """
    done = python(source, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, status=None, timeout=60)
    if done.returncode == 77:
        pytest.skip("JAX is not installed with CUDA support")
    assert done.returncode == 0 and "gputrace" not in done.stderr, done.stderr
    print(done.stdout)
