"""transformers' `generate`."""

import asyncio
import contextlib
import inspect
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
import transformers
from tiny_llama import PROMPT, llama, model, steps_of
from transformers.generation import utils

import gputrace
from gputrace.testing import capture

from support.hooked_cases import tasks_of

PADDED = {
    "input_ids": torch.tensor([[0, 0, 9, 3], [5, 6, 7, 8]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1], [1] * 4]),
}


class Words:
    def decode(self, ids, **_):
        return "".join(f"{each} " for each in ids)


def figures(records):
    return [(task.size, task.output_tokens, task.iterations) for task in tasks_of(records)]


def until(rows, end):
    return sum(row.index(end) + 1 if end in row else len(row) for row in rows)


def case_a_call_is_one_task_and_its_passes_are_iterations():
    with capture() as records:
        model.generate(PROMPT, max_new_tokens=5)
    [task], steps = tasks_of(records), steps_of(records)
    assert (task.model, task.action, task.size, task.output_tokens) == ("LlamaForCausalLM", "generate", 4, 5)
    assert task.attributes == {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.provider.name": "transformers",
        "gen_ai.request.model": "LlamaForCausalLM",
        "gen_ai.usage.input_tokens": 4,
        "gen_ai.usage.output_tokens": 5,
    }
    assert [(step.size, step.parent_span_id) for step in steps] == [(size, task.span_id) for size in (4, 1, 1, 1, 1)]
    assert steps[0].end_ns <= task.start_ns + task.first_token_ns <= steps[1].start_ns


def case_a_model_from_the_hub_has_its_name():
    named = llama()
    with capture() as records:
        for named.name_or_path in ("org/Tiny-1M", "/cache/models--org--Tiny-2M/snapshots/abc", "/models/latest"):
            named.generate(PROMPT, max_new_tokens=1)
    assert [(task.model, task.attributes["gen_ai.request.model"]) for task in tasks_of(records)] == [
        *(("Tiny-1M", "org/Tiny-1M"), ("Tiny-2M", "Tiny-2M"), ("LlamaForCausalLM", "LlamaForCausalLM"))
    ]


def case_padding_and_finished_rows_are_not_counted():
    end = model.generate(**PADDED, max_new_tokens=8)[0, 5].item()
    for options in ({}, {"do_sample": True, "num_return_sequences": 3}, {"num_beams": 3, "num_return_sequences": 2}):
        with capture() as records:
            rows = model.generate(**PADDED, max_new_tokens=8, eos_token_id=end, **options)[:, 4:].tolist()
        [task] = tasks_of(records)
        assert (task.size, task.output_tokens) == (6, until(rows, end)), (options, rows, task)
        assert (options or task.output_tokens < 16) and "gputrace.may_count_padding" not in task.attributes


def case_beams_count_what_is_returned():
    for end in model.generate(PROMPT, max_new_tokens=4)[0, 4:].tolist():
        with capture() as records:
            result = model.generate(PROMPT, max_new_tokens=9, num_beams=4, eos_token_id=end, length_penalty=0.0)
        assert figures(records)[0][:2] == (4, result.shape[1] - 4)


class Remote(torch.Tensor):
    """Stands for a tensor on a device. It notes what gputrace asks of it."""

    asked = set()  # noqa: RUF012
    is_cpu = False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if sys._getframe(1).f_globals["__name__"].startswith("gputrace."):
            cls.asked.add(getattr(getattr(function, "__self__", None), "__name__", function.__name__))
        return super().__torch_function__(function, types, args, kwargs)


def case_a_tensor_on_a_device_is_not_read_and_a_count_that_may_be_high_says_so():
    end = model.generate(**PADDED, max_new_tokens=8)[0, 5].item()
    remote = {name: value.as_subclass(Remote) for name, value in PADDED.items()}
    with capture() as records:
        one = model.generate(PROMPT.as_subclass(Remote), max_new_tokens=8, eos_token_id=end)
        both = [model.generate(**remote, max_new_tokens=8, eos_token_id=end, num_beams=beams) for beams in (1, 2)]
    assert [each[:2] for each in figures(records)] == [(4, one.shape[1] - 4), *[(8, r[:, 4:].numel()) for r in both]]
    assert [task.attributes.get("gputrace.may_count_padding") for task in tasks_of(records)] == [None, True, True]
    assert {"shape"} <= Remote.asked <= {"shape", "ndim", "is_floating_point"}, Remote.asked


def case_an_assistants_drafts_are_part_of_a_step():
    for options in ({"assistant_model": llama()}, {"assistant_model": model}, {"prompt_lookup_num_tokens": 3}):
        with capture() as records:
            result = model.generate(PROMPT, max_new_tokens=12, **options)
        [(size, tokens, steps)] = figures(records)
        assert (size, tokens, len(steps_of(records))) == (4, result.shape[1] - 4, steps)
        assert steps < 12 or options.get("assistant_model") is not model


def case_a_step_that_is_undone_gives_no_token():
    end = model.generate(PROMPT, max_new_tokens=4)[0, -1].item()
    with mock.patch.object(utils.DeferredStopCheck, "is_supported", return_value=True), mock.patch("torch.Event"):
        for streamer in (None, transformers.TextIteratorStreamer(Words())):
            for options in ({"max_new_tokens": 9, "eos_token_id": end}, {"max_new_tokens": 3}, {"max_new_tokens": 1}):
                with capture() as records:
                    tokens = model.generate(PROMPT, streamer=streamer, **options).shape[1] - 4
                assert figures(records) == [(4, tokens, tokens + ("eos_token_id" in options))], (options, records)


def case_an_encoders_pass_is_an_iteration():
    config = transformers.T5Config(
        vocab_size=64, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, eos_token_id=None
    )
    t5 = transformers.T5ForConditionalGeneration(config).eval()
    with capture() as records:
        t5.generate(**PADDED, max_new_tokens=3, decoder_start_token_id=0)
    assert figures(records) == [(6, 6, 4)] and [step.size for step in steps_of(records)] == [8, 2, 2, 2]


def case_a_models_own_generate_is_one_task_with_all_that_it_calls():
    heads = {f"{part}_{what}": 1 for part in ("encoder", "decoder") for what in ("layers", "attention_heads")}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(vocab_size=64, d_model=8, max_source_positions=10, **heads, **ids)
    config.begin_suppress_tokens = None
    whisper = transformers.WhisperForConditionalGeneration(config).eval()
    with capture() as records:
        whisper.generate(torch.zeros(1, 80, 20), max_new_tokens=3, min_new_tokens=3)
    [task] = tasks_of(records)
    assert task.function.endswith("WhisperGenerationMixin.generate") and task.output_tokens == 3


def case_wrappers_subclasses_embeddings_and_pipelines():
    class Subclass(transformers.LlamaForCausalLM):
        def generate(self, ids):
            return super().generate(input_ids=ids, max_new_tokens=2)

    class Adapter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.base = model

        def forward(self, ids):
            return self.base.generate(inputs_embeds=self.base.get_input_embeddings()(ids), max_new_tokens=3)

    words = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "secret"])}
    tokenizer = transformers.BertTokenizer(vocab=words, model_input_names=["input_ids", "attention_mask"])
    pipeline = transformers.pipeline("text-generation", model=llama(), tokenizer=tokenizer, device="cpu")
    subclass, adapter = llama(Subclass), Adapter()
    with capture() as records:
        subclass.generate(PROMPT), adapter(PROMPT), pipeline("secret secret", max_new_tokens=4, min_new_tokens=4)
    assert [(task.model, task.output_tokens) for task in tasks_of(records)] == [
        *(("Subclass", 2), ("Adapter", None), ("LlamaForCausalLM", 3), ("LlamaForCausalLM", 4))
    ]
    assert tasks_of(records)[2].size == 4 and "secret" not in repr(list(records))


def case_inside_the_programs_task_it_is_a_child_unless_that_is_called_generate():
    @gputrace.trace(model="agent")
    def answer():
        model.generate(PROMPT, max_new_tokens=2), model.generate(PROMPT, max_new_tokens=3)

    @gputrace.trace(model="chat", size=1)
    def generate(streamer=None):
        model.generate(PROMPT, max_new_tokens=2, streamer=streamer)

    counting = mock.Mock(put=lambda ids: ids.ndim == 1 and gputrace.current_task().token())
    with capture() as records:
        answer(), generate(), generate(counting)
    agent, first, second, *own = tasks_of(records)
    assert (agent.output_tokens, first.output_tokens, second.output_tokens) == (None, 2, 3)
    assert first.parent_span_id == second.parent_span_id == agent.span_id
    assert [(t.model, t.size, t.output_tokens, t.attributes["gen_ai.usage.input_tokens"]) for t in own] == [
        ("chat", 1, 2, 4)
    ] * 2


def case_a_pool_or_a_queue_gives_it_its_wait():
    inbox = queue.Queue()
    with capture() as records, ThreadPoolExecutor(1) as pool:
        pool.submit(model.generate, PROMPT, max_new_tokens=2).result()
        pool.submit(lambda: model.generate(PROMPT, max_new_tokens=3)).result()
    direct, around, inside = tasks_of(records)
    assert direct.queue_ns > 0 and direct.output_tokens == 2
    assert (inside.parent_span_id, inside.output_tokens, around.output_tokens) == (around.span_id, 3, None)
    end = model.generate(**PADDED, max_new_tokens=8)[0, 5].item()
    with capture() as records:
        inbox.put([9, 3]), inbox.put([5, 6, 7, 8]), inbox.get(), inbox.get()
        rows = model.generate(**PADDED, max_new_tokens=8, eos_token_id=end)[:, 4:].tolist()
    assert [(task.size, task.output_tokens, task.queue_ns > 0) for task in tasks_of(records)] == [
        *((2, until(rows[:1], end), True), (4, until(rows[1:], end), True))
    ]


def case_a_streamers_text_is_no_request_for_the_next_call():
    async def read():
        streamer = transformers.AsyncTextIteratorStreamer(Words())
        model.generate(PROMPT, max_new_tokens=3, streamer=streamer)
        await asyncio.sleep(0)
        assert len([text async for text in streamer]) == 5
        model(PROMPT)

    with capture() as records:
        streamer = transformers.TextIteratorStreamer(Words())
        thread = threading.Thread(
            target=model.generate, args=[PROMPT], kwargs={"max_new_tokens": 3, "streamer": streamer}
        )
        thread.start(), list(streamer), thread.join(), model(PROMPT), asyncio.run(read())
    assert [(task.action, task.queue_ns) for task in tasks_of(records)] == [("generate", None), ("forward", None)] * 2


def case_a_failure_keeps_the_tokens_so_far():
    with capture() as records:
        failing = mock.Mock(side_effect=[None, None, MemoryError])
        with model.lm_head.register_forward_hook(failing), contextlib.suppress(MemoryError):
            model.generate(PROMPT, max_new_tokens=5)
        with contextlib.suppress(ValueError):
            model.generate(PROMPT, no_such_option=1)
        model.generate(PROMPT, max_new_tokens=1)
    outcomes = [(task.error_type, task.output_tokens) for task in tasks_of(records)]
    assert outcomes == [("MemoryError", 2), ("ValueError", None), (None, 1)]


def case_results_and_compiled_graphs_are_as_without_tracing():
    def run():
        torch.compiler.reset(), torch.manual_seed(1)
        graphs, compiled = [], torch.compile
        config = transformers.CompileConfig(backend=lambda graph, _: graphs.append(graph) or graph.forward, mode=None)
        config._compile_all_devices = True
        options = {"cache_implementation": "static", "compile_config": config, "do_sample": True}
        results = [llama().generate(PROMPT, max_new_tokens=4, **options).tolist()]
        criteria = transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(2)])
        results += compiled(lambda ids: criteria(ids, None), backend=config.backend, fullgraph=True)(PROMPT).tolist()
        return results, [len(graph.graph.nodes) for graph in graphs]

    with capture() as records:
        traced = run()
    hooked, signature = utils.GenerationMixin.generate, inspect.signature(model.generate)
    gputrace.shutdown()
    try:
        assert utils.GenerationMixin.generate is hooked.__wrapped__ and inspect.signature(model.generate) == signature
        assert "__init_subclass__" not in vars(utils.GenerationMixin)
        assert traced == run() and len(traced[1]) == 2
    finally:
        gputrace.configure()
    assert figures(records) == [(4, 4, 4)]
