"""A recording that is read on several cores gives what one pass gives."""

import os
import shutil

import pytest

from gputrace.analysis.report import analyse
from gputrace.analysis.requests import slowest_requests
from gputrace.analysis.table.builder import build_table
from gputrace.analysis.table.parallel import read_table
from gputrace.cli.views.json import report_json, requests_json
from gputrace.readers.recording import Recording
from gputrace.schema.record import Link, Mark

from support.saving import save
from support.scenes import EPOCH_NS, MS, gpu_server, span


def result(read, directory):
    steps = []
    recording = Recording([directory], progress=lambda done, total: steps.append(done))
    report = analyse(read(recording), skipped=recording.skipped, notes=recording.notes)
    return report_json(report), requests_json(slowest_requests(report.causes, report.rows, 30)), steps


@pytest.mark.parametrize("copied", [False, pytest.param(True, marks=pytest.mark.full)])
def test_parts_add_up_to_the_whole(tmp_path, copied):
    records = list(gpu_server(600))
    run = span(0, kind="group", end_ns=EPOCH_NS + 900 * MS)
    for number, record in enumerate(records[250:], 250):
        record.action_id, record.attributes = f"r{number}", {"tenant": number // 300, "send_ns": number}
        record.marks = (Mark("token", record.end_ns),)
        if number % 50 == 0:
            record.trace_id, record.parent_span_id = run.trace_id, run.span_id
            record.links = (Link(run.trace_id, records[number - 50].span_id, "after"),)
    slowest = max((record for record in records[200:] if record.kind == "task"), key=lambda record: record.total_ns)
    slowest.result, slowest.attributes = "failed", {"oom.allocator": "CuPy", "allocator.retries": 2}
    records += [run, span(0, kind="loss", dropped=7)]
    for part in range(4):
        (file,) = save(tmp_path / str(part), records[part * 200 : part * 200 + 200]).glob("*.jsonl")
        file.write_text(file.read_text() + '{"resourceSpans":[{"torn\n')
    (tmp_path / "notes.txt").write_text("not a recording")
    if copied:
        shutil.copytree(tmp_path / "3", tmp_path / "copy")

    *expected, _ = result(lambda recording: build_table(recording, "tenant"), tmp_path)
    *found, steps = result(lambda recording: read_table(recording, "tenant", part_bytes=1), tmp_path)
    assert found == expected
    assert any(each["out_of_memory"] and each["allocator_retries"] for each in found[1])
    assert (found[0]["tasks"], found[0]["dropped"], found[0]["skipped_records"]) == (600, 7, 4 + copied)
    if len(os.sched_getaffinity(0)) > 1:
        assert (steps == sorted(steps)) != copied  # only a copy makes it start again
