"""What gputrace wrote reads back whole, also after other tools, or a crash, have been at it."""

import base64
import dataclasses
import json
import pickle
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputrace.delivery.registry import open_exporter
from gputrace.errors import InputError
from gputrace.readers.recording import Recording
from gputrace.schema.attributes import ATTRIBUTES
from gputrace.schema.record import Link, Mark, Record
from gputrace.settings import Settings

from support.every_field import ADDITIONS, RECORDS
from support.paths import ROOT
from support.saving import save

STORED = ROOT / "tests" / "fixtures" / "format-1"
OTLP, NDJSON = ((STORED / name).read_text() for name in ("recording.jsonl", "recording.ndjson"))
both_formats = pytest.mark.parametrize("text", [OTLP, NDJSON], ids=["file", "ndjson"])


def spans_of(request):
    return request["resourceSpans"][0]["scopeSpans"][0]["spans"]


def plain_tasks(count):
    return [Record(f"{n:032x}", f"{n:016x}", n, n + 5, model="m", exec_ns=5) for n in range(1, count + 1)]


@both_formats
def test_format_version_1_opens_whole(read, text):
    found = read(text)
    assert (found, found.skipped, found.notes) == (RECORDS, 0, "")
    assert len({id(record.resource) for record in found}) == 1


@pytest.mark.parametrize("name", ["recording.jsonl", "recording.ndjson"])
def test_the_fields_that_version_1_gained_open_whole(read, name):
    assert read((STORED.with_name("format-1-additions") / name).read_text()) == ADDITIONS


def test_the_stored_recordings_use_every_field():
    blank, stored = Record("", "", 0, 0), RECORDS + ADDITIONS
    unused = [
        f.name for f in dataclasses.fields(Record) if all(getattr(r, f.name) == getattr(blank, f.name) for r in stored)
    ]
    assert unused == []


def hex_digits(count):
    return st.integers(1, 16**count - 1).map(lambda number: f"{number:0{count}x}")


texts, counts = st.text(min_size=1, max_size=8), st.integers(0, 2**59)
scalars = [st.text(max_size=8), st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(-1e300, 1e300)]
attributes = st.dictionaries(
    texts | st.sampled_from(["gputrace.size", "gputrace.size2", "error.type", "mine_ns"]),
    st.one_of(*scalars, *(st.lists(scalar, max_size=3).map(tuple) for scalar in scalars)),
    max_size=3,
)
by_type = {str: texts, int: counts, bool: st.booleans(), float: st.floats(0, 1e9)}
records = st.builds(
    Record,
    **{row.field: st.none() | by_type[row.type] for row in ATTRIBUTES}
    | {
        "kind": st.sampled_from(["task", "batch", "group", "request", "loss"]),
        "result": st.sampled_from(["ok", "failed", "cancelled", "abandoned", "unknown"]),
        "kept": st.sampled_from([None, "error", "slow", "blocker"]),
    },
    trace_id=hex_digits(32),
    span_id=hex_digits(16),
    parent_span_id=st.none() | hex_digits(16),
    start_ns=st.integers(2**60, 2**60 + 2**58),
    end_ns=st.integers(2**60 + 2**58, 2**60 + 2**59),
    resource=attributes,
    attributes=attributes,
    trace_state=st.sampled_from(["", "ot=th:c"]),
    random_trace_id=st.sampled_from([None, True]),
    error_message=st.none() | texts,
    error_stack=st.none() | texts,
    marks=st.lists(st.builds(Mark, texts | st.just("exception"), st.integers(0, 2**62)), max_size=2).map(tuple),
    links=st.lists(
        st.builds(Link, hex_digits(32), hex_digits(16), st.sampled_from(["batch", "member", "after"])), max_size=2
    ).map(tuple),
)


@given(st.lists(records, min_size=1, max_size=2, unique_by=lambda record: record.span_id))
def test_any_record_reads_back_as_it_was_written(written):
    for scheme in ("file", "ndjson"):
        with tempfile.TemporaryDirectory() as directory:
            exporter = open_exporter(f"{scheme}:{directory}", Settings())
            exporter.send(exporter.encode(written))
            exporter.close()
            assert list(Recording([directory])) == written


def test_an_attribute_named_almost_as_ours_stays_the_users(read, tmp_path):
    first, second = plain_tasks(2)
    first.size, second.attributes = 3, {"gputrace.size2": 4}
    assert read(save(tmp_path / "out", [first, second])) == [first, second]


def test_the_collectors_form_with_other_spans_mixed_in_gives_the_same(read):
    request = json.loads(OTLP)
    group = request["resourceSpans"][0]
    for span in spans_of(request):
        span |= {"parentSpanId": span.get("parentSpanId", ""), "flags": 256, "status": span.get("status", {})}
        span["attributes"].reverse()
    foreign = {"traceId": "f" * 32, "spanId": "f" * 16, "attributes": [{"key": "x", "value": {"doubleValue": "NaN"}}]}
    group["scopeSpans"].insert(0, {"scope": {"name": "fastapi"}, "spans": [foreign]})
    text = json.dumps(request, sort_keys=True).replace('"doubleValue": 4.0', '"doubleValue": 4')
    text = re.sub(r'"intValue": "(\d+)"', r'"intValue": \1', text)
    found = read('{"resourceMetrics":[]}\n{}\n' + text)
    assert (found, found.skipped) == (RECORDS, 0)


def test_links_without_attributes_get_their_relation_from_the_spans(read, tmp_path):
    first, second, member, batch = records = plain_tasks(4)
    first.trace_id = second.trace_id = member.trace_id
    batch.kind, batch.batch_size, member.batch_size = "batch", 1, 1
    second.links = (Link(first.trace_id, first.span_id, "after"),)
    member.links = (Link(second.trace_id, second.span_id, "after"), Link(batch.trace_id, batch.span_id, "batch"))
    batch.links = (Link(member.trace_id, member.span_id, "member"),)
    request = json.loads(next(save(tmp_path / "out", records).iterdir()).read_text())
    for span in spans_of(request):
        span["links"] = [{key: link[key] for key in ("traceId", "spanId")} for link in span.get("links", ())]
    assert read(json.dumps(request)) == records


def test_a_scopes_version_is_a_format_only_if_it_is_a_whole_number(read):
    request = json.loads(OTLP)
    scope = request["resourceSpans"][0]["scopeSpans"][0]["scope"]
    scope["version"] = "99.0.0"
    assert read(json.dumps(request)) == RECORDS
    scope |= {"version": "99", "attributes": []}
    with pytest.raises(InputError, match="format version 99"):
        read(json.dumps(request))


def test_protobufs_own_json_is_read(read):
    text = re.sub(r'Id":"(\w+)"', lambda m: f'Id":"{base64.b64encode(bytes.fromhex(m[1])).decode()}"', OTLP)
    assert read(text) == RECORDS
    assert read(re.sub(r'"\w+":', lambda m: re.sub("[A-Z]", lambda c: f"_{c[0].lower()}", m[0]), text)) == RECORDS


@both_formats
def test_torn_and_corrupt_lines_are_skipped_and_counted(read, text):
    found = read(f"{text[300:].splitlines()[0]}\n{text[:200]}\nnot JSON\n{text[:150]}{text}{text[:90]}")
    assert (found, found.skipped) == (RECORDS, 5)


@pytest.mark.parametrize(
    "damage",
    [
        {"spanId": "not an id at all"},
        {"endTimeUnixNano": "1"},
        {"startTimeUnixNano": str(2**70)},
        {"attributes": [{"key": "gputrace.kind", "value": {"stringValue": "task"}}, 5]},
    ],
)
def test_one_bad_span_does_not_cost_its_line(read, damage):
    request = json.loads(OTLP)
    spans_of(request)[0] |= damage
    found = read(json.dumps(request))
    assert (found, found.skipped) == (RECORDS[1:], 1)


def test_a_span_in_several_files_and_formats_counts_once(read, tmp_path):
    tasks = plain_tasks(2500)
    for name, part in {"a": tasks[:1500], "b": tasks[1000:], "c": tasks[::7] * 2}.items():
        save(tmp_path / "all" / name, part)
    assert read(tmp_path / "all") == tasks
    assert read(STORED) == RECORDS


def test_a_recording_splits_into_parts_that_other_processes_can_read(tmp_path):
    tasks = plain_tasks(30)
    for at in range(3):
        save(tmp_path / str(at), tasks[10 * at : 10 * at + 10])
    (tmp_path / "notes.txt").write_text("mine")
    recording = Recording([tmp_path], progress=lambda *_: None)
    parts = pickle.loads(pickle.dumps(recording.parts(recording.size // 2)))
    assert [list(part) for part in parts] == [tasks[:20], tasks[20:]]
    assert [(len(part.notes), part.needs_whole) for part in parts] == [(1, False), (0, False)]


def test_a_second_pass_agrees_with_the_first_while_a_file_grows_and_is_renamed(tmp_path):
    first, *rest = NDJSON.splitlines(keepends=True)
    part = tmp_path / "gputrace-1.part"
    part.write_text(first)
    recording = Recording([tmp_path])
    assert list(recording) == RECORDS[:1]
    with part.open("a") as file:
        file.writelines(rest)
    part.rename(part.with_suffix(".ndjson"))
    assert list(recording) == RECORDS[:1]


def test_progress_ends_at_the_size_of_the_files():
    calls = []
    list(Recording([STORED], progress=lambda *call: calls.append(call)))
    assert calls[-1] == (len(OTLP) + len(NDJSON),) * 2


def test_other_files_in_a_directory_are_passed_over_and_named(read, tmp_path):
    files = {"a.jsonl": OTLP, "report.html": f"<html>{OTLP}", "stats.json": '{"count": 1}', ".gitignore": "*"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    found = read(tmp_path)
    assert (found, found.skipped) == (RECORDS, 0)
    assert [name for name in files if name in found.notes] == ["report.html", "stats.json"]
    (tmp_path / "a.jsonl").unlink()
    with pytest.raises(InputError, match="No recording was found in"):
        read(tmp_path)


REFUSALS = {
    "empty": ("", "it is empty"),
    "blank": ("\ufeff \n\n", "it is empty"),
    "csv": ("model,ms\nembed,3\n", "not a recording"),
    "other JSON": ('{"spans": []}', "not a recording"),
    "other spans": ('{"resourceSpans":[{"scopeSpans":[{"spans":[]}]}]}', "no gputrace spans"),
    "nested": ("[" * 100_000, "nested too deeply"),
    "nested and closed": ("[" * 100_000 + "]" * 100_000, "nested too deeply"),
    "nested in a request": ('{"resourceSpans":' * 100_000, "nested too deeply"),
    "newer file": (OTLP.replace('version","value":{"intValue":"1"', 'version","value":{"intValue":"2"'), "version 2"),
    "newer ndjson": (NDJSON.replace('"format_version":1', '"format_version":2'), "version 2.*Upgrade"),
    "newer and unlike ours": ('{"gputrace":{"format_version":7},"id":1}', "version 7"),
    "torn": (OTLP[:400], "torn or corrupt"),
    "zip": ("PK\x03\x04 and so on", "compressed with zip"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_file_that_cannot_be_read_gets_one_line_with_the_cause(read, case):
    text, cause = REFUSALS[case]
    with pytest.raises(InputError, match=f"input: .*{cause}") as raised:
        read(text)
    assert "\n" not in str(raised.value)


def test_a_missing_path_is_named(read):
    with pytest.raises(InputError, match="nowhere: No such file"):
        read(Path("nowhere"))


def test_a_recording_can_be_piped_in(cli):
    assert json.loads(cli("report", "-", "--json", input=OTLP).stdout)["dropped"] == 5
