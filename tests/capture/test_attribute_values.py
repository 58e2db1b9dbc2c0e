import enum
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gputrace

from support.raw_spans import raw_spans


class Colour(enum.Enum):
    RED = 1


class DeviceArray:
    shape = (4, 2)

    def _read(self, *_):
        pytest.fail("a device array was read")

    __cuda_array_interface__ = property(_read)
    __str__ = __repr__ = __int__ = __index__ = __float__ = __bool__ = __iter__ = __eq__ = item = _read
    __hash__ = object.__hash__


@dataclass
class Holder:
    tensor: object


class Unprintable:
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32(1.5), 1.5),
        (np.int64(3), 3),
        (np.bool_(True), True),
        (np.str_("a"), "a"),
        (np.array(2), 2),
        (np.zeros((2, 3)), "<ndarray[2, 3]>"),
        (float("nan"), "NaN"),
        (np.float64("-inf"), "-Infinity"),
        (2**70, str(2**70)),
        (b"a\xff", "a\\xff"),
        ("a\ud800", "a\\ud800"),
        ("x" * 10**6, "x" * 4095 + "…"),
        ([1, 2.5], (1.0, 2.5)),
        ((1, "a", None), ("1", "a", "None")),
        ({"a": [1, None]}, '{"a": [1, null]}'),
        (Colour.RED, "RED"),
        (PurePosixPath("/a"), "/a"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_is_converted(records, value, expected):
    with gputrace.trace() as task:
        task.set(value=value)
    found = records[0].attributes["value"]
    assert (found, type(found)) == (expected, type(expected))


def test_a_device_array_is_never_read_wherever_it_hides(records):
    array = DeviceArray()
    with gputrace.trace(model=array, size=array, action_id=array) as task:
        task.set(a=array, b=[array], c={"k": array}, d=Holder(array))
        task.fail(ValueError(array))
    shown = "<DeviceArray[4, 2]>"
    assert records[0].attributes == {"a": shown, "b": (shown,), "c": f'{{"k": "{shown}"}}', "d": "<Holder>"}
    assert (records[0].size, records[0].error_message) == (None, shown)


def test_a_bad_value_costs_only_itself(records):
    loop = []
    loop.append(loop)
    with gputrace.trace(attributes={"gputrace.model": "mine", 7: "seven"}) as task:
        task.set(bad=Unprintable(), nothing=None, loop=loop, self=1)
    assert set(records[0].attributes) == {"user.gputrace.model", "7", "loop", "self"}


def test_attributes_and_marks_are_capped(records, warnings_logged):
    with gputrace.trace() as task:
        for number in range(1000):
            task.set(**{f"a{number}": number}), task.mark("token")
    assert (len(records[0].attributes), len(records[0].marks), len(warnings_logged())) == (128, 128, 2)


TEXT = st.text(st.characters(), max_size=5)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=5) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)


def test_any_value_and_label_reaches_the_file(tmp_path):
    gputrace.configure(export=f"file:{tmp_path}")

    @given(VALUES, st.dictionaries(TEXT, VALUES, max_size=3))
    def record(label, attributes):
        with gputrace.trace(model=label, executor=label, action_id=label, attributes=attributes) as task:
            task.mark(label)
            task.fail(ValueError(label))

    record()
    assert gputrace.flush()
    assert len(raw_spans(tmp_path)) == gputrace.stats()["processed"] >= 40
