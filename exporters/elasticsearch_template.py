"""The index template of the data stream. It maps our own fields and no others, so nothing can conflict with it."""

from typing import Any

from gputrace.schema.attributes import ATTRIBUTES
from gputrace.version import FORMAT_VERSION

TEMPLATE_NAME = "traces-gputrace"
DATA_STREAM = "traces-gputrace-default"
TEMPLATE_VERSION = 2  # raised with each change, so that a newer release replaces the template of an older one

_PRIORITY = 501  # above every template that Elasticsearch and Fleet install
_KEYWORD = {"type": "keyword", "ignore_above": 1024}
_LONG = {"type": "long"}
_STORED_ONLY = {"type": "object", "enabled": False}
_TYPES: dict[type, dict[str, Any]] = {str: _KEYWORD, int: _LONG, float: {"type": "double"}, bool: {"type": "boolean"}}

_FIELDS: dict[str, dict[str, Any]] = {
    "@timestamp": {"type": "date_nanos"},
    **dict.fromkeys(("name", "trace_id", "span_id", "parent_span_id", "trace_state", "labels"), _KEYWORD),
    **{attribute.key: _TYPES[attribute.type] for attribute in ATTRIBUTES},
    **dict.fromkeys(("gputrace.total_ns", "gputrace.format_version", "process.pid", "marks.offset_ns"), _LONG),
    **dict.fromkeys(("service.name", "host.name", "marks.name"), _KEYWORD),
    **dict.fromkeys(("links.trace_id", "links.span_id", "links.relation"), _KEYWORD),
    "error.message": {"type": "text"},
    "error.stack_trace": {"type": "text", "index": False},
    "resource": _STORED_ONLY,
    "attributes": _STORED_ONLY,
}


def index_template() -> dict[str, Any]:
    """The body of `PUT /_index_template/traces-gputrace`, for Elasticsearch and OpenSearch alike."""
    mappings: dict[str, Any] = {"dynamic": False}
    for path, mapping in _FIELDS.items():
        node = mappings
        for name in path.split("."):
            node = node.setdefault("properties", {}).setdefault(name, {})
        node.update(mapping)
    return {
        "index_patterns": ["traces-gputrace-*"],
        "data_stream": {},
        "priority": _PRIORITY,
        "version": TEMPLATE_VERSION,
        "_meta": {"description": "Tasks traced by gputrace", "format_version": FORMAT_VERSION},
        "template": {"mappings": mappings},
    }
