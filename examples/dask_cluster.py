"""Trace a local Dask cluster with the plugin. Needs `distributed`.

python examples/dask_cluster.py && gputrace report traces
"""

import dask
import numpy
from distributed import Client

from gputrace.integrations.dask import Plugin


def load(part):
    return numpy.random.default_rng(part).standard_normal((512, 256))


def project(rows):
    weights = numpy.random.default_rng(0).standard_normal((256, 256)) / 16
    for _ in range(8):
        rows = numpy.tanh(rows @ weights)
    return rows.std()


if __name__ == "__main__":
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        client.register_plugin(Plugin(export="file:traces", stats_interval="10s", capacity=4))
        parts = client.map(load, range(24))
        with dask.annotate(gputrace_model="mlp"):
            spreads = client.map(project, parts)
        print(f"mean spread {client.submit(numpy.mean, spreads).result():.3f}")
