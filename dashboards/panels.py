"""What describes a panel that reads spans, for Grafana on Elasticsearch and for Kibana alike."""

from typing import Literal, NamedTuple

from gputrace.schema.attributes import BY_FIELD
from gputrace.schema.metrics import ORIGIN_KEYS

from .filters import FILTERS

INDEX_PATTERN = "traces-gputrace-*"
TIME = "@timestamp"

Unit = Literal["ns", "number", "tasks/s", "tokens/s", "ns/s", "percent", "share", "bytes", "mW", "MHz", "date"]

# What a document has beside the attributes.
_DOCUMENT_FIELDS = ORIGIN_KEYS | {
    "service": "service.name",
    "gpu": BY_FIELD["device_uuid"].key,
    "rank": "process.rank",
    "end": "ended",  # which no document has: each product computes it with `END_MS`
    "name": "name",  # "{action} {model}", which every span has
    "trace_id": "trace_id",
    "span_id": "span_id",
    "total_ns": "gputrace.total_ns",
}


def path(field: str) -> str:
    """Where a document keeps a field of `Record`, or what a filter reads."""
    return _DOCUMENT_FIELDS.get(field) or BY_FIELD[field].key


END_MS = f"doc['{TIME}'].value.toInstant().toEpochMilli() + doc['{path('total_ns')}'].value / 1000000"


class Measure(NamedTuple):
    """One figure of a panel.

    `count`, `sum` and `mean` are weighted, and in a `mean` a span without the field adds 0. A `share` is the field's
    part of the spans' length.
    """

    label: str
    operation: Literal["count", "sum", "mean", "plain_sum", "plain_mean", "share", "max", "percentile"]
    field: str = "weight"
    unit: Unit = "ns"
    percentile: int = 0


class Breakdown(NamedTuple):
    field: str
    label: str
    size: int = 20  # the most series or rows


class Panel(NamedTuple):
    """A chart over time, which shows the busiest of its series, or a table, which is ranked by its first measure."""

    title: str
    description: str
    shape: Literal["lines", "stacked", "table"]
    query: str  # Lucene's syntax
    by: tuple[Breakdown, ...]
    measures: tuple[Measure, ...]
    filters: tuple[str, ...] = FILTERS
    is_sampled: bool = True  # whether its spans have weights

    @property
    def is_wide(self) -> bool:
        return self.shape == "table" and len(self.by) + len(self.measures) > 4


class Section(NamedTuple):
    """A row of Grafana's dashboard. One that is optional starts collapsed there, and is its own dashboard in Kibana."""

    title: str
    panels: tuple[Panel, ...]
    optional: bool = True
    since: str | None = None  # how far back it looks, if not over the dashboard's range
