"""SQLite exports of Nsight Systems."""

import contextlib
import gzip
import json
import sqlite3

import pytest

from gputrace.errors import InputError

from support.kineto_traces import totals

BASE_NS = 1_700_000_000 * 10**9
KERNELS, CALLS, COPIES = (f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "RUNTIME", "MEMCPY"))
WORK = "start, end, deviceId, streamId, correlationId, globalPid"
NAMES = [
    "void gemm<4>(float*)",
    "ncclDevKernel_AllReduce(int)",
    "cudaLaunchKernel_v7000",
    "cudaStreamSynchronize_v3020",
]
SCHEMA = {
    "StringIds": "id, value",
    "TARGET_INFO_SESSION_START_TIME": "utcEpochNs",
    KERNELS: f"{WORK}, demangledName",
    COPIES: f"{WORK}, bytes, copyKind, srcKind, dstKind",
    CALLS: "start, end, globalTid, correlationId, nameId",
    "NVTX_EVENTS": "start, end, eventType, globalTid, text, textId",
}


def global_id(pid, tid=0):
    return 1 << 48 | pid << 24 | tid


def tables():
    """Two processes with the same correlation ids. The one on device 1 begins 1,000 ns later."""
    found = {name: [] for name in SCHEMA}
    found |= {"StringIds": list(enumerate([*NAMES, "forward"])), "TARGET_INFO_SESSION_START_TIME": [(BASE_NS,)]}
    for device, pid in enumerate((9, 8)):
        at, process, thread = 1000 * device, global_id(pid), global_id(pid, pid)
        found[KERNELS] += [(at + 130, at + 230, device, 7, 1, process, 0), (at + 230, 2000, device, 9, 2, process, 1)]
        found[COPIES] += [(at + 50, at + 60, device, 7, 3, process, 4096, 1, 0, 2)]
        found[CALLS] += [(at + 112, at + 120, thread, 1, 2), (at + 162, at + 170, thread, 2, 2)]
        found[CALLS] += [(at + 300, 2010, thread, 4, 3)]
        found["NVTX_EVENTS"] += [
            (at + 100, at + 150, 59, thread, None, 4),
            (at + 110, at + 125, 59, thread, f"aten::mm, seq = 5, op_id = {pid}, sizes = [[4, 4]]", None),
            (at + 111, None, 34, thread, "a mark", None),
            (at + 160, at + 180, 59, thread, f"nccl:all_reduce, op_id = {pid}", None),
            (at + 161, at + 175, 59, thread, "ncclGroupEnd", None),
        ]
    return found


@pytest.fixture
def export(tmp_path):
    def export(name="run #1?.sqlite", *, script="", **changes):
        with contextlib.closing(sqlite3.connect(tmp_path / name)) as database:
            database.execute("PRAGMA synchronous = OFF")
            for table, rows in (tables() | changes).items():
                if rows is not None:
                    database.execute(f"CREATE TABLE {table} ({SCHEMA[table]})")
                    database.executemany(f"INSERT INTO {table} VALUES (?{', ?' * SCHEMA[table].count(',')})", rows)
            database.commit()
            database.executescript(script)
        return tmp_path / name

    return export


def test_each_process_has_its_own_launches_labels_and_rank(read, export, tmp_path):
    path = export()
    before = path.read_bytes()
    found = read(path)
    assert [(t.resource["gputrace.rank"], t.resource["process.pid"], t.device) for t in found.tasks[::3]] == [
        (0, 9, "cuda:0"),
        (1, 8, "cuda:1"),
    ]
    assert [(t.model, t.action, t.attributes["kernel.role"], t.queue_ns, t.gpu_ns) for t in found.tasks[3:]] == [
        ("(no label)", "Memcpy HtoD (Pageable -> Device)", "copy", None, 10),
        ("forward", "aten::mm", "compute", 18, 100),
        ("nccl:all_reduce", "ncclDevKernel_AllReduce", "collective", 68, 770),
    ]
    assert (found.tasks[0].start_ns, found.tasks[0].attributes["kineto.bytes"]) == (BASE_NS + 50, 4096)
    assert [part.exec_ns for part in found.of_kind("part") if part.model == "cudaStreamSynchronize"] == [1710, 710]
    assert "did not record ranks" in found.notes
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_ranks_come_from_mpi_or_the_files_name(read, export):
    script = f"CREATE TABLE MPI_RANKS (globalTid, rank); INSERT INTO MPI_RANKS VALUES ({global_id(8, 8)}, 5)"
    assert [task.resource.get("gputrace.rank") for task in read(export(script=script)).tasks[::3]] == [None, 5]
    alone = export("job_rank12.sqlite", **{KERNELS: tables()[KERNELS][:1], COPIES: None})
    assert read(alone).tasks[0].resource["gputrace.rank"] == 12


@pytest.mark.parametrize("absent", SCHEMA)
def test_any_table_may_be_absent(read, export, absent):
    found = read(export(**{absent: None}))
    assert (len(found.tasks), found.skipped) == ({KERNELS: 2, COPIES: 4}.get(absent, 6), 0)


def test_a_copy_of_an_export_counts_once_even_if_gzipped(read, export, tmp_path):
    (tmp_path / "copy.gz").write_bytes(gzip.compress(export().read_bytes()))
    assert len(read(tmp_path / "copy.gz").tasks) == len(read(tmp_path).tasks) == 6


def test_times_before_the_session_open_ranges_graphs_and_bad_rows(read, export):
    process, thread = global_id(9), global_id(9, 9)
    graphs = f"CUPTI_ACTIVITY_KIND_GRAPH_TRACE ({WORK})"
    bad = [(start, end, 0, 7, 2, process, 0) for start, end in (("soon", 5), (9, 5), (None, None), (1, 2**63 - 1))]
    path = export(
        script=f"CREATE TABLE {graphs}; INSERT INTO {graphs} VALUES (-5, 40, 0, 7, 1, {process})",
        NVTX_EVENTS=[(-30, None, 59, thread, "decode", None)],
        **{KERNELS: bad, COPIES: None, CALLS: [(-20, -10, thread, 1, 2)]},
    )
    [task] = (found := read(path)).tasks
    assert (task.model, task.action, task.start_ns - BASE_NS, task.gpu_ns) == ("decode", "CUDA graph", -20, 45)
    assert (found.skipped, "--cuda-graph-trace=node" in found.notes) == (4, True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({KERNELS: None, COPIES: None}, "4 kernel launches but no kernel records"),
        ({KERNELS: None, COPIES: None, CALLS: None}, "--trace=cuda,nvtx"),
        ({KERNELS: None, COPIES: None, "script": f"CREATE VIEW {KERNELS} AS SELECT 1 AS start, 2 AS end"}, "no kernel"),
        (dict.fromkeys(SCHEMA) | {"script": "CREATE TABLE runs (id)"}, "not an export of Nsight"),
        (dict.fromkeys(SCHEMA) | {"script": "CREATE TABLE rocpd_op (id)"}, "rocprof"),
        ({"script": "CREATE TABLE StringTable (id)"}, "nvprof"),
    ],
)
def test_a_database_with_no_work_says_why(read, export, changes, message):
    with pytest.raises(InputError, match=message):
        read(export(**changes))


def test_a_damaged_export_says_so(read, export):
    whole = export().read_bytes()
    for data in (whole[:50], whole[:9000], gzip.compress(whole)[:-100]):
        with pytest.raises(InputError, match="damaged or cut short"):
            read(data)


def test_a_gzip_bomb_is_not_unpacked(read, export):
    with pytest.raises(InputError, match="over 100 times its size"):
        read(gzip.compress(export().read_bytes()) + gzip.compress(bytes(1 << 20)) * 60)


@pytest.mark.full
@pytest.mark.parametrize("name", ["h100_2gpu_1s.sqlite", "mfu_2gpu_before.sqlite"])
def test_real_exports_equal_their_true_figures(shared, read, cli, name):
    path = shared / "data" / "nsys" / name
    truth, tasks = json.loads(path.with_name("truth.json").read_text())[name]["devices"], read(path).tasks
    busy_ns = {row["name"]: row["busy_ns"] for row in json.loads(cli("report", path, "--json").stdout)["devices"]}
    assert len(busy_ns) == len(truth)
    for device, figures in truth.items():
        work = [task for task in tasks if task.device == f"cuda:{device}"]
        found = {"pids": list({task.resource["process.pid"] for task in work}), "busy_ns": busy_ns[f"cuda:{device}"]}
        assert found | totals(work) == figures
    assert not any("op_id" in task.name for task in tasks)
