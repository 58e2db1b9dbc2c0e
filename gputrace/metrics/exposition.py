"""Prometheus's text format, with the names that OpenTelemetry's own exporter would give.

That exporter is not used. It would import `ssl` before the program can patch it, and `prometheus_client` before the
program can set its variables; and benchmarks/metrics.py shows for how long it holds the GIL.
"""

from collections.abc import Iterator
from itertools import accumulate

from gputrace.metrics.series import Key, Series
from gputrace.process import threads
from gputrace.schema.metrics import INSTRUMENTS, Instrument, prometheus_label

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_SERIES_A_SLICE = 25
_BOUNDS = {name: [*(str(row.in_unit(bound)) for bound in row.bounds), "+Inf"] for name, row in INSTRUMENTS.items()}


def _samples(instrument: Instrument, key: Key, figures: list[int]) -> Iterator[str]:
    name = instrument.prometheus_name
    labels = ",".join(
        f'{prometheus_label(label)}="{value.translate(_ESCAPES)}"'
        for label, value in zip(instrument.labels, key[1:], strict=True)
    )
    if instrument.kind != "histogram":
        yield f"{name}{{{labels}}} {instrument.in_unit(figures[0])}\n"
        return
    counts = list(accumulate(figures[:-1]))
    bucket = f'{name}_bucket{{{labels},le="'
    yield "".join([f'{bucket}{bound}"}} {count}\n' for bound, count in zip(_BOUNDS[key[0]], counts, strict=True)])
    yield f"{name}_count{{{labels}}} {counts[-1]}\n{name}_sum{{{labels}}} {instrument.in_unit(figures[-1])}\n"


def render(series: Series) -> bytes:
    parts, last_name = [], None
    for at, key in enumerate(sorted(series), 1):
        instrument = INSTRUMENTS[key[0]]
        if key[0] != last_name:
            last_name, name = key[0], instrument.prometheus_name
            parts.append(f"# HELP {name} {instrument.description}\n# TYPE {name} {instrument.kind}\n".encode())
        parts.append("".join(_samples(instrument, key, series[key])).encode())
        if at % _SERIES_A_SLICE == 0:
            threads.pause()
    return b"".join(parts)
