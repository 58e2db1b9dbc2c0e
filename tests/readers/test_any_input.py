"""Every format gives the same result however it was saved, and any input gives a result or one line."""

import gzip
import json
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gputrace
from gputrace.delivery.registry import open_exporter
from gputrace.errors import InputError
from gputrace.readers.context import ReadContext
from gputrace.readers.follow import Follower
from gputrace.readers.follow_state import open_state, save_state
from gputrace.readers.recording import Recording
from gputrace.settings import Settings

from support import kineto_traces as kineto
from support import query_replies
from support import triton_traces as triton
from support.paths import ROOT

SAMPLES = {
    "file": (ROOT / "tests/fixtures/format-1/recording.jsonl").read_text(),
    "ndjson": (ROOT / "tests/fixtures/format-1/recording.ndjson").read_text(),
    "triton": triton.trace(triton.request(1, request_id="größe", payload="1,2"), triton.pipeline(2)),
    "triton-otel": "".join(triton.otel_line([span]) for span in triton.otel_spans(1, 10**18)),
    "kineto": json.dumps(json.loads(kineto.profile())),
    "jaeger": json.dumps(query_replies.jaeger(query_replies.REQUEST)),
    "tempo": json.dumps(query_replies.tempo(query_replies.REQUEST)),
}


def dumped(text, **options):
    return "".join(json.dumps(json.loads(line), **options) + "\n" for line in text.splitlines())


SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n\n" + text.replace("\n", "\n \n"),
    "no last newline": str.rstrip,
    "spaces": dumped,
    "escapes": lambda text: dumped(text, separators=(",", ":")),
    "indented": lambda text: dumped(text, indent=2),
    "not indented": lambda text: dumped(text, indent=0),
    "sorted, tabs and crlf": lambda text: dumped(text, indent="\t", sort_keys=True).replace("\n", "\r\n"),
    "twice": lambda text: text + text,
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip in two members": lambda text: gzip.compress(text.encode()[:99]) + gzip.compress(text.encode()[99:]),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("sample", SAMPLES)
def test_how_a_file_was_saved_changes_nothing(read, sample):
    expected = read(SAMPLES[sample])
    assert expected.tasks
    for name, saving in SAVINGS.items():
        found = read(saving(SAMPLES[sample]))
        assert (found, found.skipped) == (expected, 0), name


@pytest.mark.parametrize("sample", ["file", "ndjson", "triton-otel"])
def test_lines_gathered_into_an_array_are_read(read, sample):
    array = [json.loads(line) for line in SAMPLES[sample].splitlines()]
    assert read(json.dumps(array)) == read(json.dumps(array, indent=2)) == read(SAMPLES[sample])


def test_a_gzip_file_that_is_cut_short_gives_what_it_holds(read):
    packed = gzip.compress(triton.numbered(1, 200).encode())
    found = read(packed[: len(packed) // 2])
    assert 50 < len(found.tasks) < 150
    assert found.skipped == 1


def test_a_gzip_file_with_a_wrong_checksum_or_padding_gives_all_that_it_holds(tmp_path):
    packed = gzip.compress(triton.numbered(1, 200).encode())
    for data, skipped in ((packed[:-8] + bytes(8), 1), (packed + b"other", 1), (packed + bytes(512), 0)):
        (tmp_path / "input").write_bytes(data)
        tasks = gputrace.load(tmp_path / "input")
        assert (len(tasks), tasks.skipped) == (200, skipped)


def test_a_file_that_starts_with_zeros_is_not_taken_for_utf_32(tmp_path):
    (tmp_path / "whole").write_text(SAMPLES["file"])
    (tmp_path / "truncated").write_bytes(bytes(100) + b"\n" + SAMPLES["file"].encode())
    assert gputrace.load(tmp_path / "truncated") == gputrace.load(tmp_path / "whole")


def reads_or_refuses(data):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "input")
        path.write_bytes(data)
        try:
            records = list(Recording([path]))
            with open_state(Path(directory, ".state")) as state:
                records += [
                    r
                    for step in Follower([Path(directory)], state, ReadContext()).steps(last=True)
                    for r in step.records
                ]
                save_state(Path(directory, ".state"), state)
        except InputError as error:
            assert str(error).isprintable()
            return
        for record in records:
            assert re.fullmatch("[0-9a-f]{32} [0-9a-f]{16}", f"{record.trace_id} {record.span_id}")
            assert 0 <= record.start_ns <= record.end_ns < 2**63
        for target in (f"ndjson:{directory}", "otlp"):  # neither writes or connects until it is asked to send
            assert len(open_exporter(target, Settings()).encode(records)) == len(records)


TOKEN = re.compile(r'"[^"]*"|[\d.]+|.', re.DOTALL)
ODD_VALUES = [
    *("null", "true", "[]", "{}", '""', "0", "1", "2", "-1", "0.5", "1e999", "1e-999999999", "NaN", '"NaN"', "9" * 18),
    *(str(2**63 - 1), f'"{2**63 - 1}"', "9" * 5000, '"\\ud800"', '"²"', '"\x00"', "[[1], {}]", "[" * 2000),
    *('"', "]", "}", ",", "\n", "\\", ""),
]


@st.composite
def damaged(draw, text):
    tokens = TOKEN.findall(text)
    values = [at for at in range(1, len(tokens)) if ":" in tokens[at - 2 : at] and tokens[at] != " "]
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.sampled_from(values) | st.integers(0, len(tokens) - 1))
        tokens[at] = draw(st.sampled_from(ODD_VALUES) | st.sampled_from(tokens))
    data = "".join(tokens).encode()
    if draw(st.integers(0, 3)):
        return data
    data = gzip.compress(data) if draw(st.booleans()) else data
    cut = draw(st.integers(0, len(data)))
    return data[:cut] + draw(st.binary(max_size=8)) + data[draw(st.integers(cut, len(data))) :]


@pytest.mark.parametrize("examples", [30, pytest.param(250, marks=pytest.mark.full)])
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_damaged_file_gives_a_result_or_one_line(sample, examples):
    settings(max_examples=examples)(given(damaged(SAMPLES[sample]))(reads_or_refuses))()


@given(st.binary(max_size=200))
def test_any_bytes_give_a_result_or_one_line(data):
    reads_or_refuses(data)
