"""A new format needs only its own code and a row in the table."""

import re

import pytest

import gputrace
from gputrace.errors import InputError
from gputrace.readers.formats import FORMATS, Format
from gputrace.schema.record import Record

from support import triton_traces


def read_csv(files, context):
    def read_file(text):
        for number, line in enumerate("".join(text).splitlines()[1:], 1):
            model, exec_ns = line.split(",")
            context.found += 1
            yield [Record(f"{number:032x}", f"{number:016x}", 0, int(exec_ns), model=model, exec_ns=int(exec_ns))]

    return context.read_each(files, read_file)


@pytest.fixture(autouse=True)
def csv_format(monkeypatch):
    monkeypatch.setitem(FORMATS, "csv", Format("a table of execs", re.compile("model,exec_ns").match, read_csv))


def test_it_is_read_beside_the_others_in_any_encoding(tmp_path):
    (tmp_path / "execs").write_text("model,exec_ns\r\nembed,5\r\nrerank,7\r\n", encoding="utf-16")
    (tmp_path / "trace.json").write_text(triton_traces.numbered(1, 1))
    assert [task.model for task in gputrace.load(tmp_path)] == ["embed", "rerank", "net"]


def test_a_refusal_lists_it(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="or a table of execs"):
        gputrace.load(tmp_path / "notes")
