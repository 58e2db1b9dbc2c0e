"""`gputrace export`, as a command."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from support import servers
from support.every_field import RECORDS
from support.paths import ROOT
from support.receivers import HANG, ElasticsearchStub, OtlpStub
from support.triton_traces import numbered
from support.waiting import wait_until

pytestmark = pytest.mark.full  # each test starts several processes

RECORDING = ROOT / "tests/fixtures/format-1/recording.jsonl"


@pytest.fixture
def traces(tmp_path):
    (tmp_path / "traces").mkdir()
    return tmp_path / "traces"


@pytest.fixture
def sidecar(tmp_path, traces):
    """Start `gputrace export traces --follow ARGUMENTS`."""
    started = []

    def start(*arguments, env=None):
        command = [sys.executable, "-m", "gputrace", "export", traces, "--follow", *arguments]
        process = subprocess.Popen(
            command, cwd=tmp_path, env=os.environ | (env or {}), stderr=subprocess.PIPE, text=True
        )
        started.append(process)
        assert "Following" in process.stderr.readline()
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


def stop(process, number=signal.SIGTERM):
    process.send_signal(number)
    said = process.stderr.read()
    assert "Traceback" not in said
    return process.wait(), said


def requests_at(receiver):
    return sorted(int(span.attributes["gputrace.action_id"]) for span in receiver.tasks)


def visible(directory):
    return sorted(name for name in os.listdir(directory) if not name.startswith("."))


def test_a_recording_goes_to_each_destination_whole_whatever_max_disk_says(cli, read, tmp_path):
    with OtlpStub() as receiver:
        receiver.faults.append(503)
        targets = ["--to", "ndjson:a", "--to", f"file:b,otlp:{receiver.url}"]
        done = cli("export", RECORDING, *targets, env={"GPUTRACE_MAX_DISK": "1kb"})
        assert len(receiver.tasks) == 1
    assert read(tmp_path / "a") == read(tmp_path / "b") == RECORDS
    assert done.stderr.count("accepted 1 task.") == 3


@pytest.mark.parametrize(("fault", "timeout", "said"), [(400, "30s", "1 rejected"), (503, "1s", "1 not delivered")])
def test_the_status_is_1_unless_all_was_accepted(cli, read, tmp_path, fault, timeout, said):
    with OtlpStub() as receiver:
        receiver.always = fault
        targets = ["--to", f"otlp:{receiver.url}", "--to", "file:out"]
        done = cli("export", RECORDING, *targets, "--timeout", timeout, status=1)
    assert said in done.stderr
    assert read(tmp_path / "out") == RECORDS


def test_the_commands_own_time_does_not_count_against_a_destinations_timeout(cli, read, tmp_path):
    cli("export", RECORDING, "--to", "file:out", "--timeout", "0.000001s")
    assert read(tmp_path / "out") == RECORDS


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["traces", "--to", "perfetto:traces/mine.jsonl"], "is a recording"),
        (["traces", "--to", "ndjson:traces", "--follow"], "both read and written"),
        (["traces", "--to", "ndjson:out", "--follow", "--state", "traces/mine.jsonl/x"], "cannot be kept"),
        (["traces", "--to", "ndjson:out", "--triton-start", "noon"], "a time such as"),
    ],
)
def test_a_mistake_gets_one_line_and_harms_nothing(cli, traces, arguments, cause):
    shutil.copy(RECORDING, traces / "mine.jsonl")
    [line] = cli("export", *arguments, status=2).stderr.splitlines()
    assert cause in line
    assert (os.listdir(traces), (traces / "mine.jsonl").read_text()) == (["mine.jsonl"], RECORDING.read_text())


def test_the_sidecar_sends_each_request_once_across_restarts(sidecar, cli, traces, tmp_path):
    with OtlpStub() as receiver:
        arguments = ["--to", f"otlp:{receiver.url}", "--to", "ndjson:traces/out", "--state", tmp_path / "state.json"]
        (traces / "trace.json.0").write_text(numbered(1, 3))
        (traces / "trace.json.1").write_text(numbered(4, 6)[:-900])
        process = sidecar(*arguments)
        wait_until(lambda: receiver.tasks)
        assert "Another gputrace export" in cli("export", traces, *arguments, status=2).stderr
        assert stop(process, signal.SIGINT)[0] == 0

        process = sidecar(*arguments)
        with (traces / "trace.json.1").open("a") as file:
            file.write(numbered(4, 6)[-900:])
        (traces / "trace.json.2").write_text(numbered(7, 8))  # as Triton exits, just before its sidecar is stopped
        assert stop(process)[0] == 0
        assert requests_at(receiver) == list(range(1, 9))
    assert sorted(os.listdir(traces)) == ["out", "trace.json.0", "trace.json.1", "trace.json.2"]


@pytest.mark.parametrize("fault", [401, pytest.param(503, marks=pytest.mark.full)])
def test_what_was_not_accepted_is_neither_deleted_nor_forgotten(sidecar, cli, traces, fault):
    (traces / "trace.json.0").write_text(numbered(1, 3))
    os.utime(traces / "trace.json.0", (10**9, 10**9))
    options = ["--delete", "--state", "state.json"]
    with OtlpStub() as receiver:
        receiver.always = fault
        process = sidecar("--to", f"otlp:{receiver.url}", *options)
        wait_until(lambda: receiver.requests)
        assert process.wait(30) == 1 if fault == 401 else stop(process)[0] == 128 + signal.SIGTERM
        assert visible(traces) == ["trace.json.0"]
    with OtlpStub() as receiver:  # the first may still be reading a request that the sidecar gave up on
        cli("export", traces, "--to", f"otlp:{receiver.url}", *options)
        assert (requests_at(receiver), visible(traces)) == ([1, 2, 3], [])


def test_a_file_with_one_rejected_request_is_kept(cli, traces):
    (traces / "trace.json.0").write_text(numbered(1, 3))
    with ElasticsearchStub() as server:
        server.item_status = lambda document: 400 if document["gputrace"].get("action_id") == "2" else None
        done = cli("export", traces, "--to", f"elasticsearch:{server.url}", "--delete", status=1)
    assert "accepted 2 tasks; 1 rejected" in done.stderr
    assert visible(traces) == ["trace.json.0"]


def test_a_hung_receiver_does_not_hold_up_a_stop(sidecar, traces):
    (traces / "trace.json").write_text(numbered(1, 3))
    with ElasticsearchStub() as server:
        server.always = HANG
        process = sidecar("--to", f"elasticsearch:{server.url}")
        wait_until(lambda: server.requests)
        process.terminate()
        assert process.wait(20) == 128 + signal.SIGTERM  # its own timeout is 30 s
        assert "3 not delivered" in process.stderr.read()


def test_the_sidecar_puts_each_request_in_opensearch_once(sidecar, traces, opensearch_url):
    service = servers.unique_service()
    options = ["--to", f"elasticsearch:{opensearch_url}", "--delete"]
    # After SIGTERM a request has only three seconds, which a busy OpenSearch may exceed, so that waits for every file.
    for first, stopping, most_left in ((1, signal.SIGKILL, 3), (21, signal.SIGTERM, 0)):
        process = sidecar(*options, env={"OTEL_SERVICE_NAME": service})
        for number in range(first, first + 20, 5):
            (traces / f"trace.json.{number // 5}").write_text(numbered(number, number + 4))
        wait_until(lambda most_left=most_left: len(visible(traces)) <= most_left, timeout=90)
        status, _ = stop(process, stopping)
    assert (status, visible(traces)) == (0, [])

    servers.call("POST", f"{opensearch_url}/traces-gputrace-default/_refresh")
    mine = [{"term": {"service.name": service}}, {"term": {"gputrace.kind": "task"}}]
    query = {
        "size": 100,
        "query": {"bool": {"filter": mine}},
        "aggs": {"queue": {"sum": {"field": "gputrace.queue_ns"}}},
    }
    found = servers.call("POST", f"{opensearch_url}/traces-gputrace-default/_search", query)
    documents = [hit["_source"] for hit in found["hits"]["hits"]]
    assert sorted(int(document["gputrace"]["action_id"]) for document in documents) == list(range(1, 41))
    assert found["aggregations"]["queue"]["value"] == 40 * 100_000
    assert {document["attributes"]["triton.infer_ns"] for document in documents} == {470_000}
