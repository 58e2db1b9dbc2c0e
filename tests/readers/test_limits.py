"""A reader's memory is bounded, whatever a file holds."""

import gzip
import json
import sys

import pytest

from gputrace.errors import InputError
from gputrace.readers.context import ReadContext
from gputrace.readers.follow import Follower
from gputrace.readers.follow_state import open_state
from gputrace.readers.recording import Recording

from support.paths import ROOT

OTLP = (ROOT / "tests/fixtures/format-1/recording.jsonl").read_text()
MIB = 1 << 20
TRITON, KINETO = '[{"id":1,"model_name":"m","model_version":1},', '{"deviceProperties":[],"traceEvents":['


def document(number, attribute):
    ids = {"trace_id": f"{number + 1:032x}", "span_id": f"{number + 1:016x}"}
    rest = {"gputrace": {"kind": "task", "total_ns": 1}, "attributes": {"a": attribute}}
    return json.dumps({"@timestamp": "2025-01-01T00:00:00Z", **ids, **rest}, separators=(",", ":")) + "\n"


# The start, what is repeated, and how often.
TOO_MUCH = {
    "a long line": ('{"resourceSpans":[],"x":"', "a" * MIB, 500),
    "a line of wide characters": ('{"resourceSpans":[],"x":"', "😀" + "a" * MIB, 150),
    "an indented array": ('{\n"resourceSpans":[],\n"x":[', "0.5,\n" * MIB, 6),
    "empty objects": ('{"resourceSpans":[', "{}," * MIB, 10),
    "ndjson's attributes": ('{"@timestamp":"","gputrace":{},"attributes":{"a":[', "[]," * MIB, 10),
    "an array in Triton's": (TRITON + '{"id":1, "timestamps":[', "0.5," * MIB, 7),
    "an endless Triton request": (TRITON, '{"id":1,"timestamps":[{"name":"X","ns":1000}]},' * 10_000, 600),
    "an array in the profiler's": (KINETO + '{"args":[', "0.5," * MIB, 4),
}

MEASURED = """
    import sys
    from gputrace.cli.main import main
    try:
        main()
    finally:
        print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
@pytest.mark.parametrize("case", TOO_MUCH)
def test_a_small_file_that_unpacks_to_too_much_is_refused_in_one_line_and_little_memory(python, tmp_path, case):
    start, piece, count = TOO_MUCH[case]
    (tmp_path / "input").write_bytes(gzip.compress(start.encode()) + gzip.compress(piece.encode()) * count)
    done = python(MEASURED, "report", "input", status=2)
    (line,) = done.stderr.splitlines()
    assert line.startswith("gputrace: input: ") and int(done.stdout) < 500_000


@pytest.mark.full
def test_large_records_are_read_a_few_at_a_time(tmp_path):
    with gzip.open(tmp_path / "input", "wt", 1) as file:
        file.writelines(document(number, "a" * 500_000) for number in range(600))
    assert sum(map(len, Recording([tmp_path / "input"]).chunks())) == 600


def follow(path):
    context = ReadContext()
    with open_state(path.with_name(".state")) as state:
        return [
            record for step in Follower([path], state, context).steps(last=True) for record in step.records
        ], context


@pytest.mark.parametrize(("character", "count"), [(",", 2 * MIB), pytest.param("a", 40 * MIB, marks=pytest.mark.full)])
def test_a_record_over_the_limit_is_skipped_and_named_and_the_next_is_read(read, tmp_path, character, count):
    expected, found = read(OTLP), read(document(1, character * count) + OTLP)
    assert (found, found.skipped) == (expected, 1) and "A record was skipped: one record" in found.notes
    followed, context = follow(tmp_path / "input")
    assert followed == expected and context.skipped


def test_a_record_under_the_limit_is_read_whatever_follows_it(read):
    indented = json.dumps(json.loads(document(1, "a" * 2 * MIB)), indent=1)
    assert len(read(f"{indented}\n" + "," * 2 * MIB).tasks) == 1


def test_a_huge_resource_is_not_repeated_in_every_record(read):
    found = read(document(1, 1).replace('"attributes"', f'"resource":{{"big":"{"a" * MIB}","small":1}},"attributes"'))
    assert found.tasks[0].resource == {"small": 1} and "left out" in found.notes


def test_a_state_file_that_is_too_large_is_refused(tmp_path):
    (tmp_path / ".state").write_text('{"version":1,"files":{},"x":[' + "[]," * 2 * MIB + "1]}")
    with pytest.raises(InputError, match="too large to be the state"):
        follow(tmp_path / "input")
