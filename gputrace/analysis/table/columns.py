"""Growing columns, for building a `Table`."""

import struct
from array import array
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gputrace.analysis.table.table import ABSENT, Ints, Sparse

_MOST_NAMES = 256  # of marks, and of timings: a name that holds a counter must not make a column a task


class Codes(dict[Any, int]):
    """Numbers keys in the order first seen."""

    def __missing__(self, key: Hashable) -> int:
        code = self[key] = len(self)
        return code

    def optional(self, key: object, present: object) -> int:
        return ABSENT if present is None else self[key]

    def translate(self, other: "Codes", codes: Ints) -> Ints:
        """The codes of `other`, as ours. ABSENT, being -1, picks the last entry."""
        return np.array([*map(self.__getitem__, other), ABSENT], np.int32)[codes]


class Column:
    """Grows in place, and takes no memory while every value is the default."""

    def __init__(self, dtype: DTypeLike, default: float = ABSENT) -> None:
        self._default = np.array(default, dtype)
        self._data = bytearray()
        self._length = 0

    def extend(self, values: Sequence[Any]) -> None:
        try:
            packed = struct.pack(f"{len(values)}{self._default.dtype.char}", *values)  # twice as quick as NumPy
            self.extend_array(np.frombuffer(packed, self._default.dtype))
        except struct.error:
            if None not in values:
                raise OverflowError from None
            if self._data or values.count(None) < len(values):
                default = self._default.item()
                self.extend([default if value is None else value for value in values])
            else:
                self._length += len(values)

    def extend_array(self, values: NDArray[Any]) -> None:
        if self._data:
            self._data += values.astype(self._default.dtype, copy=False).tobytes()
        elif (values != self._default).any():
            self._data += self._default.tobytes() * self._length + values.astype(self._default.dtype).tobytes()
        self._length += len(values)

    def finish(self) -> NDArray[Any]:
        if self._data:
            return np.frombuffer(self._data, self._default.dtype)
        return np.broadcast_to(self._default, self._length)


class SparseColumns(dict[str, tuple["array[int]", "array[int]"]]):
    """By name, rows and the least value of each. Values take 32 bits until one needs more."""

    def add(self, name: str, row: int, value: int) -> None:
        if name not in self:
            if len(self) == _MOST_NAMES:
                return
            self[name] = array("i"), array("i")
        rows, values = self[name]
        if values.typecode == "i" and not -(2**31) <= value < 2**31:
            self[name] = rows, values = rows, array("q", values)
        if not rows or rows[-1] != row:
            rows.append(row)
            values.append(value)
        elif value < values[-1]:
            values[-1] = value

    def merge(self, other: "SparseColumns", first_row: int) -> None:
        for name, (rows, values) in other.items():
            for row, value in zip(rows, values, strict=True):
                self.add(name, row + first_row, value)

    def finish(self) -> dict[str, Sparse]:
        return {name: Sparse(np.asarray(rows), np.asarray(values)) for name, (rows, values) in self.items()}
