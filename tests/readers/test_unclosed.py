"""A recording that was not closed says so, and the marks that tell are never records."""

import contextlib
import gzip
import json

import pytest

import gputrace
from gputrace.analysis.table.parallel import read_table
from gputrace.process.descriptors import HeldFile
from gputrace.readers.recording import Recording

from support.paths import ROOT

FIXTURES = ROOT / "tests/fixtures/format-1"
OTLP, NDJSON = (FIXTURES / "recording.jsonl").read_text(), (FIXTURES / "recording.ndjson").read_text()
ONE = "The recording of 1 process was not closed, so its last tasks may be missing."
TWO = "The recording of 2 processes was not closed, so their last tasks may be missing."


def name(pid, number=1):
    return f"gputrace-20250301T093000Z-{pid}-0a1b2c3d-{number:06}"


def mark(file, state):
    attributes = [
        {"key": "gputrace.format_version", "value": {"intValue": "1"}},
        {"key": "gputrace.file", "value": {"stringValue": file}},
        {"key": "gputrace.file_state", "value": {"stringValue": state}},
    ]
    scoped = {"scope": {"name": "gputrace", "version": "0.1.0", "attributes": attributes}, "spans": []}
    request = {"resourceSpans": [{"scopeSpans": [scoped], "resource": {"attributes": []}}]}
    return json.dumps(request, separators=(",", ":")) + "\n"


def written(file, spans=OTLP, *, closed):
    return mark(file, "opened") + spans + mark(file, "closed") * closed


def test_a_closed_file_and_one_without_marks_get_no_remark(read):
    plain, closed = read(OTLP), read(written(name(1), closed=True))
    assert (closed, closed.skipped, closed.notes, plain.notes) == (plain, 0, "", "")


@pytest.mark.parametrize(
    "saved",
    [
        str,
        lambda text: gzip.compress(text.encode()),
        lambda text: "".join(json.dumps(json.loads(line), indent=2, sort_keys=True) for line in text.splitlines()),
    ],
    ids=["joined", "gzip", "indented"],
)
def test_processes_that_left_a_file_open_are_counted_once(read, saved):
    files = [(name(1), True), (name(1, 2), False), (name(1, 3), False), (name(2), True), (name(3), False)]
    found = read(saved("".join(written(file, closed=closed) for file, closed in files)))
    assert (found, found.skipped, found.notes) == (read(OTLP), 0, TWO)


@pytest.mark.full
def test_marks_are_matched_across_parts_that_are_read_in_parallel(tmp_path):
    pieces = [mark(name(1), "opened") + OTLP, *(mark(name(pid), "opened") for pid in (2, 3)), mark(name(1), "closed")]
    for number, piece in enumerate(pieces):
        (tmp_path / str(number)).write_text(piece)
    read_table(recording := Recording([tmp_path]), part_bytes=1)
    assert recording.notes == recording.unclosed == [TWO]


@pytest.mark.parametrize(
    ("suffix", "text"),
    [(".jsonl", written(name(1), closed=False)), (".part", NDJSON), (".part", "")],
    ids=["file", "ndjson", "empty"],
)
def test_a_file_is_still_being_written_until_nobody_holds_it(read, tmp_path, suffix, text):
    with contextlib.closing(HeldFile(str(tmp_path / f"{name(1)}{suffix}"))) as file:
        file.append([text.encode()])
        assert read(tmp_path).notes == "The recording is still being written: 1 process is still recording."
    assert read(tmp_path).notes == ONE


def test_a_file_that_is_closed_while_it_is_read_is_not_called_unclosed(tmp_path):
    (tmp_path / "file").write_text(written(name(1), closed=False))
    recording = Recording([tmp_path])
    (tmp_path / "file").write_text(written(name(1), closed=True))
    assert list(recording) and "still being written" in recording.notes[0]


@pytest.mark.full
def test_every_view_says_it_once(cli, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / f"{name(1)}.jsonl").write_text(written(name(1), closed=False))
    assert json.loads(cli("report", "out", "--json", "--html", "page.html").stdout)["notes"].count(ONE) == 1
    assert (tmp_path / "page.html").read_text().count(ONE) == 1
    assert " ".join(cli("diff", FIXTURES / "recording.jsonl", "out").stdout.split()).count(f"out: {ONE}") == 1
    assert " ".join(cli("run", "--append", "-o", "out", "--", "true").stderr.split()).count(ONE) == 1


@pytest.mark.full
@pytest.mark.parametrize("closed", [True, False])
def test_a_file_of_marks_alone_is_an_empty_recording(cli, tmp_path, closed):
    (tmp_path / "file").write_text(written(name(1), "", closed=closed))
    assert gputrace.load(tmp_path / "file") == []
    said = cli("report", "file", "--html", "page.html").stdout
    assert "0 tasks" in said and "Passed over" not in said and said.count(ONE) == (not closed)
    for flags in ([], ["--state", "state"]):
        assert "accepted 0 tasks" in cli("export", "file", "--to", "file:copy", *flags).stderr
    assert not list((tmp_path / "copy").iterdir())
