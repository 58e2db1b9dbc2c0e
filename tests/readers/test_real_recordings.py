"""Real recordings give the figures that Triton itself, and the profiler traces' source, report."""

import json
from collections import Counter, defaultdict

import pytest

import gputrace
from gputrace.readers.recording import Recording

pytestmark = pytest.mark.full


@pytest.fixture
def triton(shared):
    return shared / "data" / "triton"


@pytest.mark.parametrize(
    "name",
    [
        *("http.json", "grpc.json", "batching.json", "ensemble.json", "bls.json", "decoupled.json", "failures.json"),
        *("tensors.json", "unescaped.json", "rolled", "running_finished.json", "otel.jsonl"),
    ],
)
def test_triton_recordings_equal_the_servers_own_statistics(triton, name):
    recording = Recording([triton / name])
    figures, ensembles = defaultdict(Counter), set()
    for record in recording:
        model = figures[record.model, record.model_version]
        if record.kind == "batch":
            model["batches"] += 1
        elif record.kind == "group":
            ensembles.add(record.model)
        elif record.exec_ns is not None:
            assert record.total_ns == record.queue_ns + record.exec_ns + record.async_ns
            model.update(count=1, batches=int(record.batch_size == 1), queue=record.queue_ns, exec=record.exec_ns)
            model.update({part: record.attributes[f"triton.{part}_ns"] for part in ("input", "infer", "output")})

    expected = {}
    for model in json.loads((triton / f"{name.split('.')[0]}.stats.json").read_text())["model_stats"]:
        stats = model["inference_stats"]
        parts = {part: stats[f"compute_{part}"]["ns"] for part in ("input", "infer", "output")}
        totals = {"count": stats["success"]["count"], "queue": stats["queue"]["ns"], "exec": sum(parts.values())}
        expected[model["name"], model["version"]] = Counter(batches=model["execution_count"], **totals, **parts)
    # An ensemble's entry repeats its steps', and the statistics leave out the requests in which a model raised.
    compared = [key for key in expected.keys() | figures.keys() if key[0] not in {*ensembles, "flaky"}]
    assert compared
    assert {key: figures[key] for key in compared} == {key: expected[key] for key in compared}
    assert recording.skipped == 0


def test_the_report_counts_tritons_own_executions(triton, cli):
    groups = json.loads(cli("report", triton / "batching.json", "--json").stdout)["groups"]
    assert {group["model"]: (group["count"], group["batches"]) for group in groups} == {
        "embed": (100, 39),
        "rerank": (40, 15),
    }


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("running.json", 30),
        ("killed.json", 45),
        ("restart", 32),
        ("cache.json", 20),
        ("failures.json", 48),
        ("sampled.json", {"embed": 28, "classify": 12}),
        ("settings", {"embed": 24, "classify": 14}),
        ("old_nested.json", {"simple": 5, "pre": 1, "net": 1}),
    ],
)
def test_every_request_that_triton_wrote_is_one_task(triton, name, counts):
    tasks = gputrace.load(triton / name)
    assert (len(tasks) if isinstance(counts, int) else Counter(task.model for task in tasks)) == counts


def test_requests_that_never_ran_have_no_exec(triton):
    tasks = gputrace.load(triton / "failures.json")
    assert Counter(task.result for task in tasks if task.exec_ns is None) == {"failed": 10, "unknown": 14}
    assert sum(task.model == "flaky" and task.exec_ns is not None for task in tasks) == 16
    assert sum(task.exec_ns is not None for task in gputrace.load(triton / "cache.json")) == 5


def test_the_nested_form_gives_its_times(triton):
    simple = [task for task in gputrace.load(triton / "old_nested.json") if task.model == "simple"]
    assert (sum(task.queue_ns for task in simple), sum(task.exec_ns for task in simple)) == (1_250_000, 40_000_000)


@pytest.mark.parametrize(
    ("name", "kind", "families"),
    [("ensemble.json", "group", {3: 30}), ("bls.json", "task", {3: 25}), ("otel.jsonl", "group", {2: 6})],
)
def test_steps_nest_under_their_parents(triton, name, kind, families):
    records = {(record.trace_id, record.span_id): record for record in Recording([triton / name])}
    steps = Counter(key for record in records.values() if (key := (record.trace_id, record.parent_span_id)) in records)
    assert Counter(steps.values()) == families
    assert {records[key].kind for key in steps} == {kind}


def test_payloads_reach_no_record_and_request_ids_are_literal(triton):
    recording = Recording([triton / "tensors.json", triton / "unescaped.json"])
    records = list(recording)
    assert not any(secret in repr((records, recording.notes)) for secret in ("PRIVATE-PAYLOAD", "31337.5"))
    assert {'say "hi"', "dir\\name"} <= {record.action_id for record in records}


@pytest.mark.parametrize("name", ["a100_alexnet.json.gz", "sampled_rank0.json.gz", "mi250_minitoy.json.gz"])
def test_profiler_traces_equal_their_true_figures(shared, cli, name):
    path = shared / "data" / "kineto" / name
    truth = json.loads(path.with_name("truth.json").read_text())[name]
    tasks = gputrace.load(path)
    kinds = Counter(task.attributes["kineto.category"] for task in tasks)
    assert kinds == Counter(kernel=truth["kernels"], memcpy=truth["memcpys"], memset=truth["memsets"])
    kernels = [task for task in tasks if task.attributes["kineto.category"] == "kernel"]
    assert sum(task.gpu_ns for task in kernels) == round(truth["kernel_us"] * 1000)
    assert sum(task.gpu_share_ns for task in tasks) == round(truth["summed_us"] * 1000)

    [(device, figures)] = truth["devices"].items()
    assert {(task.device, int(task.stream)) for task in tasks} == {(f"cuda:{device}", s) for s in figures["streams"]}
    assert min(task.exec_start_ns for task in tasks) == figures["first_start_unix_ns"]
    report = json.loads(cli("report", path, "--json").stdout)
    assert [(row["name"], row["busy_ns"]) for row in report["devices"]] == [
        (f"cuda:{device}", round(figures["busy_us"] * 1000))
    ]
