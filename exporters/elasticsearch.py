"""The `elasticsearch:URL` destination: a data stream of Elasticsearch or OpenSearch, and its index template."""

import json
import re
from collections.abc import Sequence
from typing import Any

from gputrace.exporting import Exporter, Outcome
from gputrace.process import logs
from gputrace.schema.attributes import ATTRIBUTES
from gputrace.schema.record import Record
from gputrace.settings.table import Settings
from gputrace.version import FORMAT_VERSION

from . import index_setup
from .encoding.document import INDEXED_RESOURCE, Documents
from .index_setup import TEMPLATE_NAME, TEMPLATE_PATH
from .transport.endpoint import Endpoint, api_key_header
from .transport.http import RETRYABLE, Answer, HttpClient, SizeLimit, Unanswered, value_at

DATA_STREAM = "traces-gputrace-default"
TEMPLATE_VERSION = 5  # raised with each change, so that a newer release replaces the template of an older one

_PRIORITY = 501  # above every template that Elasticsearch and Fleet install
_KEYWORD = {"type": "keyword", "ignore_above": 1024}
_LONG = {"type": "long"}
_STORED_ONLY = {"type": "object", "enabled": False}
_TYPES: dict[type, dict[str, Any]] = {str: _KEYWORD, int: _LONG, float: {"type": "double"}, bool: {"type": "boolean"}}

# The template maps our own fields and no others, so nothing can conflict with it.
_FIELDS: dict[str, dict[str, Any]] = {
    "@timestamp": {"type": "date_nanos"},
    **dict.fromkeys(("name", "trace_id", "span_id", "parent_span_id", "trace_state", "labels"), _KEYWORD),
    **{attribute.key: _TYPES[attribute.type] for attribute in ATTRIBUTES},
    **dict.fromkeys(("gputrace.total_ns", "gputrace.format_version", "process.pid", "marks.offset_ns"), _LONG),
    **dict.fromkeys((*INDEXED_RESOURCE, "trace.id", "span.id", "marks.name"), _KEYWORD),
    "process.rank": _LONG,
    **dict.fromkeys(("links.trace_id", "links.span_id", "links.relation"), _KEYWORD),
    **{f"gputrace.{name}": {"type": "text", "index": False} for name in ("causes", "token_gaps", "iteration_periods")},
    "error.message": {"type": "text"},
    **{name: {"type": "text", "index": False} for name in ("error.stack_trace", "gputrace.open_stack")},
    "resource": _STORED_ONLY,
    "attributes": _STORED_ONLY,
}

_TIMEOUT_S = 30.0
_STORED = (200, 201, 409)  # 409: an earlier attempt stored it
_MISCONFIGURED = (401, 403, 404)  # of an item: the account may not write, or may not create the data stream
_NO_ERRORS = re.compile(rb'\s*\{[^{\[]{0,200}"errors"\s*:\s*false')
_NOT_ELASTICSEARCH = "its answer is not that of Elasticsearch or OpenSearch"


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


class ElasticsearchExporter(Exporter[str]):
    remote = True

    def __init__(self, address: str, settings: Settings) -> None:
        self._endpoint = endpoint = Endpoint(address, "elasticsearch")
        endpoint.path = endpoint.path.rstrip("/")
        if key := (settings.elasticsearch_api_key or "").strip():
            endpoint.add_headers({"authorization": api_key_header(key)}, "elasticsearch_api_key")
        endpoint.trust(settings.elasticsearch_ca_file)
        self.name = f"elasticsearch:{endpoint.origin}{endpoint.path}"
        self._client = HttpClient(endpoint, _TIMEOUT_S)
        self._documents = Documents(phase_spans=bool(settings.phase_spans), for_bulk=True)
        self._limit = SizeLimit()
        self._template_settled = False

    def encode(self, records: Sequence[Record]) -> list[str]:
        return self._documents.encode(records)

    def send(self, items: Sequence[str]) -> Outcome:
        size = sum(map(len, items))
        if self._limit.should_split(len(items), size):
            return Outcome(too_large=True)
        try:
            answer = self._install_template() or self._request(
                "POST", f"/{DATA_STREAM}/_bulk", "".join(items), "application/x-ndjson"
            )
        except Unanswered as error:
            self._template_settled = False  # what comes back may be a new cluster
            return Outcome(retry=range(len(items)), reason=str(error))
        if answer.ok and _NO_ERRORS.match(answer.body):
            return Outcome()
        if answer.status == 413:
            self._limit.learn_refusal(size)
        outcome = self._by_item(items, answer.json("items")) if answer.ok else self._failure(answer, len(items))
        if outcome.misconfigured:
            self._template_settled = False  # the same fault may have kept the template out
        return outcome

    def check(self) -> Outcome:
        try:
            answer = self._request("GET", "/")
        except Unanswered as error:
            return Outcome(retry=(0,), reason=str(error))
        # An account that may only write is refused this page, but has proved who it is.
        if answer.json("version", "number") or (answer.status == 403 and answer.json("error", "type")):
            return Outcome()
        if answer.ok:
            return Outcome(rejected=(0,), reason=_NOT_ELASTICSEARCH, misconfigured=True)
        return self._failure(answer, 1)

    def retune(self, settings: Settings) -> None:
        self._documents.phase_spans = bool(settings.phase_spans)

    def close(self) -> None:
        self._client.close()

    def _request(self, method: str, path: str, body: str = "", kind: str = "application/json") -> Answer:
        headers = {"content-type": kind} if body else {}
        return self._client.request(method, self._endpoint.path + path, body.encode() or None, headers, self.deadline)

    def _put(self, path: str, body: dict[str, Any]) -> Answer:
        return self._request("PUT", path, json.dumps(body))

    def _failure(self, answer: Answer, count: int) -> Outcome:
        return self._client.failure(answer, count, _described(answer.json("error")))

    def _install_template(self) -> Answer | None:
        """Install the template, or return an answer that stops the export: a write without it would spoil the index."""
        if self._template_settled:
            return None
        answer = self._request("GET", TEMPLATE_PATH)
        installed = answer.json("index_templates", 0, "index_template")
        version = value_at(installed, "version")
        # One with no version is the user's own.
        if not answer.retryable and (not installed or (isinstance(version, int) and version < TEMPLATE_VERSION)):
            answer = index_setup.install(self._put, index_template())
            if installed and answer.ok:
                index_setup.map_new_fields(self._put, index_template())  # if refused, they wait for a rollover
        if answer.retryable or answer.status in (401, 407):
            return answer
        self._template_settled = True
        if not answer.ok:
            logs.warn(
                ("template", self.name),
                f"cannot install the index template {TEMPLATE_NAME} at {self.name}: {self._failure(answer, 1).reason}."
                " Writing anyway. Unless it is there already, have an administrator install it with"
                " `gputrace dashboards --elasticsearch URL`",
            )
        return None

    def _by_item(self, items: Sequence[str], results: object) -> Outcome:
        owners = [at for at, item in enumerate(items) for _ in range(item.count("\n") // 2)]
        if not isinstance(results, list) or len(results) != len(owners):
            return Outcome(rejected=range(len(items)), reason=_NOT_ELASTICSEARCH, misconfigured=True)
        retry: dict[int, object] = {}
        rejected: dict[int, object] = {}
        for at, result in zip(owners, results, strict=True):
            if (status := value_at(result, "create", "status")) not in _STORED:
                failed = retry if status in RETRYABLE else rejected
                failed[at] = value_at(result, "create", "error") or f"status {status}"
        reason = self._endpoint.safe(_described(next(iter((rejected or retry).values()), None)))
        misconfigured = any(value_at(result, "create", "status") in _MISCONFIGURED for result in results)
        again = [at for at in retry if at not in rejected]
        return Outcome(retry=again, rejected=list(rejected), reason=reason, misconfigured=misconfigured)


def _described(error: object) -> str:
    if isinstance(error, dict):
        return ": ".join(str(error[key]) for key in ("type", "reason") if error.get(key))
    return str(error or "")
