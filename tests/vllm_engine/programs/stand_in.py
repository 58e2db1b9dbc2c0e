"""A model's folder and a worker for vLLM's real engine. The worker only takes time, and needs no GPU or weights."""

import json
import os
import time
from pathlib import Path

# Without an address of its own, vLLM connects to a public one to find it. Its usage reports are on by default.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_USE_V2_MODEL_RUNNER="1",
    VLLM_LOGGING_LEVEL="ERROR",
    VLLM_CACHE_ROOT=os.path.abspath("vllm-cache"),
    VLLM_CONFIG_ROOT=os.path.abspath("vllm-config"),
)

import torch
from vllm import ModelRegistry
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

STEP_S, TOKEN_S = 0.02, 0.0005
WORDS = 512
FIRST_OUTPUT = 100  # a request's outputs are the tokens from this on, and token 103 reads "w103"
FATAL = 7  # a prompt that begins with it makes the worker raise
LONG_STEP_BEGUN = Path("long-step-begun")

device = None  # a stream of the simulated driver, on which steps then run


class Model(torch.nn.Module):
    """vLLM only looks at its methods. For a model of its own it would start another interpreter to do that."""

    def __init__(self, vllm_config, prefix=""):
        super().__init__()

    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


ModelRegistry.register_model("StandInForCausalLM", Model)


def write_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = {"architectures": ["StandInForCausalLM"], "model_type": "llama", "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(config | sizes | {"vocab_size": WORDS}))
    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w2"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    return str(folder.resolve())


class Launched(AsyncModelRunnerOutput):
    def __init__(self, tokens, done_at, notes):
        self.tokens, self.done_at, self.notes = tokens, done_at, notes

    def get_output(self):
        time.sleep(max(self.done_at - time.monotonic(), 0))
        self.notes["read_at"] = time.monotonic()
        ids = list(self.tokens)
        positions = {request_id: at for at, request_id in enumerate(ids)}
        return ModelRunnerOutput(req_ids=ids, req_id_to_index=positions, sampled_token_ids=list(self.tokens.values()))

    def get_kv_connector_output(self):
        return None


class Worker(WorkerBase):
    """As on a GPU, a launch returns at once, and steps run in turn. With `overlap="blocking"`, a launch waits."""

    def init_device(self):
        # The CPU platform has turned this off. A worker in the engine core's process is in time to turn it back on.
        self.overlap = self.vllm_config.additional_config["overlap"]
        self.scheduler_config.async_scheduling = bool(self.overlap)
        self.prompt_sizes, self.steps, self.busy_until = {}, [], 0

    def load_model(self, **options):
        self.layer = torch.nn.Identity()

    def compile_or_warm_up_model(self):
        self.layer(torch.zeros(1))
        return CompilationTimes(0, 0)

    def initialize_from_config(self, config):
        pass

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def get_kv_cache_spec(self):
        return {"only": FullAttentionSpec(block_size=16, num_kv_heads=1, head_size=64, dtype=torch.float16)}

    def determine_available_memory(self):
        return 1 << 26

    def execute_model(self, step):
        sizes = step.num_scheduled_tokens
        if not sizes:
            return EMPTY_MODEL_RUNNER_OUTPUT
        self.layer(torch.zeros(1))
        known = step.scheduled_cached_reqs
        progress = {
            each: (known.num_computed_tokens[at], known.num_output_tokens[at]) for at, each in enumerate(known.req_ids)
        }
        for new in step.scheduled_new_reqs:
            if new.prompt_token_ids[0] == FATAL:
                raise MemoryError("out of memory")
            self.prompt_sizes[new.req_id] = prompt = len(new.prompt_token_ids)
            progress[new.req_id] = new.num_computed_tokens, len(new.prefill_token_ids) - prompt
        tokens = {}
        for each, size in sizes.items():
            computed, produced = progress[each]
            has_caught_up = computed + size >= self.prompt_sizes[each] + produced
            tokens[each] = [FIRST_OUTPUT + produced % 400] if has_caught_up else []
        seconds = STEP_S + TOKEN_S * step.total_num_scheduled_tokens
        if device is None:
            self.busy_until = max(self.busy_until, time.monotonic()) + seconds
        else:  # half of it is the sampler's
            device.launch(seconds / 2)
        given = [each for each in tokens if tokens[each]]
        self.steps.append({"sizes": dict(sizes), "tokens": given, "seconds": seconds})
        if step.total_num_scheduled_tokens > 300:
            LONG_STEP_BEGUN.touch()
        self.unsampled = tokens
        return None

    def sample_tokens(self, grammar):
        if device is not None:
            self.busy_until = device.launch(self.steps[-1]["seconds"] / 2)[1] / 1e9
        self.steps[-1] |= {"launched_at": time.monotonic(), "done_at": self.busy_until}
        launched = Launched(self.unsampled, self.busy_until, self.steps[-1])
        return launched if self.overlap is True else launched.get_output()

    def steps_so_far(self):
        return self.steps
