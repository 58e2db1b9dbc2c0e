"""Read gputrace's metrics as Prometheus would, with no library."""

import re
import urllib.request

_SAMPLE = re.compile(r"(\w+)\{(.*)\} (\S+)")
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_AS_PROMETHEUS = "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5,*/*;q=0.1"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Page:
    def __init__(self, text):
        self.text = text
        self.samples = {}
        for line in text.split("\n"):
            if line and not line.startswith("#"):
                name, labels, value = _SAMPLE.fullmatch(line).groups()
                key = (name, frozenset((label, _unescape(text)) for label, text in _LABEL.findall(labels)))
                assert key not in self.samples, f"twice: {line}"
                self.samples[key] = float(value)

    def sum(self, name, **labels):
        """Over the series of gputrace_NAME that have these labels, or None if there is none."""
        wanted = {(label if label == "le" else f"gputrace_{label}", value) for label, value in labels.items()}
        values = [value for key, value in self.samples.items() if key[0] == f"gputrace_{name}" and wanted <= key[1]]
        return sum(values) if values else None

    def values(self, label):
        return {value for _, labels in self.samples for name, value in labels if name == label}


def _unescape(text):
    return re.sub(r"\\(.)", lambda match: "\n" if match[1] == "n" else match[1], text)


def exemplars(port):
    """From the page in OpenMetrics, read by its reference parser: {(histogram, trace id): (span id, value)}."""
    from prometheus_client.openmetrics.parser import text_string_to_metric_families

    request = urllib.request.Request(f"http://127.0.0.1:{port}/metrics", headers={"Accept": _AS_PROMETHEUS})
    with _DIRECT.open(request, timeout=30) as answer:
        assert answer.headers["content-type"].startswith("application/openmetrics-text")
        families = list(text_string_to_metric_families(answer.read().decode()))
    found = [(family.name, sample.exemplar) for family in families for sample in family.samples if sample.exemplar]
    return {(name, each.labels["trace_id"]): (each.labels["span_id"], each.value) for name, each in found}


def scrape(port, host="127.0.0.1"):
    """The `Page`, or None if nobody serves it just now."""
    try:
        with _DIRECT.open(f"http://{host}:{port}/metrics", timeout=30) as answer:
            return Page(answer.read().decode())
    except OSError:
        return None
