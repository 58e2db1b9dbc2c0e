"""Compare the extension's cutting of spans with NumPy's on seeded text, whole and damaged: python shapes.py ROUNDS"""

import random
import sys
import tracemalloc

from support import sanitizers

sanitizers.load_if_asked()

from gputrace import native
from gputrace.exporters.encoding.otlp_json import JsonSpans
from gputrace.readers.spans import shapes

from support.every_field import ADDITIONS, RECORDS
from support.scenes import gpu_server, span

draw = random.Random(1)
cut_spans = native.extension().cut_spans
MARGIN = b" " * shapes.MARGIN
NUMBERS = [0, 1, -1, 10**17, 10**18 - 1, 10**18, 2**63 - 1]
TEXTS = ["", "a", 'a"b', "x" * 64, "x" * 65, 'Id":"', "_id"]
PIECES = [
    b'Id":"',
    b'Nano":"',
    b'tValue":"',
    b'_id","value":{"stringValue":"',
    b'"',
    b"9" * 19,
    b"a" * 16,
    b"\\",
    b"\1",
]

records = [*RECORDS, *ADDITIONS, *gpu_server(20)]
records += [span(0, size=number, action_id=text, attributes={"a_id": text}) for number in NUMBERS for text in TEXTS]
SPANS = [text.encode() + b"," for _, text in JsonSpans(phase_spans=True).encode(records)]


def damaged(text):
    text = bytearray(text)
    for _ in range(draw.choice([0, 1, 1, 5, 50])):
        at = draw.choice([draw.randrange(len(text) + 1)] * 8 + [len(text), text.find(b'":"', draw.randrange(2000)) + 3])
        text[at : at + draw.choice([0, 0, 1, 7, 40])] = draw.choice([*PIECES, b"", bytes([draw.randrange(128)])])
    return bytes(text[: draw.choice([None] * 9 + [draw.randrange(300)])])


def plain(cut):
    return cut and [list(each) for each in cut]


def compare(rounds):
    were_cut = 0
    for _ in range(rounds):
        data = memoryview(MARGIN + damaged(b"".join(draw.choices(SPANS, k=draw.choice([1, 3, 20])))) + MARGIN)
        keys = draw.sample(["thread.id", "size", "action_id", "a_id"], draw.randrange(3))
        found = plain(shapes.cut(data, keys))
        assert found == plain(shapes.cut_with_numpy(data, tuple(key.encode()[-8:] for key in keys))), bytes(data)
        were_cut += bool(found)
    assert rounds / 2 < were_cut < rounds


def refuses(*arguments):
    try:
        cut_spans(*arguments)
    except (TypeError, ValueError):
        return True
    return False


def misuse(rounds):
    """Whatever is in the margins, nothing outside the text is read."""
    whole = MARGIN + b"".join(SPANS) + MARGIN
    assert refuses(b"short", ())
    assert refuses(whole, ("text",))
    assert refuses(whole, (b"over eight bytes",))
    assert refuses(whole.replace(b"request-17", b"\xff"), ())
    for _ in range(rounds):
        before, after = (b"".join(draw.choices(PIECES, k=130))[: 128 + draw.randrange(40)] for _ in range(2))
        cut_spans(before + draw.choice([b"", *SPANS]) + after, (b"hread.id",))


def leaks(spans):
    good = MARGIN + b"".join(SPANS) + MARGIN
    texts = [good, good[1:], good.replace(b"request-17", b"\xff")]
    tracemalloc.start()
    for _ in range(spans // len(SPANS)):
        assert [refuses(text, (b"size",)) for text in texts] == [False, False, True]
    assert tracemalloc.get_traced_memory()[0] < 5000


rounds = int(sys.argv[1])
compare(rounds)
misuse(rounds)
leaks(rounds * 100)
print("checked")
