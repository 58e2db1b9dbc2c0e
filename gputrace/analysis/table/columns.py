"""The growing columns from which a `Table` is made."""

import struct
from array import array
from collections.abc import Hashable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray

from gputrace.analysis.table.table import ABSENT, Ints, Sparse, StoredCauses
from gputrace.readers.validation import Length
from gputrace.schema.causes import Cause

_MOST_NAMES = 256  # of marks, and of timings: names that include a counter would each make a column

# The text of `schema.causes`, whose own parser would double the time to read a slow request.
_decode_causes = msgspec.json.Decoder(list[tuple[str, str | None, str | None, bool, Length]]).decode


class Codes(dict[Any, int]):
    """A dictionary that numbers its keys in the order first seen."""

    def __missing__(self, key: Hashable) -> int:
        code = self[key] = len(self)
        return code

    def optional(self, key: object, present: object) -> int:
        return ABSENT if present is None else self[key]

    def translate(self, other: "Codes", codes: Ints) -> Ints:
        """Convert codes of `other` to ours. ABSENT, being -1, picks the last entry."""
        return np.array([*map(self.__getitem__, other), ABSENT], np.int32)[codes]


class Column:
    """A column that grows in place, and takes no memory while every value is the default."""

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
    """Growing `Sparse` columns by name, which keep each row's least value. Values take 32 bits until one needs more."""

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


class CauseColumns:
    """The causes that spans carry, with an entry for each cause of each span."""

    def __init__(self) -> None:
        self._codes = Codes()
        self._rows, self._causes, self._times_ns = array("i"), array("i"), array("q")

    def add(self, row: int, text: str) -> None:
        try:
            entries = _decode_causes(text)
        except ValueError:
            return  # its causes will be derived
        for entry in entries:
            self._rows.append(row)
            self._causes.append(self._codes[entry[:4]])
            self._times_ns.append(entry[4])

    def merge(self, other: "CauseColumns", first_row: int) -> None:
        self._rows.frombytes((np.asarray(other._rows) + np.int32(first_row)).tobytes())
        self._causes.frombytes(self._codes.translate(other._codes, np.asarray(other._causes)).tobytes())
        self._times_ns += other._times_ns

    def finish(self) -> StoredCauses:
        causes = [Cause(*key) for key in self._codes]
        return StoredCauses(np.asarray(self._rows), np.asarray(self._causes), np.asarray(self._times_ns), causes)
