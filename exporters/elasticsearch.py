"""`elasticsearch:URL`: documents into a data stream of Elasticsearch or OpenSearch, by the bulk API."""

import json
import re
from collections.abc import Sequence
from typing import Any

from gputrace.exporting import Exporter, Outcome
from gputrace.process import threads
from gputrace.schema.record import Record
from gputrace.settings.table import Settings

from .elasticsearch_template import DATA_STREAM, TEMPLATE_NAME, TEMPLATE_VERSION, index_template
from .encoding.document import Documents
from .transport.endpoint import Endpoint, api_key_header
from .transport.http import RETRYABLE, Answer, HttpClient, Unanswered
from .transport.size_limit import SizeLimit

_TIMEOUT_S = 30.0
_TEMPLATE_PATH = f"/_index_template/{TEMPLATE_NAME}"
_STORED = (200, 201, 409)  # 409: an earlier attempt stored it
_NO_ERRORS = re.compile(rb'\s*\{[^{\[]{0,200}"errors"\s*:\s*false')
_NOT_ELASTICSEARCH = "its answer is not that of Elasticsearch or OpenSearch"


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
        if answer.ok:
            return Outcome() if _NO_ERRORS.match(answer.body) else self._by_item(items, _at(_parsed(answer), "items"))
        if answer.status == 413:
            self._limit.learn_refusal(size)
        return self._failure(answer, len(items))

    def check(self) -> Outcome:
        try:
            answer = self._request("GET", "/")
        except Unanswered as error:
            return Outcome(retry=(0,), reason=str(error))
        # An account that may only write is refused this page, but has proved who it is.
        if _at(_parsed(answer), "version", "number") or (
            answer.status == 403 and _at(_parsed(answer), "error", "type")
        ):
            return Outcome()
        return Outcome(rejected=(0,), reason=_NOT_ELASTICSEARCH) if answer.ok else self._failure(answer, 1)

    def retune(self, settings: Settings) -> None:
        self._documents.phase_spans = bool(settings.phase_spans)

    def close(self) -> None:
        self._client.close()

    def _request(self, method: str, path: str, body: str = "", kind: str = "application/json") -> Answer:
        headers = {"content-type": kind} if body else {}
        return self._client.request(method, self._endpoint.path + path, body.encode() or None, headers, self.deadline)

    def _failure(self, answer: Answer, count: int) -> Outcome:
        return self._client.failure(answer, count, _described(_at(_parsed(answer), "error")))

    def _install_template(self) -> Answer | None:
        """Return an answer that stops the export for now. A first write without the template would spoil the index."""
        if self._template_settled:
            return None
        answer = self._request("GET", _TEMPLATE_PATH)
        installed = _at(_parsed(answer), "index_templates", 0, "index_template")
        version = _at(installed, "version")
        # One with no version is the user's own.
        if not answer.retryable and (not installed or (isinstance(version, int) and version < TEMPLATE_VERSION)):
            answer = self._request("PUT", _TEMPLATE_PATH, json.dumps(index_template()))
        if answer.retryable or answer.status == 401:
            return answer
        self._template_settled = True
        if not answer.ok:
            threads.warn(
                ("template", self.name),
                f"cannot install the index template {TEMPLATE_NAME} at {self.name}: {self._failure(answer, 1).reason}."
                " Writing anyway. Unless it is there already, have an administrator install it with"
                " `gputrace dashboards --elasticsearch URL`",
            )
        return None

    def _by_item(self, items: Sequence[str], results: object) -> Outcome:
        owners = [at for at, item in enumerate(items) for _ in range(item.count("\n") // 2)]
        if not isinstance(results, list) or len(results) != len(owners):
            return Outcome(rejected=range(len(items)), reason=_NOT_ELASTICSEARCH)
        retry: dict[int, object] = {}
        rejected: dict[int, object] = {}
        for at, result in zip(owners, results, strict=True):
            if (status := _at(result, "create", "status")) not in _STORED:
                (retry if status in RETRYABLE else rejected)[at] = _at(result, "create", "error") or f"status {status}"
        reason = self._endpoint.safe(_described(next(iter((rejected or retry).values()), None)))
        return Outcome(retry=[at for at in retry if at not in rejected], rejected=list(rejected), reason=reason)


def _parsed(answer: Answer) -> object:
    try:
        return json.loads(answer.body)
    except (ValueError, RecursionError):
        return None


def _at(value: Any, *path: str | int) -> Any:
    """What is at that path in a server's answer, whatever its shape, or None."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def _described(error: object) -> str:
    if isinstance(error, dict):
        return ": ".join(str(error[key]) for key in ("type", "reason") if error.get(key))
    return str(error or "")
