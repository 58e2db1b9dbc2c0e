"""`file:` and `ndjson:`: rotation, the cap on the directory, and disks that misbehave."""

import json
import shutil
import signal
import sys

import pytest

import gputrace

from support.delivering import counts, dropped_in, run_tasks
from support.spans import spans_in_directory
from support.waiting import wait_until

both = pytest.mark.parametrize("scheme", ["file", "ndjson"])


def documents(directory):
    return [json.loads(line) for path in sorted(directory.glob("*.ndjson")) for line in path.read_text().splitlines()]


def tally(directory):
    """The tasks in a directory, and the tasks that its loss spans tell of."""
    spans, ours = spans_in_directory(directory), [document["gputrace"] for document in documents(directory)]
    kinds = [span.attributes["gputrace.kind"] for span in spans] + [fields["kind"] for fields in ours]
    return kinds.count("task"), dropped_in(spans) + sum(fields.get("dropped", 0) for fields in ours)


def test_a_task_is_on_disk_with_no_flush_and_no_file_is_made_before(tmp_path):
    gputrace.configure(export=f"file:{tmp_path}", flush_interval="50ms")
    assert gputrace.flush() and not list(tmp_path.iterdir())
    run_tasks(1)
    wait_until(lambda: counts() == (1, 0, 0))
    assert tally(tmp_path) == (1, 0)


def test_lines_stay_under_100_kib_and_a_huge_task_is_cut_not_lost(tmp_path):
    gputrace.configure(export=f"file:{tmp_path}")
    run_tasks(200)
    run_tasks(1, model="huge", attributes={f"text{n}": "語" * 4000 for n in range(100)})
    with gputrace.batch([gputrace.enqueue(model="member") for _ in range(700)], model="wide"):
        pass
    assert gputrace.flush()
    assert max(len(line) for path in tmp_path.iterdir() for line in path.read_bytes().splitlines()) < 100 * 1024
    spans = spans_in_directory(tmp_path)
    assert len(spans) == 902
    huge, wide = (span for span in spans if "gputrace.truncated" in span.attributes)
    assert huge.attributes["text0"].startswith("語語") and wide.attributes["gputrace.batch_size"] == 700


def test_files_differ_in_their_first_kilobyte_whatever_the_resource(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "note=" + "n" * 2000)
    gputrace.configure(export=f"file:{tmp_path}", max_file_size="1kB")
    run_tasks(5)
    assert gputrace.flush()
    assert len({path.read_bytes()[:1000] for path in tmp_path.iterdir()}) == 5


@both
def test_files_rotate_at_max_file_size(tmp_path, scheme):
    gputrace.configure(export=f"{scheme}:{tmp_path}", max_file_size="20kB")
    run_tasks(150)
    assert gputrace.flush()
    sizes = [path.stat().st_size for path in tmp_path.iterdir()]
    assert len(sizes) > 3 and max(sizes) <= 20_000 and tally(tmp_path) == (150, 0)


@both
def test_max_disk_deletes_only_our_oldest_files_and_records_the_loss(tmp_path, scheme, warnings):
    theirs = tmp_path / "notes.jsonl"
    theirs.write_text("{}\n")
    gputrace.configure(export=f"{scheme}:{tmp_path}", max_disk="100kB")
    for number in range(8):
        run_tasks(100, model=f"round{number}")
        gputrace.flush()
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 100_000
    exported, dropped, _ = counts()
    assert tally(tmp_path) == (exported, dropped) and exported + dropped == 800 and dropped
    kept = "".join(path.read_text() for path in tmp_path.iterdir())
    assert theirs.exists() and "round7" in kept and "round0" not in kept
    (line,) = warnings()
    assert "max_disk" in line


def test_max_disk_spares_a_file_that_another_process_is_writing(tmp_path, python):
    directory = tmp_path / "traces"
    gputrace.configure(export=f"file:{directory}")
    run_tasks(1)
    assert gputrace.flush()
    (ours,) = directory.iterdir()
    python(f"""
        import gputrace, support.delivering
        gputrace.configure(export="file:{directory}", max_disk="50kB")
        support.delivering.run_tasks(500)
    """)
    tasks, lost = tally(directory)
    assert ours.exists() and lost and tasks + lost == 501


@both
@pytest.mark.parametrize("change", ["delete the directory", "move the files"])
def test_what_is_taken_from_under_us_is_made_again(tmp_path, scheme, change):
    directory = tmp_path / "traces"
    gputrace.configure(export=f"{scheme}:{directory}", flush_interval="20ms")
    run_tasks(2)
    wait_until(lambda: counts() == (2, 0, 0))
    for path in list(directory.iterdir()):
        path.rename(tmp_path / path.name)
    if change == "delete the directory":
        shutil.rmtree(directory)
    run_tasks(3)
    assert gputrace.flush() and tally(directory) == (3, 0)


@both
def test_a_full_disk_logs_once_counts_and_recovers(tmp_path, python, scheme):
    done = python(f"""
        import resource, gputrace
        from support.delivering import counts, run_tasks
        gputrace.configure(export="{scheme}:traces")
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))
        for _ in range(3):
            run_tasks(10)
            assert not gputrace.flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        run_tasks(5)
        assert gputrace.flush() and counts() == (5, 30, 0)
    """)
    assert tally(tmp_path / "traces") == (5, 30)
    (line,) = done.stderr.splitlines()
    assert "File too large" in line


def test_a_shipper_may_read_and_delete_ndjson_files_while_the_program_runs(tmp_path):
    gputrace.configure(export=f"ndjson:{tmp_path}", flush_interval="20ms", max_file_age="50ms")
    shipped = []

    def ship():
        for path in tmp_path.glob("*.ndjson"):
            shipped.extend(map(json.loads, path.read_text().splitlines()))
            path.unlink()
        return len(shipped)

    for total in (10, 20, 30):
        run_tasks(10, attributes={"cached": True, "shape": (1, 2)})
        wait_until(lambda total=total: ship() == total)
    assert shipped[0]["labels"] == ["cached=true", "shape=1", "shape=2"]
    assert len({document["span_id"] for document in shipped}) == 30 and not list(tmp_path.iterdir())


def test_the_part_file_of_a_killed_process_is_published_by_the_next(tmp_path, python):
    source = """
        import os, gputrace
        from support.delivering import counts, run_tasks
        from support.waiting import wait_until
        gputrace.configure(export="ndjson:traces", flush_interval="20ms", max_file_age="1h")
        run_tasks(4)
        wait_until(lambda: counts() == (4, 0, 0))
        os.kill(os.getpid(), 9)
    """
    python(source, status=-signal.SIGKILL)
    (part,) = (tmp_path / "traces").glob("*.part")
    part.write_text(part.read_text() + '{"half a li')
    gputrace.configure(export=f"ndjson:{tmp_path / 'traces'}")
    wait_until(lambda: not part.exists())
    assert tally(tmp_path / "traces") == (4, 0)


def test_a_descriptor_that_the_program_closed_and_reused_is_left_alone(tmp_path, python):
    python("""
        import os, gputrace
        from support.delivering import run_tasks
        gputrace.configure(export="file:traces", flush_on_sigterm=False)
        run_tasks(1)
        gputrace.flush()
        os.closerange(3, 50)
        mine = [open(f"mine{n}", "w") for n in range(10)]
        run_tasks(1)
        gputrace.shutdown()
        for file in mine:
            file.write("mine")
            file.close()
    """)
    assert {path.read_text() for path in tmp_path.glob("mine*")} == {"mine"} and tally(tmp_path / "traces") == (2, 0)


def test_a_file_destination_loads_no_network_or_compiled_library(run):
    source = "import gputrace, sys; gputrace.configure(export='file:t'); print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", source).stdout.split())
    assert not loaded & {"ssl", "urllib3", "grpc", "h2", "numpy", "google.protobuf", "msgspec", "asyncio"}


@pytest.mark.parametrize(
    ("export", "cause"),
    [
        ("file:{tmp}/plain", "not a directory"),
        ("ndjson:{tmp}/plain/below", "Not a directory"),
        ("fiel:{tmp}", "'fiel' is not a kind of destination"),
        ("http://127.0.0.1:1", "otlp:http://"),
        ("perfetto:{tmp}/t.json", "gputrace export"),
        ("sdk:console", "object"),
    ],
)
def test_a_wrong_destination_is_refused_with_its_cause(tmp_path, export, cause):
    (tmp_path / "plain").touch()
    with pytest.raises(gputrace.ConfigError, match=cause):
        gputrace.configure(export=export.format(tmp=tmp_path))


def test_each_file_says_when_it_was_opened_and_closed_in_lines_with_no_span(tmp_path):
    def marks(path):
        scopes = [json.loads(line)["resourceSpans"][0]["scopeSpans"][0] for line in path.read_text().splitlines()]
        found = [[each["value"] for each in scope["scope"]["attributes"][1:]] for scope in scopes if not scope["spans"]]
        return [(name["stringValue"], state["stringValue"]) for name, state in found]

    gputrace.configure(export=f"file:{tmp_path}", max_file_size="20kB")
    run_tasks(100)
    gputrace.flush()
    *full, last = sorted(tmp_path.iterdir())
    assert full and all(marks(path) == [(path.stem, "opened"), (path.stem, "closed")] for path in full)
    assert marks(last) == [(last.stem, "opened")]
    gputrace.shutdown()
    assert marks(last) == [(last.stem, "opened"), (last.stem, "closed")]
