"""Following gives each record once, wherever a writer pauses and whenever the follower starts again."""

import gzip
import itertools
import json
import os
import time

import pytest

from gputrace.errors import InputError
from gputrace.process.descriptors import HeldFile
from gputrace.readers.context import ReadContext
from gputrace.readers.follow import Follower
from gputrace.readers.follow_state import open_state, save_state

from support.every_field import RECORDS
from support.paths import ROOT
from support.triton_traces import US, numbered, otel_line, otel_spans, pipeline, request, trace

OTLP, NDJSON = (
    (ROOT / "tests/fixtures/format-1" / name).read_text() for name in ("recording.jsonl", "recording.ndjson")
)
SECOND = 10**9


@pytest.fixture
def look(tmp_path):
    """Start a follower on the test's directory, and return what is new."""

    def look(*, last=False, delete=False, most_steps=None):
        with open_state(tmp_path / ".state") as state:
            follower = Follower([tmp_path], state, ReadContext())
            records = []
            for step in itertools.islice(follower.steps(last=last), most_steps):
                records += step.records
                save_state(tmp_path / ".state", state)
            if delete:
                follower.delete_accepted()
            return records

    return look


def write(path, text, *, age_s=0):
    """A file with a time in the future is sure to count as just written, however slow the test."""
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    os.utime(path, (time.time(), time.time() - (age_s or -30)))


def requests_in(records):
    return sorted(int(record.action_id) for record in records if record.kind == "task")


def essentials(records):
    return sorted((r.span_id, r.parent_span_id, r.kind, r.result, r.total_ns, repr(r.attributes)) for r in records)


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_triton_file_that_grows_in_any_pieces_gives_each_request_once_and_whole(look, read, tmp_path, interleaved):
    pair = [request(6), request(7)]
    pair = [[f for both in zip(*pair, strict=True) for f in both]] if interleaved else pair
    text = trace(request(1, payload='"]'), pipeline(2), request(5, ran=False, ended=False), *pair, request(8))
    sent = []
    for cut in [*range(0, len(text), 211), len(text)]:
        write(tmp_path / "trace.json", text[:cut])
        sent += look()
    assert essentials(sent) == essentials(read(tmp_path / "trace.json"))


def test_the_last_request_of_an_open_file_is_sent_once_the_file_is_quiet(look, tmp_path):
    write(tmp_path / "trace.json", numbered(1, 3, closed=False))
    assert requests_in(look()) == [1, 2]
    write(tmp_path / "trace.json", numbered(1, 3, closed=False), age_s=10)
    assert requests_in(look()) == [3]
    write(tmp_path / "trace.json", numbered(1, 5))
    assert (requests_in(look()), look()) == ([4, 5], [])


def test_a_restarted_server_may_write_over_a_name(look, tmp_path):
    write(tmp_path / "trace.json.0", trace(request(1, SECOND, request_id=1)))
    assert requests_in(look(last=True)) == [1]
    write(tmp_path / "trace.json.0", trace(request(1, 2 * SECOND, request_id=2)))
    assert requests_in(look(last=True)) == [2]


def test_a_file_that_is_compressed_afterwards_is_not_sent_again(look, tmp_path):
    write(tmp_path / "trace.json.0", numbered(1, 9))
    assert len(requests_in(look(last=True))) == 9
    (tmp_path / "trace.json.0").unlink()
    write(tmp_path / "trace.json.0.gz", gzip.compress(numbered(1, 9).encode()))
    assert look(last=True) == []


def test_a_batch_that_straddles_files_is_sent_once_with_its_whole_size(look, tmp_path):
    members = [request(n, SECOND + n * US, queue_ns=(100 - n) * US) for n in (1, 2, 3)]
    write(tmp_path / "trace.json.0", trace(*members[:2]))
    assert look() == []
    write(tmp_path / "trace.json.1", trace(members[2]))
    assert [(record.kind, record.batch_size) for record in look()] == [("task", 3), ("task", 3), ("batch", 3)]
    assert [(record.kind, record.batch_size) for record in look(last=True)] == [("task", 3)]


def test_a_server_on_this_host_gets_its_clock_and_keeps_it(look, tmp_path):
    now_ns, stamp_ns = time.time_ns(), time.monotonic_ns() - SECOND
    for number, late_s in enumerate((5, 7200)):  # the second is written at a shutdown, after idle hours
        write(tmp_path / f"trace.json.{number}", trace(request(number + 1, stamp_ns)), age_s=-late_s)
        [task] = [record for record in look(last=True) if record.kind == "task"]
        assert abs(task.start_ns - (now_ns - SECOND)) < SECOND / 2


def test_tritons_own_spans_wait_for_the_rest_of_their_request_across_a_restart(look, tmp_path):
    compute, *rest = otel_spans(1, 10**18)
    write(tmp_path / "otel.jsonl", otel_line([compute]))
    assert look(last=True) == []
    write(tmp_path / "otel.jsonl", otel_line([compute]) + otel_line(rest))
    assert [(record.kind, record.exec_ns) for record in look(last=True)] == [("task", 500 * US)]
    assert look(last=True) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("indent", [None, 2])
def test_our_own_file_may_grow_in_any_pieces_and_be_renamed(look, tmp_path, encoding, indent):
    data = "".join(json.dumps(json.loads(line), indent=indent) + "\n" for line in NDJSON.splitlines()).encode(encoding)
    sent = []
    for cut in range(0, len(data), len(data) // 9):
        write(tmp_path / "gputrace-1.part", data[:cut])
        sent += look()
    (tmp_path / "gputrace-1.part").unlink()
    write(tmp_path / "gputrace-1.ndjson", data)
    assert sent + look() == RECORDS


def test_only_files_that_are_finished_and_sound_are_deleted(look, tmp_path):
    kept = {
        "trace.json": numbered(1, 2),  # Triton may have it open
        "trace.json.1": numbered(3, 4, closed=False),
        "trace.json.2": numbered(5, 7).replace('{"id":6,"model_name"', "damage"),
        "collector.jsonl": OTLP,
        "notes.txt": "mine",
    }
    for name, text in (
        kept | {"trace.json.0": numbered(8, 9), "gputrace-1.ndjson": NDJSON, "gputrace-2.jsonl": OTLP}
    ).items():
        write(tmp_path / name, text)
    live = HeldFile(str(tmp_path / "gputrace-3.jsonl"))
    write(tmp_path / "gputrace-3.jsonl", OTLP)
    look(last=True, delete=True)
    live.close()
    assert {name for name in os.listdir(tmp_path) if not name.startswith(".")} == {*kept, "gputrace-3.jsonl"}


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ('{"version": 2}', "a later gputrace"),
        ('{"version": 1}', "not the state"),
        ("[1", "not the state"),
        ('{"version": 1, "files": {}, "triton_spans": [5]}', "not the state"),
    ],
)
def test_a_state_file_that_is_not_ours_is_refused_and_left(look, tmp_path, saved, cause):
    (tmp_path / ".state").write_text(saved)
    with pytest.raises(InputError, match=cause):
        look()
    assert (tmp_path / ".state").read_text() == saved


@pytest.mark.full
def test_a_long_file_can_be_left_after_any_step(look, tmp_path):
    write(tmp_path / "trace.json", numbered(1, 25_000))
    steps = [requests_in(look(most_steps=1)) for _ in range(4)]
    assert [bool(step) for step in steps] == [True, True, True, False]
    assert sum(steps, []) == list(range(1, 25_001))  # noqa: RUF017


def test_a_position_that_the_first_release_saved_is_resumed(look, tmp_path):
    saved = (ROOT / "tests/fixtures/export-position-v1.json").read_text()
    (tmp_path / ".state").write_text(saved.replace("/traces", str(tmp_path)))
    added = (ROOT / "tests/fixtures/format-1-additions/recording.ndjson").read_text().splitlines(keepends=True)[0]
    write(tmp_path / "recording.ndjson", NDJSON + added, age_s=60)
    assert [record.span_id for record in look(last=True)] == [json.loads(added)["span_id"]]
