"""Triton's traces in each of their shapes."""

import itertools
import json
import os
import re

import pytest

import gputrace
from gputrace.errors import InputError
from gputrace.schema.record import Mark

from support.triton_traces import (
    US,
    model,
    numbered,
    otel_line,
    otel_spans,
    pipeline,
    request,
    stamp,
    tensor,
    times,
    trace,
)

SECOND = 10**9


def phases(task):
    return task.queue_ns, task.exec_ns, task.async_ns


def test_a_request_is_one_task_with_all_its_times(read):
    [task] = read(trace(request(1, SECOND, request_id="r-1"))).tasks
    assert (task.name, task.model_version, task.action_id, task.executor) == ("infer net", "1", "r-1", "net:1")
    assert (task.start_ns, task.total_ns, phases(task)) == (SECOND, 610 * US, (100 * US, 500 * US, 10 * US))
    assert (task.result, task.weight, task.prepare_ns, task.gpu_ns) == ("unknown", 1, None, None)
    parts = {"receive": 30, "input": 10, "infer": 470, "output": 20, "send": 7}
    assert task.attributes == {f"triton.{part}_ns": length * US for part, length in parts.items()}


def test_a_decoupled_grpc_request_ends_with_its_last_response(read):
    sends = [("GRPC_SEND_START", 300), ("GRPC_SEND_END", 304), ("GRPC_SEND_START", 900), ("GRPC_SEND_END", 905)]
    extra = [("GRPC_WAITREAD_START", -90_000), ("GRPC_WAITREAD_END", -8), ("TOKENIZED", 200), *sends]
    fragments = request(1, SECOND, http=False) + [stamp(1, name, SECOND + at * US) for name, at in extra]
    [task] = read(trace(fragments)).tasks
    assert (task.total_ns, task.marks) == (905 * US, (Mark("TOKENIZED", SECOND + 200 * US),))
    assert (task.attributes["triton.receive_ns"], task.attributes["triton.send_ns"]) == (8 * US, 9 * US)


def test_a_request_that_never_ran_is_all_queue(read):
    timed_out, refused = read(trace(request(1, ran=False), request(2, ran=False, ended=False))).tasks
    assert (timed_out.result, phases(timed_out), timed_out.executor) == ("unknown", (610 * US, None, None), "net:1")
    assert (refused.result, phases(refused)) == ("failed", (0, None, None))


@pytest.mark.parametrize(
    ("missing", "expected"),
    [("QUEUE_START", (105 * US, 500 * US, 10 * US)), ("COMPUTE_END", (100 * US, None, None))],
)
def test_a_missing_stamp_is_never_a_zero(read, missing, expected):
    [task] = read(trace([fragment for fragment in request(1) if missing not in fragment])).tasks
    assert phases(task) == expected
    assert task.total_ns == sum(filter(None, expected))


def test_an_ensemble_is_a_group_of_its_steps(read):
    found = read(trace(pipeline(1)))
    [group] = found.of_kind("group")
    assert (group.model, group.total_ns, group.queue_ns) == ("pipeline", 1410 * US, None)
    assert [(t.model, t.trace_id, t.parent_span_id) for t in found.tasks] == [
        (name, group.trace_id, group.span_id) for name in ("pre", "post")
    ]


def test_a_bls_model_is_a_task_around_its_calls(read):
    router, called = read(
        trace(request(2, SECOND + 200 * US, parent=1), request(1, SECOND, "bls", exec_ns=10**6))
    ).tasks
    assert (router.exec_ns, called.trace_id, called.parent_span_id) == (10**6, router.trace_id, router.span_id)


def test_a_batch_is_recovered_across_rolled_files(read, tmp_path):
    members = [request(n, SECOND + n * US, queue_ns=(100 - n) * US) for n in (1, 2, 3)]
    (tmp_path / "trace.json.9").write_text(trace(*members[:2]))
    (tmp_path / "trace.json.10").write_text(trace(members[2], request(4, SECOND, "other")))
    found = read(tmp_path)
    [batch] = found.of_kind("batch")
    assert [(task.batch_size, task.links) for task in found.tasks if task.model == "other"] == [(1, ())]
    tasks = [task for task in found.tasks if task.model == "net"]
    assert (batch.batch_size, batch.start_ns, batch.exec_ns) == (3, SECOND + 100 * US, 500 * US)
    assert [link.span_id for link in batch.links] == [task.span_id for task in tasks]
    assert {(task.batch_size, task.links[0].span_id) for task in tasks} == {(3, batch.span_id)}


def test_ids_that_start_again_are_other_requests(read, tmp_path):
    texts = [trace(request(1, SECOND)), trace(request(1, 9 * SECOND))]
    for at, text in enumerate(texts):
        (tmp_path / f"trace.json.{at}").write_text(text)
    tasks = read(tmp_path).tasks
    assert [task.start_ns for task in tasks] == [SECOND, 9 * SECOND]
    assert read("".join(texts)).tasks == tasks


def test_interleaved_fragments_are_joined(read):
    requests = [request(number) for number in (1, 2, 3)]
    mixed = list(itertools.chain.from_iterable(zip(*requests, strict=True)))
    assert read(trace(mixed)) == read(trace(*requests))
    running = read(trace(mixed + request(4)[:5] + request(5), closed=False))
    assert (len(running.tasks), running.skipped) == (4, 1)


def test_the_nested_form_of_1_x_is_read_with_or_without_ids(read):
    def nested(at_ns, **more):
        names = {name: name.lower().replace("_", " ").replace("request", "request handler") for name in times(0)}
        stamps = [{"name": names[name], "ns": time_ns} for name, time_ns in times(at_ns).items()]
        return {"timestamps": stamps, "model_name": "net", "model_version": -1, **more}

    tasks = read(json.dumps([nested(SECOND), nested(2 * SECOND), nested(3 * SECOND, id=3)])).tasks
    assert [(task.model_version, phases(task)) for task in tasks] == [("latest", (100 * US, 500 * US, 10 * US))] * 3


def test_a_file_cut_at_any_byte_gives_its_whole_requests_and_invents_nothing(read):
    text = trace(request(1), request(2, request_id="r", payload="1,2"))
    has_run = text.rindex("]}", 0, text.rindex('{"id":2,"timestamps":[{"name":"REQUEST_END"')) + 2
    for cut in range(text.index('{"id":2') - 1, len(text), 3):
        found = read(text[:cut])
        expected = [("unknown", 100 * US, 500 * US)] * (1 + (cut >= has_run))
        assert [(task.result, task.queue_ns, task.exec_ns) for task in found.tasks] == expected
        assert found.skipped <= 1


def test_damage_in_the_middle_costs_only_its_own_request(read):
    text = numbered(1, 3)
    found = read(text[: text.index('{"id":2') + 200] + "\0" * 50 + text[text.index('{"id":3') :])
    assert ([task.action_id for task in found.tasks], found.skipped) == (["1", "3"], 1)


@pytest.mark.parametrize("request_id", ['say "hi"', "dir\\name\\", "two\nlines", '{"id":9,"a":"b"}', '"}]', "größe"])
def test_a_request_id_is_taken_literally(read, request_id):
    found = read(trace(request(1, request_id=request_id), request(2, request_id=request_id, parent=1)))
    assert ([task.action_id for task in found.tasks], found.skipped) == ([request_id] * 2, 0)


@pytest.mark.parametrize(
    "payload",
    ['SECRET "\\\n]', f'"}},{model(7, "SECRET")},{stamp(1, "SECRET", 5)}', "SECRET," * 200_000],
    ids=["unescaped", "fragments", "long"],
)
def test_tensor_data_is_skipped(read, payload):
    text = trace(request(1, payload=payload), request(2))
    found = read(text.encode().replace(b"SECRET", b"SECRET\xff\x00"))
    assert (found, found.skipped) == (read(trace(request(1), request(2))), 0)


def test_tensors_alone_are_refused_with_the_cure(read):
    with pytest.raises(InputError, match="level=TIMESTAMPS") as raised:
        read(trace([tensor(1, "SECRET")]))
    assert "SECRET" not in str(raised.value)


def test_one_offset_for_a_run_comes_from_its_promptest_file(read, tmp_path):
    boot_ns = 1_700_000_000 * SECOND
    for number, late_ns in {1: 5 * US, 2: 60 * SECOND}.items():
        path = tmp_path / f"trace.json.{number}"
        path.write_text(trace(request(number, number * SECOND)))
        os.utime(path, ns=(0, boot_ns + number * SECOND + 610 * US + late_ns))
    found = read(tmp_path, triton_rate=None)
    assert [task.start_ns - boot_ns for task in found.tasks] == [SECOND + 5 * US, 2 * SECOND + 5 * US]
    assert all(said in found.notes for said in ("last modified", "--triton-rate", "blame is per model"))


@pytest.mark.parametrize("clock", ["--triton-start=2025-03-01T10:30:01.001+01:00", "--triton-boot=1740821400"])
def test_flags_give_the_clock_and_the_rate(cli, read, tmp_path, clock):
    (tmp_path / "trace.json").write_text(numbered(1, 2))
    cli("export", "trace.json", "--to", "ndjson:out", clock, "--triton-rate", "100")
    starts = [(task.start_ns - 1740821401 * SECOND, task.weight) for task in read(tmp_path / "out").tasks]
    assert starts == [(10**6, 100), (2 * 10**6, 100)]


def test_two_servers_are_not_one_executor(read, tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.json").write_text(trace(request(1, SECOND + ord(name))))
    assert len({task.resource["service.instance.id"] for task in read(tmp_path).tasks}) == 2


def test_opentelemetry_spans_are_joined_across_lines_and_batched(read):
    at_ns, caller = 1_700_000_000 * SECOND, "c" * 16
    spans = [
        *otel_spans(1, at_ns, parent=caller),
        *otel_spans(2, at_ns + 40 * US + 90, queue_ns=60 * US),  # its clock is 90 ns ahead
        *otel_spans(3, at_ns + SECOND, "pipeline", ran=False),
        *otel_spans(4, at_ns + SECOND, "pre", parent=f"{3:015x}2", trace_number=3),
    ]
    found = read(otel_line(spans[::2]) + otel_line(spans[1::2]))
    first, second, step = found.tasks
    assert (first.start_ns, first.trace_id, first.parent_span_id) == (at_ns, f"{1:032x}", caller)
    assert (phases(second), second.attributes["triton.receive_ns"]) == ((60 * US, 500 * US, 10 * US), 30 * US)
    assert (first.batch_size, first.exec_start_ns) == (2, second.exec_start_ns)
    assert [step.parent_span_id] == [group.span_id for group in found.of_kind("group")]


@pytest.mark.full
def test_families_and_batches_stay_whole_in_a_long_file(read):
    pairs = range(1, 48_000, 6)
    found = read(trace(*(pipeline(n + shift, SECOND + n * 10**6) for n in pairs for shift in (0, 3))))
    groups = {group.span_id for group in found.of_kind("group")}
    assert (len(groups), len(found.tasks), found.skipped) == (2 * len(pairs), 4 * len(pairs), 0)
    assert all(task.parent_span_id in groups and task.batch_size == 2 for task in found.tasks)


@pytest.mark.parametrize("form", [r"\1.0", r'"\1.0"', r"\1e0"])
def test_stamps_saved_as_floats_are_dated_by_their_file(tmp_path, form):
    text = numbered(1, 2)
    for name, content in ("whole", text), ("floats", re.sub(r'(?<="ns":)(\d+)', form, text)):
        (tmp_path / name).write_text(content)
        os.utime(tmp_path / name, (1_700_000_000, 1_700_000_000))
    assert gputrace.load(tmp_path / "floats") == gputrace.load(tmp_path / "whole")
