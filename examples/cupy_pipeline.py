"""Upload each batch on one CUDA stream while the batch before it is computed on another. Needs a GPU and CuPy.

gputrace run -- python examples/cupy_pipeline.py
"""

import cupy
import numpy

import gputrace

BATCHES, ROWS, WIDTH, LAYERS = 24, 1024, 2048, 8

random = numpy.random.default_rng(0)
batches = [random.standard_normal((ROWS, WIDTH), numpy.float32) for _ in range(BATCHES)]
copying, computing = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
with computing:
    weights = cupy.asarray(random.standard_normal((WIDTH, WIDTH), numpy.float32) / WIDTH**0.5)


@gputrace.trace(model="mlp", action="copy_in", size=len)  # timed on the stream that is current when it is called
def copy_in(batch):
    return cupy.asarray(batch)


@gputrace.trace(model="mlp", action="run", size=len)
def run(x):
    for _ in range(LAYERS):
        x = cupy.tanh(x @ weights)
    return x.std()


inputs, results = [], []  # an input must outlive the work that the other stream does on it
for number, batch in enumerate(batches):
    with gputrace.group(model="mlp", action="infer", action_id=number):
        with copying:
            inputs.append(copy_in(batch))
        computing.wait_event(copying.record())  # outside the task, so this wait shows as gpu_wait and not as gpu
        with computing:
            results.append(run(inputs[-1]))

computing.synchronize()  # the only wait, and the program's own
print(f"{len(results)} batches, mean spread {numpy.mean([float(result) for result in results]):.3f}")
