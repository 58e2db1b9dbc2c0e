"""What the report makes of a device's readings, and the bill."""

import random

import pytest

from gputrace.readers.recording import Recording
from gputrace.schema.record import Record

from support.receivers import OtlpStub
from support.saving import save
from support.scenes import EPOCH_NS, MS, on_stream, process, span

S, GIB = 1000 * MS, 1 << 30
HEALTHY = {
    "memory_used_bytes": 20 * GIB,
    "memory_total_bytes": 80 * GIB,
    "power_mw": 360_000,
    "power_limit_mw": 700_000,
    "clock_mhz": 1980,
    "clock_max_mhz": 1980,
    "device_processes": 1,
    "throttled_power_ns": 0,
    "throttled_heat_ns": 0,
    "throttled_hardware_ns": 0,
}
HOT, CAPPED = {"throttled_heat_ns": S, "clock_mhz": 990}, {"throttled_power_ns": S, "clock_mhz": 1400}


def reading(start, end, resource, **figures):
    """One by a process of a device that draws 360 W."""
    ids = span(0)
    where = {"device": "cuda:0", "device_uuid": "GPU-0", "attributes": {"hw.model": "H100"}}
    figures = HEALTHY | {"energy_mj": 10**12 + 360 * end // MS} | figures
    return Record(ids.trace_id, ids.span_id, EPOCH_NS + start, EPOCH_NS + end, resource, "device", **where, **figures)


def scene(*stretches, pid=100, since=0):
    """Each stretch is seconds, the ms of each of ten execs a second, their other fields, and the readings' figures."""
    jitter, resource, at = random.Random(1), process(pid), since
    records = [reading(at, at, resource, utilization_percent=0)]
    for seconds, gpu_ms, fields, figures in stretches:
        for _ in range(seconds):
            for start in range(at, at + S, 100 * MS):
                gpu_ns = round(gpu_ms * MS * jitter.uniform(0.97, 1.03))
                records.append(span(start, run=MS, resource=resource, **on_stream(0, gpu_ns, MS), **fields))
            records.append(reading(at, at := at + S, resource, **{"utilization_percent": gpu_ms} | figures))
    return records


def stretch(seconds, gpu_ms, figures=None, **fields):
    return seconds, gpu_ms, fields, figures or {}


def findings(result):
    return {each["kind"]: each["text"] for each in result["findings"]}


@pytest.mark.parametrize(
    ("stretches", "kind", "words"),
    [
        (
            [stretch(6, 40), stretch(4, 80, HOT)],
            "throttled",
            "for heat for 40% of the time, and its work took 2.0 times",
        ),
        ([stretch(5, 40), stretch(5, 56, CAPPED)], "throttled", "Its clock fell from 1,980 to 1,400 MHz."),
        ([stretch(5, 20), stretch(5, 90, CAPPED)], "throttled", "That explains less than half of it."),
        ([stretch(5, 80, HOT)], "throttled", "which held its clock at 990 of 1,980 MHz"),
        ([stretch(5, 40), stretch(5, 80, {"device_processes": 2})], "shared_device", "with 1 other process for 50%"),
        (
            [
                stretch(5, 30, {"device_processes": 2}),
                stretch(5, 60, {"device_processes": 2, "utilization_percent": 99}),
            ],
            "shared_device",
            "took 2.0 times as long",
        ),
        ([stretch(5, 90, {"utilization_percent": 15})], "launch_bound", "but ran kernels for only 15%"),
    ],
)
def test_a_finding_names_what_slow_device_time_coincides_with(report, stretches, kind, words):
    found = findings(report(scene(*stretches), "--json"))
    assert list(found) == [kind] and words in found[kind]


def test_a_finding_has_advice_and_the_run_is_not_called_healthy(says):
    said = says(scene(stretch(6, 40), stretch(4, 80, HOT)))
    assert "990 MHz. Try: check the GPU's cooling" in said and "Nothing stands out" not in said


SILENT = {
    "healthy": [stretch(8, 90)],
    "at the power limit throughout, as under any full load": [stretch(8, 90, CAPPED)],
    "throttled at no cost": [stretch(5, 40), stretch(5, 42, CAPPED)],
    "larger inputs reach the power limit": [stretch(5, 40, size=8), stretch(5, 90, CAPPED, size=32)],
    "another model reaches it": [stretch(5, 40), stretch(5, 90, CAPPED, model="large")],
    "heavier work reaches it with the clock unmoved": [stretch(5, 40), stretch(5, 90, CAPPED | {"clock_mhz": 1950})],
    "an idle neighbour comes": [stretch(5, 40), stretch(5, 40, {"device_processes": 2})],
    "slow beside an idle neighbour": [stretch(5, 40, {"device_processes": 2}), stretch(5, 80, {"device_processes": 2})],
    "the host is slow as one comes": [
        stretch(5, 40),
        stretch(5, 70, {"device_processes": 2, "utilization_percent": 40}),
    ],
    "copies, which are no kernels": [stretch(5, 45, {"utilization_percent": 0}, action="h2d")],
    "no utilisation, as under MIG": [stretch(5, 90, {"utilization_percent": None})],
    "one low reading": [stretch(4, 90), stretch(1, 90, {"utilization_percent": 5}), stretch(4, 90)],
    "a sample": [stretch(5, 90, {"utilization_percent": 15}, weight=2.0)],
}


@pytest.mark.parametrize("name", SILENT)
def test_nothing_is_blamed_without_evidence(report, name):
    assert findings(report(scene(*SILENT[name]), "--json")) == {}


def test_a_first_call_that_compiles_is_not_taken_for_launches(report):
    records = [span(0, run=8 * S, **on_stream(0, 8 * S, 8 * S)), *scene(stretch(3, 90), since=8 * S)]
    records += [reading(at, at + S, process(), utilization_percent=0) for at in range(0, 8 * S, S)]
    assert "launch_bound" not in findings(report(records, "--json"))


def test_workers_that_share_a_device_are_not_others_and_its_energy_counts_once(report, says):
    both = stretch(10, 40, {"device_processes": 2, "utilization_percent": 80})
    records = scene(both) + scene(both, pid=101, since=50 * MS)
    result = report(records, "--json")
    [health], seconds = result["health"], (result["end_ns"] - result["start_ns"]) / S
    assert (result["tasks"], health["other_processes"], health["product"], health["uuid"]) == (200, 0, "H100", "GPU-0")
    assert health["energy_j"] == pytest.approx(360 * seconds) and health["power_w"] == pytest.approx(360)
    assert [point["stream_share"] for point in health["series"]] == pytest.approx([0.8] * 10, abs=0.02)
    assert "cuda:0 80% 20.0/80.0 GiB 360/700 W 0.999 Wh 1,980/1,980 MHz no 0" in says(records)
    [part] = report(records, "--json", "--since", "2.5s", "--until", "4s")["health"]
    assert (part["energy_j"], part["measured_ns"]) == (pytest.approx(360 * 1.5), 1500 * MS)


def test_a_recording_of_readings_alone_and_one_with_none(report, says):
    lacking = dict.fromkeys([*HEALTHY, "energy_mj"]) | {"memory_used_bytes": GIB}
    records = [reading(at * S, (at + 1) * S, process(), **lacking) for at in range(1000)]
    result = report(records, "--json")
    [health] = result["health"]
    assert (result["tasks"], health["energy_j"], health["utilization"], len(health["series"])) == (0, None, None, 250)
    assert "device peak memory cuda:0 1.0 GiB" in says(records)
    assert "GPU health" not in says([each for each in scene(stretch(1, 40)) if each.kind == "task"])


def test_by_splits_device_time_and_energy(report, says):
    records = scene(stretch(5, 60, attributes={"tenant": "a"}), stretch(4, 25, attributes={"tenant": "b"}))
    records += [span(S, run=MS, model="rerank", attributes={"tenant": "b"}, **on_stream(0, 2 * S, MS, stream="8"))]
    result = report(records, "--json", "--by", "tenant")
    rows = [(row["model"], row["by"], row["gpu_ns"] / S) for row in result["devices"][0]["models"]]
    assert rows == [("embed", "a", pytest.approx(3, 0.02)), ("rerank", "b", 2), ("embed", "b", pytest.approx(1, 0.02))]
    bill = {row["by"]: row for row in result["bill"]}
    assert bill["b"]["gpu_hours"] == pytest.approx(3 / 3600, 0.02) and bill["b"]["share"] == pytest.approx(0.5, 0.02)
    assert bill["a"]["energy_j"] + bill["b"]["energy_j"] == pytest.approx(result["health"][0]["energy_j"])
    assert "Device time by tenant tenant time share GPU-hours energy" in says(records, "--by", "tenant")
    unread = report([each for each in records if each.kind == "task"], "--json", "--by", "tenant")
    assert [row["energy_j"] for row in unread["bill"]] == [None, None]


@pytest.mark.full
def test_an_export_gives_readings_to_a_recording_and_not_to_a_store_of_traces(cli, tmp_path):
    save(tmp_path / "in", scene(stretch(1, 40)))
    with OtlpStub() as stub:
        cli("export", "in", "--to", f"otlp:{stub.url}", "--to", "ndjson:documents", "--to", "perfetto:timeline.json")
        sent = b"".join(request.body for request in stub.requests)
    assert b"gputrace.gpu_ns" in sent and b"power_mw" not in sent
    assert "power_mw" not in (tmp_path / "timeline.json").read_text()
    assert [each.kind for each in Recording([tmp_path / "documents"])].count("device") == 2
