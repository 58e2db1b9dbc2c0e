"""Spans that are read as columns give the table that their records give."""

import dataclasses
import gzip
import importlib
import json
import pkgutil
import random
import re

import numpy as np
import pytest

from gputrace import schema
from gputrace.analysis.table.builder import build_table
from gputrace.exporters.encoding.otlp_json import JsonSpans, lines
from gputrace.readers.recording import Recording
from gputrace.readers.span_columns import SpanColumns
from gputrace.readers.validation import KINDS, RESULTS
from gputrace.schema.attributes import ATTRIBUTES, BY_FIELD
from gputrace.schema.record import Link, Mark, Record

from support.every_field import ADDITIONS, RECORDS
from support.saving import save
from support.scenes import EPOCH_NS, gpu_server, process, span

EXAMPLES = [*RECORDS, *ADDITIONS]
KEYS = {"tenant", "user_id", "send_ns"} | {
    value
    for module in pkgutil.iter_modules(schema.__path__, "gputrace.schema.")
    for name, value in vars(importlib.import_module(module.name)).items()
    if name.endswith("_KEY") and isinstance(value, str)
}
RESOURCE = process() | {"gputrace.rank": 3, "gputrace.watchdog": "off"}


def changes():
    """Ways to set each field of a record, and each attribute that the schema names, from a number."""
    for row in ATTRIBUTES:
        if row.type is not str:
            yield lambda number, row=row: {row.field: row.type(number)}
    for field in dataclasses.fields(Record):
        values = {str(value): value for each in EXAMPLES if (value := getattr(each, field.name)) or value == 0}
        assert values, f"No example has {field.name}."
        if field.name not in ("trace_id", "span_id", "start_ns", "end_ns", "resource"):
            yield from (lambda _, name=field.name, value=value: {name: value} for value in list(values.values())[:2])
    for name, values in (("kind", KINDS), ("result", RESULTS)):
        yield from (lambda number, one={name: value}: one | {"dropped": 1, "size": number} for value in sorted(values))
    for key in sorted(KEYS):
        for make in (int, str, lambda _: 7, lambda _: "compute"):
            yield lambda number, key=key, make=make: {"attributes": {key: make(number)}}
    yield lambda number: {"result": "failed", "attributes": dict.fromkeys(sorted(KEYS), number)}
    yield lambda number: {"action_id": f"request-{number}"}
    yield lambda number: {"blocker_model": "rare", "blocker_ns": number}
    yield lambda number: {"marks": (Mark("token", EPOCH_NS + number),)}
    yield lambda _: {"marks": (Mark("at a time that is no slot", 0),)}
    yield from [lambda number: {"end_ns": EPOCH_NS + number % 2 * 10**10}] * 3  # some end before they start


def families(draw, ways):
    """A few spans for each change, which differ in their ids and numbers."""
    records = list(gpu_server(30))
    for change in ways:
        for _ in range(3):
            number = draw.choice([0, 1, 10**18, *(draw.randrange(10 ** draw.randrange(1, 18)) for _ in range(20))])
            records.append(span(draw.randrange(10**9), draw.randrange(1, 999), draw.randrange(1, 999)))
            records[-1] = dataclasses.replace(records[-1], **change(number))
    for record, other in zip(draw.sample(records, 30), draw.sample(records, 30), strict=True):
        record.trace_id = other.trace_id
        if draw.random() < 0.5:
            record.parent_span_id = other.span_id
        else:
            record.links = (Link(other.trace_id, other.span_id, "after"),)
    draw.shuffle(records)
    return [dataclasses.replace(record, resource=RESOURCE) for record in records]


def plain(value):
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.tolist()
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    return [plain(item) for item in value] if isinstance(value, list | tuple) else (type(value), value)


def contents(table, recording):
    """Every field. How labels are numbered, and how action ids are packed, depends on the lengths of the chunks."""
    found = {field.name: plain(getattr(table, field.name)) for field in dataclasses.fields(table)}
    labels = [*table.labels, None]
    return found | {
        "labels": set(labels),
        "label": [labels[code] for code in table.label],
        "blocker": [labels[code] for code in table.blocker],
        "action_ids": [table.action_id(row) for row in range(len(table))],
        "written_at_ns": None,
        "skipped": recording.skipped,
        "notes": recording.notes,
    }


class Counting(Recording):
    """A recording that counts the spans for which no record was made."""

    without_record = 0

    def chunks_or_columns(self, wanted):
        for chunk in super().chunks_or_columns(wanted):
            if isinstance(chunk, SpanColumns):
                self.without_record += sum(bool(chunk.templates[at].slots) for at in chunk.template)
            yield chunk


def share_without_record(directory, by=None):
    """Compare the two ways to read a recording."""
    quick, general = Counting([directory]), Recording([directory])
    found, expected = contents(build_table(quick, by), quick), contents(build_table(list(general), by), general)
    for name, value in expected.items():
        assert found[name] == value, name
    return quick.without_record / len(expected["label"])


@pytest.fixture(scope="module")
def every_field(tmp_path_factory):
    return save(tmp_path_factory.mktemp("fields"), families(random.Random(1), changes()))


@pytest.mark.parametrize("by", [None, "user_id", "gputrace.size", "action_id", "thread.id"])
def test_every_field_and_attribute(every_field, by):
    assert share_without_record(every_field, by) > 0.3


@pytest.mark.full
def test_by_every_attribute(tmp_path):
    save(tmp_path, families(random.Random(2), changes()))
    assert np.median([share_without_record(tmp_path, by) for by in [*BY_FIELD, *sorted(KEYS)]]) > 0.3


@pytest.mark.parametrize(("tasks", "phase_spans"), [(2000, False), (800, True)])
def test_a_server_needs_hardly_any_record(tmp_path, tasks, phase_spans):
    closings, spans = zip(*JsonSpans(phase_spans=phase_spans).encode(list(gpu_server(tasks))), strict=True)
    (tmp_path / "spans.jsonl").write_bytes(b"".join(line for _, line in lines(closings[0], list(spans), 100_000)))
    assert share_without_record(tmp_path) > 0.95


# What another tool, a disk or a person may do to a line. Those that change every span keep the spans alike.
EDITS = [
    (r'(Id":")([0-9a-f]+)', lambda match: match[1] + match[2].upper()),
    (r'(Id":")[0-9a-f]', r"\1g"),
    (r'(spanId":")[0-9a-f]+', r"\1" + "0" * 16),
    (r'(spanId":")([0-9a-f]+)', r"\1\2\2"),
    (r'(endTimeUnixNano":")17', r"\g<1>16"),
    (r'(endTimeUnixNano":")17', r"\g<1>97"),
    (r'(Nano":")\d{9}', r"\1"),
    (r'"(\d+)"\}', r"\1}"),
    (r'(intValue":")', r"\g<1>0"),
    (r'(intValue":")', r"\1-"),
    (r'(intValue":")\d+', r"\g<1>2000000000000000000"),
    (r'(intValue":")\d+', "\\1\2"),
    (r'"boolValue":true', lambda match: f'"intValue":"{match.start() % 3}"'),
    (r'"doubleValue":1.0', lambda match: f'"intValue":"{match.start()}"'),
    (r"gputrace\.exec_ns", "gputrace.queue_ns"),
    (r"gputrace\.exec_ns", "gputrace.model"),
    (r"gputrace\.kind", "other.kind"),
    (r',"attributes":\[\{"key":"gputrace.relation","value":\{"stringValue":"\w+"\}\}\]', ""),
    (r'"name":"infer', r'"spanId":"00000000000000aa","name":"infer'),
    (r'"name":"infer', '"name":"größe'),
    (r'\},\{"traceId"', '}{"traceId"'),
    (r'\},\{"traceId"', '}, {"traceId"'),
    (r'"resource":', '"scopeSpans":[],"resource":'),
    (r'"resource":', '"resource":{},"scopeSpans":[],"resource":'),
    (r"node-a", "node-b"),
    (r"\n", "\r\n"),
    (r"\n", ""),
]


def edited(draw, text):
    first = text.index('"spans"')  # a change of the format's version, before this, is an error
    at, how = draw.randrange(first, len(text)), draw.randrange(10)
    if how == 0:
        return text[:at] + draw.choice(["", "\n"])
    if how == 1:
        return text[:at] + draw.choice('0"\\{}[],\n\1a') + text[at + draw.randrange(3) :]
    if how == 2:
        return draw.choice([text * 2, json.dumps(json.loads(text), indent=1) + "\n"])
    pattern, replacement = draw.choice(EDITS)
    at = draw.choice([at, first, first])
    return text[:at] + re.sub(pattern, replacement, text[at:], count=draw.choice([0, 0, 1]))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 8))])
def test_damaged_repeated_and_edited_files(tmp_path, seed):
    draw, ways, encoder = random.Random(seed), list(changes()), JsonSpans(phase_spans=seed % 2 == 0)
    for number in range(30):
        if number % 5 == 0 or draw.random() < 0.8:  # or else the same spans again
            closings, spans = zip(*encoder.encode(families(draw, draw.sample(ways, 2))), strict=True)
        texts = [line.decode() for _, line in lines(closings[0], list(spans), 40_000)]
        at = draw.randrange(len(texts))
        texts[at] = edited(draw, texts[at])
        data = "".join(texts).encode(draw.choice(["utf-8"] * 8 + ["utf-8-sig", "utf-16"]))
        (tmp_path / f"{number}.jsonl").write_bytes(gzip.compress(data, 1)[:-9] if number % 10 == 9 else data)
    assert share_without_record(tmp_path, "tenant") > 0.1
