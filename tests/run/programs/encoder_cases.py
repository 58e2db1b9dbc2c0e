"""sentence-transformers, with a BERT of one small layer."""

import asyncio
import queue
import time

import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from gputrace.testing import capture

from support.hooked_cases import tasks_of

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "num_labels": 1}


def saved(folder, kind):
    kind(transformers.BertConfig(vocab_size=len(WORDS), **SIZES)).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(WORDS)}).save_pretrained(folder)
    return folder


embed = SentenceTransformer(saved("./embed", transformers.BertModel), device="cpu", local_files_only=True)
rank = CrossEncoder(saved("./rank", transformers.BertForSequenceClassification), device="cpu", local_files_only=True)


def case_a_call_is_one_task_however_many_passes_it_makes():
    with capture() as records:
        assert embed.encode(["a", "b", "a b"], batch_size=1).shape == (3, 8)
        embed.encode_query("a b"), embed.encode_document(("a", "b"))
        rank.predict([("a", "b")] * 3), rank.predict(("a", "b")), rank.rank("a", ["a", "b"])
    assert [(task.model, task.action, task.size) for task in tasks_of(records)] == [
        *(("embed", "encode", 3), ("embed", "encode_query", 1), ("embed", "encode_document", 2)),
        *(("rank", "predict", 3), ("rank", "predict", 1), ("rank", "predict", 2)),
    ], records


def case_tokenising_is_in_the_exec_that_the_next_item_waits_behind():
    inbox, preprocess = queue.Queue(), embed.preprocess
    embed.preprocess = lambda *args, **kwargs: time.sleep(0.05) or preprocess(*args, **kwargs)
    inbox.put("a"), inbox.put("b")
    with capture() as records:
        embed.encode(inbox.get()), embed.encode(inbox.get())
    del embed.preprocess
    first, second = tasks_of(records)
    assert first.exec_ns >= 50e6 and second.blocker_ns >= 50e6 and not second.queue_inferred


def case_a_call_that_is_given_to_a_pool_is_one_task_with_its_wait():
    with capture() as records:
        asyncio.run(asyncio.to_thread(embed.encode, "a"))
    assert [(task.model, task.action, bool(task.queue_ns)) for task in records] == [("embed", "encode", True)]
