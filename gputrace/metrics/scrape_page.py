"""The page that Prometheus scrapes, in its text format or in OpenMetrics, which alone has exemplars.

The page has the names that OpenTelemetry's own exporter would give. That exporter is not used: like `http.server`, it
would import `ssl` before the program can patch it; it would import `prometheus_client` before the program can set its
variables; and benchmarks/metrics.py shows for how long it holds the GIL.
"""

from collections.abc import Iterable, Mapping
from itertools import accumulate

from gputrace.metrics.exemplars import Exemplar, Exemplars
from gputrace.metrics.totals import Series
from gputrace.process import threads
from gputrace.schema.metrics import INSTRUMENTS, Instrument, prometheus_label

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_SERIES_A_SLICE = 25
_BOUNDS = {name: [*(str(row.in_unit(bound)) for bound in row.bounds), "+Inf"] for name, row in INSTRUMENTS.items()}


def render(series: Series, origin: Mapping[str, str], exemplars: Exemplars | None = None) -> bytes:
    """Return the page. With `exemplars`, even none, it is OpenMetrics."""
    parts, last_name = [], None
    for at, key in enumerate(sorted(series), 1):
        instrument = INSTRUMENTS[key[0]]
        if key[0] != last_name:
            last_name, name = key[0], instrument.prometheus_name
            if exemplars is not None:
                name = name.removesuffix("_total")  # which OpenMetrics puts on a counter's samples alone
            parts.append(f"# HELP {name} {instrument.description}\n# TYPE {name} {instrument.kind}\n".encode())
        labels = _labels(instrument.labelled(key[1:], origin))
        parts.append(_samples(instrument, labels, series[key], exemplars.get(key, {}) if exemplars else {}).encode())
        if at % _SERIES_A_SLICE == 0:
            threads.pause()
    return b"".join(parts) + (b"" if exemplars is None else b"# EOF\n")


def _labels(pairs: Iterable[tuple[str, str]]) -> str:
    return ",".join(f'{prometheus_label(label)}="{value.translate(_ESCAPES)}"' for label, value in pairs)


def _samples(instrument: Instrument, labels: str, figures: list[int], exemplars: dict[int, Exemplar]) -> str:
    name = instrument.prometheus_name
    if instrument.kind != "histogram":
        return f"{name}{{{labels}}} {instrument.in_unit(figures[-1])}\n"
    counts = list(accumulate(figures[:-1]))
    bucket = f'{name}_bucket{{{labels},le="'
    lines = [f'{bucket}{bound}"}} {count}' for bound, count in zip(_BOUNDS[instrument.name], counts, strict=True)]
    for at, (time_ms, value_ns, trace_id, span_id) in exemplars.copy().items():  # another scrape may add to them
        lines[at] += f' # {{trace_id="{trace_id}",span_id="{span_id}"}} {value_ns / 1e9} {time_ms / 1e3}'
    lines += [f"{name}_count{{{labels}}} {counts[-1]}", f"{name}_sum{{{labels}}} {instrument.in_unit(figures[-1])}\n"]
    return "\n".join(lines)
