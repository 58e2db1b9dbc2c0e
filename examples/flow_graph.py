"""One worker drives many runs of a small graph on four CUDA streams, and never waits for one. Needs a GPU and CuPy.

gputrace run -- python examples/flow_graph.py
"""

import concurrent.futures

import cupy
import numpy

import gputrace
from gputrace.flow import Executor, Run, push_next

RUNS, ROWS, WIDTH = 16, 1024, 2048

random = numpy.random.default_rng(0)
streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(4)]


@gputrace.trace(model="mlp")
def upload(shape, scale):
    return cupy.asarray(random.standard_normal(shape, numpy.float32) * scale)


@gputrace.trace(model="mlp")
def layer(x, weights, left):
    y = cupy.tanh(x @ weights)
    if left > 1:
        push_next(layer, y, weights, left - 1)  # on this stream, once this layer has finished on the device
    return y


def tower(rows, weights, depth):
    push_next(layer, rows.result(), weights.result(), depth)  # neither blocks: both are parents of this node


def compare(shallow, deep):
    return (shallow.result() - deep.result()).std()


with Executor(max_workers=1) as executor:
    weights = executor.options(stream=streams[0]).submit(upload, (WIDTH, WIDTH), WIDTH**-0.5)
    runs, answers = [], []
    for number in range(RUNS):
        left, right = (executor.options(model="mlp", stream=streams[(2 * number + side) % 4]) for side in (0, 1))
        with Run(number, model="mlp", action="infer") as run:
            rows = left.submit(upload, (ROWS, WIDTH), 1)
            shallow = left.after(rows, weights).submit(tower, rows, weights, 2)
            deep = right.after(rows, weights).submit(tower, rows, weights, 6)
            answers.append(left.after(shallow, deep).submit(compare, shallow, deep))
        runs.append(run)
    concurrent.futures.wait(runs)

print(f"{[run.outcome for run in runs].count('ok')} of {RUNS} runs ok, first answer {float(answers[0].result()):.3f}")
