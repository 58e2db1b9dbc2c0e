"""Random models of one small layer, for the cases of transformers."""

import torch
import transformers

torch.set_num_threads(1)
torch.manual_seed(0)
SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PROMPT = torch.tensor([[5, 6, 7, 8]])


def llama(kind=transformers.LlamaForCausalLM):
    return kind(transformers.LlamaConfig(**SIZES, pad_token_id=0, eos_token_id=None, initializer_range=1.0)).eval()


model = llama()


def steps_of(records):
    return sorted((each for each in records if each.kind == "iteration"), key=lambda each: each.start_ns)
