"""Profiler traces of several ranks, in files of their own or merged."""

import gzip
import json

import pytest

from support.kineto_traces import event, launch, profile, totals, work


def events_of(rank, device=None):
    """Three kernels, with the same correlation ids on every rank and a launch delay that tells the rank."""
    events, device = [], rank if device is None else device
    for number in (1, 2, 3):
        at, kernel = 100 * number + 5000 * rank, work(number, 0, 50)
        kernel |= {"ts": at + 10 + rank, "pid": device, "args": kernel["args"] | {"device": device}}
        events += [event("cpu_op", f"op{rank}", at - 1, 8, pid=100 + rank), launch(number, at, pid=100 + rank), kernel]
    return events


def merged(rename, ranks=(0, 1), device=None):
    events = [each | {"pid": rename(rank, each["pid"])} for rank in ranks for each in events_of(rank, device)]
    return profile(events, distributedInfo={"rank": 0})


def own(rank, device=None):
    return profile(events_of(rank, device), distributedInfo={"rank": rank}, host_name="node")


MERGED = {
    "tags": merged(lambda rank, pid: f"[TP0{rank}] {pid}"),
    "tags and one device number": merged(lambda rank, pid: f"[TP0{rank}] {pid}", device=0),
    "two dimensions": merged(lambda rank, pid: f"[TP00-DP0{rank}] {pid}", ranks=(1, 0)),
    "suffixes": merged(lambda rank, pid: f"{pid}_rank{rank}"),
    "pids unchanged": merged(lambda rank, pid: pid, ranks=(1, 0)),
    "pids offset": merged(lambda rank, pid: pid + rank * 10**8, device=0),
    "end to end": own(0) + own(1),
}
EXPECTED = [(0, "op0", 10_000)] * 3 + [(1, "op1", 11_000)] * 3


def ranked(found):
    return [(task.resource["gputrace.rank"], task.model, task.queue_ns) for task in found.tasks]


@pytest.mark.parametrize("how", MERGED)
def test_a_merged_file_is_read_by_rank_and_counts_once_beside_its_sources(read, tmp_path, how):
    assert ranked(read(MERGED[how])) == EXPECTED
    for rank in (1, 0):
        (tmp_path / f"rank-{rank}.json").write_text(own(rank, 0 if "device" in how or "offset" in how else None))
        assert ranked(read(tmp_path)) == EXPECTED


def test_another_rank_that_did_the_same_work_is_no_duplicate(read, tmp_path):
    (tmp_path / "merged.json").write_text(MERGED["tags"])
    (tmp_path / "rank-2.json").write_text(own(2))
    assert len(read(tmp_path).tasks) == 9


def test_ranks_that_cannot_be_told_apart_are_not_misread_in_silence(read):
    assert "cannot be told apart" in read(merged(lambda rank, pid: pid, device=0)).notes


def test_ranks_of_one_host_that_all_say_cuda_0_have_a_device_each(cli, tmp_path):
    for rank in (0, 1):
        (tmp_path / f"{rank}.json").write_text(own(rank, device=0))
    assert [row["busy_ns"] for row in json.loads(cli("report", tmp_path, "--json").stdout)["devices"]] == [150_000] * 2


@pytest.mark.full
@pytest.mark.parametrize("job", ["dlrm", "two"])
def test_real_ranks_equal_their_true_figures_however_they_are_merged(shared, read, cli, tmp_path, job):
    folder = shared / "data" / "ranks" / job
    truth = json.loads((folder.parent / "truth.json").read_text())[job]
    truth = {name: figures for name, figures in truth.items() if "rank" in figures}
    traces = {truth[name]["rank"]: json.loads(gzip.decompress((folder / name).read_bytes())) for name in truth}
    events = [(rank, each) for rank, trace in traces.items() for each in trace["traceEvents"]]
    tagged = [each | {"pid": f"[TP0{rank}] {each['pid']}"} for rank, each in events]
    (tmp_path / "tagged").write_text(json.dumps({"traceEvents": tagged}))
    (tmp_path / "joined").write_text(json.dumps({"traceEvents": [each for _, each in events]}))
    labels = []
    for path in (folder, tmp_path / "tagged", tmp_path / "joined"):
        tasks = read(path).tasks
        labels.append(sorted((task.resource["gputrace.rank"], task.start_ns, task.name) for task in tasks))
        for figures in truth.values():
            assert (
                totals([t for t in tasks if t.resource["gputrace.rank"] == figures["rank"]]).items() <= figures.items()
            )
    assert labels[0] == labels[1] == labels[2]
    report = json.loads(cli("report", folder, tmp_path / "tagged", tmp_path / "joined", "--json").stdout)
    assert report["tasks"] == sum(figures["work"] for figures in truth.values())
    busy_ns = {f"cuda:{device}": ns for figures in truth.values() for device, ns in figures["busy_ns"].items()}
    assert {row["name"]: row["busy_ns"] for row in report["devices"]} == busy_ns
