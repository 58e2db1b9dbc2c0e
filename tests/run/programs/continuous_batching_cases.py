"""transformers' continuous batching."""

import contextlib
import logging
import queue
import time
from unittest import mock

from tiny_llama import PROMPT, llama, model, steps_of
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import input_outputs

import gputrace
from gputrace.testing import capture

from support.hooked_cases import tasks_of
from support.waiting import wait_until

logging.getLogger("ContinuousBatchingLogger").disabled = True  # it prints the errors that are planted


@contextlib.contextmanager
def batching(generation=(), start=True, **options):
    manager = llama().init_continuous_batching(
        generation_config=GenerationConfig(max_new_tokens=4, eos_token_id=-1, pad_token_id=0, **dict(generation)),
        continuous_batching_config=ContinuousBatchingConfig(**{"num_blocks": 32, "max_batch_tokens": 16} | options),
    )
    if start:
        manager.start()
    try:
        yield manager
    finally:
        with mock.patch("gc.collect"):  # it takes longer than all the rest
            manager.stop()


def finished(manager, count):
    results = {}
    while len(results) < count:
        if (result := manager.get_result(timeout=60)).is_finished():
            results[result.request_id] = result
    return results


def by_request(records):
    return {task.action_id: (task.result, task.size, task.output_tokens) for task in tasks_of(records)}


def case_a_request_waits_from_its_arrival_and_a_long_prompt_is_chunked():
    with capture() as records, batching(start=False) as manager:
        manager.warmup()
        with gputrace.group(action="caller"):
            manager.add_request([*range(1, 41)], request_id="long"), manager.add_request([1, 2], streaming=True)
        time.sleep(0.05), manager.start(), finished(manager, 2), model(PROMPT)
    [group], (long, short, after) = [each for each in records if each.kind == "group"], tasks_of(records)
    assert by_request(records) == {"long": ("ok", 40, 4), "req_0": ("ok", 2, 4), None: ("ok", 1, None)}
    assert long.parent_span_id == short.parent_span_id == group.span_id and after.queue_ns is None
    assert long.first_token_ns > long.queue_ns >= 50e6 and long.iterations == 3 + 3
    assert [step.size for step in steps_of(records)] == [16, 16, 10, 2, 2, 2]


def case_a_request_from_a_queue_has_the_items_parent():
    inbox = queue.Queue()
    with capture() as records, batching() as manager:
        with gputrace.trace(action="caller"):
            inbox.put([1, 2, 3])
        manager.add_request(inbox.get()), finished(manager, 1)
    caller, request = tasks_of(records)
    assert request.parent_span_id == caller.span_id


def case_generate_batch_and_a_paged_generate_are_their_requests():
    config = ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=16)
    several = GenerationConfig(max_new_tokens=3, do_sample=True, num_return_sequences=3, eos_token_id=-1)
    with capture() as records, mock.patch("gc.collect"):
        results = llama().generate_batch([[1, 2, 3], [4, 5]], several, config, progress_bar=False)
    assert len(results) == 6 and by_request(records) == {"req_0": ("ok", 3, 9), "req_1": ("ok", 2, 9)}
    paged = llama()
    with capture() as records, mock.patch("gc.collect"):
        plain = paged.generate_batch
        paged.generate_batch = lambda **options: plain(continuous_batching_config=config, progress_bar=False, **options)
        paged.generate(PROMPT, max_new_tokens=2, cache_implementation="paged")
    assert by_request(records) == {"req_0": ("ok", 4, 2)}


def case_requests_are_cancelled_refused_and_failed():
    with capture() as records, batching(start=False) as manager:
        manager.add_request([1], request_id="waiting"), manager.cancel_request("waiting")
        manager.add_request([1] * 100_000, request_id="too long")
        manager.add_request([1], request_id="running", max_new_tokens=2000, streaming=True)
        manager.start(), finished(manager, 1), manager.get_result(timeout=60), manager.cancel_request("running")
        manager.add_request([1], request_id="fine"), finished(manager, 1)
        manager.model.lm_head.register_forward_hook(mock.Mock(side_effect=[None, MemoryError]))
        manager.add_request([1], request_id="crashed"), finished(manager, 1)
        assert manager.add_request([1, 2]) is None
    outcomes = by_request(records)
    assert outcomes.pop("running")[0] == "cancelled" and tasks_of(records, action_id="running")[0].output_tokens >= 1
    assert outcomes == {
        "waiting": ("cancelled", 1, None),
        "too long": ("failed", 100_000, None),
        "fine": ("ok", 1, 4),
        "crashed": ("failed", 1, 1),
        None: ("failed", 2, None),
    }
    assert tasks_of(records, action_id="crashed")[0].error_type == "MemoryError"


@contextlib.contextmanager
def streams_on_the_host():
    """Let asynchronous batching run with no device."""
    with (
        mock.patch.object(input_outputs.ContinuousBatchingAsyncIOs, "_supported_device_types", ("cpu",)),
        mock.patch.object(input_outputs, "create_device_stream", lambda _: mock.Mock()),
    ):
        yield


def case_an_evicted_request_stays_one_task_in_either_mode():
    for is_async in (False, True):
        options = {"num_blocks": 12, "page_size": 4, "safety_margin": 0.0, "use_async_batching": is_async}
        with capture() as records, streams_on_the_host(), batching(start=False, **options) as manager:
            for at in range(4):
                manager.add_request([at + 1] * 6, max_new_tokens=20)
            manager.start()
            results = finished(manager, 4)
        assert by_request(records) == {name: ("ok", 6, len(each.generated_tokens)) for name, each in results.items()}
        assert sum(step.size for step in steps_of(records)) > 4 * (6 + 20), "nothing was recomputed"


def case_asynchronous_steps_overlap_and_a_request_ends_without_waiting_for_the_next():
    with capture() as records, streams_on_the_host(), batching(use_async_batching=True) as manager:
        for count in (1, 2):
            manager.add_request([1, 2, 3]), finished(manager, 1)
            wait_until(lambda count=count: len(tasks_of(records)) == count)
    assert [task.output_tokens for task in tasks_of(records)] == [4, 4]
    first, second, *_ = steps_of(records)
    assert first.start_ns < second.start_ns < first.end_ns
