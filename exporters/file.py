"""`file:DIR`: OTLP/JSON, one export request a line."""

import json
from collections.abc import Iterable, Sequence

from gputrace.schema.attributes import FILE_KEY, FILE_STATE_KEY, FORMAT_KEY, SCOPE_NAME
from gputrace.schema.record import Record
from gputrace.settings.table import Settings
from gputrace.version import FORMAT_VERSION, VERSION

from .encoding.otlp_json import JsonSpans, lines
from .encoding.templates import by_resource
from .transport.directory import DirectoryExporter


class FileExporter(DirectoryExporter[tuple[str, str]]):
    scheme = "file"
    suffix = ".jsonl"

    def __init__(self, address: str, settings: Settings) -> None:
        super().__init__(address, settings)
        self._spans = JsonSpans(phase_spans=bool(settings.phase_spans))

    def encode(self, records: Sequence[Record]) -> list[tuple[str, str]]:
        self._spans.phase_spans = bool(self.settings.phase_spans)
        return self._spans.encode(records)

    def lines(self, items: Sequence[tuple[str, str]], longest: int) -> Iterable[tuple[int, bytes]]:
        for closing, spans in by_resource(items):
            yield from lines(closing, spans, longest)

    def mark(self, name: str, state: str) -> bytes:
        """A request with no span, so that whatever forwards the file sends nothing more."""
        attributes = [
            {"key": FORMAT_KEY, "value": {"intValue": str(FORMAT_VERSION)}},
            {"key": FILE_KEY, "value": {"stringValue": name}},
            {"key": FILE_STATE_KEY, "value": {"stringValue": state}},
        ]
        scope = {"scope": {"name": SCOPE_NAME, "version": VERSION, "attributes": attributes}, "spans": []}
        request = {"resourceSpans": [{"scopeSpans": [scope], "resource": {"attributes": []}}]}
        return json.dumps(request, separators=(",", ":")).encode() + b"\n"
