"""Split the text of many spans into slots, which hold what differs from span to span, and the shapes around them.

The slots are the ids, the integers, and the texts whose keys end in `_id`. This does not parse JSON, and may mistake
what it finds: `templates` checks each slot by decoding the shape. The NumPy here is the reference for `shapes.c`.
"""

import binascii
from collections.abc import Collection
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gputrace import native

Places: TypeAlias = NDArray[np.intp]
Bytes: TypeAlias = NDArray[np.uint8]

# What is left in a slot's place. JSON has no control characters.
HEX, INTEGER, LONG_INTEGER, TEXT = 1, 2, 3, 4  # 16 digits; up to 18; 19, as in a time; ASCII with no escape
MARGIN = 128  # the text has this many spaces at each end, so that no window reaches outside it

_QUOTE = ord('"')
_LONGEST_TEXT = 64
_CACHED_BYTES = 1 << 17  # a search goes over this much several times, which is quick while it stays in the cache
_TO_TRACE_ID, _TO_PARENT, _TO_START = map(len, ('{"traceId":"', '","parentSpanId":"', '","startTimeUnixNano":"'))
# How far a slot begins after the letter by which it is found.
_TO_SLOT = np.zeros(256, np.intp)
for _lead in (b'Id":"', b'Nano":"', b'tValue":"', b'_id","value":{"stringValue":"'):
    _TO_SLOT[_lead[0]] = len(_lead)
_KEY_TO_INTEGER, _KEY_TO_TEXT = len('","value":{"intValue":"'), len('","value":{"stringValue":"')
_LAST_DIGITS = np.array([[15 * (at >= 24 - length) for at in range(24)] for length in range(25)], np.uint8)


_extension = native.extension()


class Shapes(NamedTuple):
    """Spans that have been cut. `start` and `first_slot` have a last entry for the end."""

    distinct: list[bytes]  # each is a span's text with a marker for each slot
    shape: Places  # of each span
    start: Places
    first_slot: Places
    values: NDArray[np.uint64]  # of each slot; for a text, its place in `texts`
    texts: list[str]


class _Slots(NamedTuple):
    start: Places
    end: Places
    marker: Bytes
    value: NDArray[np.uint64]
    texts: list[str]


def cut(data: memoryview, exact_keys: Collection[str]) -> Shapes | None:
    """Cut ASCII text that has its margins. None if it does not begin with a span, or if two slots overlap.

    The value of an attribute is no slot if its key ends as one of `exact_keys` does, in up to eight bytes.
    """
    endings = tuple(key.encode(errors="replace")[-8:] for key in exact_keys)
    if _extension is None:
        return cut_with_numpy(data, endings)
    if (found := _extension.cut_spans(data, endings)) is None:
        return None
    distinct, *places, values, texts = found
    shape, start, first_slot = (np.frombuffer(each, np.intp) for each in places)
    return Shapes(distinct, shape, start, first_slot, np.frombuffer(values, np.uint64), texts)


def cut_with_numpy(data: memoryview, exact_keys: tuple[bytes, ...]) -> Shapes | None:
    slots = _find_slots(data, exact_keys)
    # A span opens with its trace id, its own id, and then its start or its parent. A link has neither.
    is_hex, gap = slots.marker == HEX, slots.start[1:] - slots.end[:-1]
    first = np.flatnonzero((gap[:-2] == 0) & is_hex[2:-1] & (gap[2:] == np.where(is_hex[3:], _TO_PARENT, _TO_START)))
    starts = np.append(slots.start, len(data) - MARGIN)
    starts[first] -= _TO_TRACE_ID
    if not len(first) or first[0] or starts[0] != MARGIN or (starts[1:] < slots.end).any():
        return None
    first, numbers = np.append(first, len(slots.start)), dict[bytes, int]()
    shape = np.array([numbers.setdefault(text, len(numbers)) for text in _emptied(data, slots, starts[first], first)])
    return Shapes(list(numbers), shape, starts[first], first, slots.value, slots.texts)


def _find_slots(data: memoryview, exact_keys: tuple[bytes, ...]) -> _Slots:
    text = np.frombuffer(data, np.uint8)
    found = _letters(text)
    letter = text[found]
    start = found + _TO_SLOT[letter]
    key_end = start - np.where(letter == ord("_"), _KEY_TO_TEXT, _KEY_TO_INTEGER)
    usable = _follows(data, start, b'":"')
    at = np.flatnonzero(letter == ord("_"))
    usable[at] &= _follows(data, key_end[at] + 1, b'_id"')
    at = np.flatnonzero((letter == ord("t")) | (letter == ord("_")))
    for key in exact_keys:
        usable[at] &= ~_follows(data, key_end[at], key)
    start, letter = start[usable], letter[usable]

    # A trace id has two slots, so that every slot's value fits 64 bits.
    is_trace = (letter == ord("I")) & (text[start + 32] == _QUOTE) & (text[start + 16] != _QUOTE)
    second = np.flatnonzero(is_trace)
    second += np.arange(1, len(second) + 1)
    start, letter = np.repeat(start, is_trace + 1), np.repeat(letter, is_trace + 1)
    start[second] += 16

    length, marker = np.zeros(len(start), np.intp), np.zeros(len(start), np.uint8)
    value = np.zeros(len(start), np.uint64)
    at = np.flatnonzero(letter == ord("I"))
    length[at], (marker[at], value[at]) = 16, _hex(data, start[at])
    at = np.flatnonzero((letter == ord("N")) | (letter == ord("t")))
    length[at], marker[at], value[at] = _integers(data, start[at])
    at = np.flatnonzero(letter == ord("_"))
    length[at], marker[at] = _texts(data, start[at])
    at = at[marker[at] != 0]
    value[at] = np.arange(len(at))
    end, usable = start + length, marker != 0
    texts = [str(data[first:stop], "ascii") for first, stop in zip(start[at].tolist(), end[at].tolist(), strict=True)]
    return _Slots(start[usable], end[usable], marker[usable], value[usable], texts)


def _emptied(data: memoryview, slots: _Slots, starts: Places, first_slots: Places) -> list[bytes]:
    """The shape of each span."""
    edges = np.column_stack([slots.start + 1, slots.end]).ravel()
    kept = np.arange(len(edges) + 1) & 1 == 0
    rest = np.frombuffer(data, np.uint8)[np.repeat(kept, np.diff(edges, prepend=0, append=len(data)))]
    removed = np.concatenate([[0], np.cumsum(slots.end - slots.start - 1)])
    rest[slots.start - removed[:-1]] = slots.marker
    whole = rest.tobytes()
    return [whole[start:end] for start, end in pairwise((starts - removed[first_slots]).tolist())]


def _letters(text: Bytes) -> Places:
    """The places of `I`, `N`, `tV` and `_i`, which are rare but for those in the keys that stand before a slot."""
    found = []
    for at in range(0, len(text) - 1, _CACHED_BYTES):
        piece = text[at : at + _CACHED_BYTES + 1]
        this, following = piece[:-1], piece[1:]
        wanted = (this == ord("t")) & (following == ord("V"))
        wanted |= (this == ord("_")) & (following == ord("i"))
        wanted |= this == ord("I")
        wanted |= this == ord("N")
        found.append(np.flatnonzero(wanted) + at)
    return np.concatenate(found)


def _windows(data: memoryview, starts: Places, width: int) -> Bytes:
    """A row of bytes from each start."""
    every: NDArray[Any] = np.ndarray(len(data) - width + 1, f"V{width}", data, strides=(1,))
    return every[starts].view(np.uint8).reshape(-1, width)


def _follows(data: memoryview, places: Places, last: bytes) -> NDArray[np.bool_]:
    """Whether each place comes right after these bytes, which are at most eight."""
    before = _windows(data, places - 8, 8).view(">u8")[:, 0]
    same: NDArray[np.bool_] = (before & np.uint64(256 ** len(last) - 1)) == np.uint64(int.from_bytes(last))
    return same


def _hex(data: memoryview, starts: Places) -> tuple[Bytes, NDArray[np.uint64]]:
    digits = _windows(data, starts, 16)
    wrong = ((digits - np.uint8(ord("0")) > 9) & (digits - np.uint8(ord("a")) > 5)).view(np.uint64)
    valid = (wrong[:, 0] | wrong[:, 1]) == 0
    digits[~valid] = ord("0")
    return valid * np.uint8(HEX), np.frombuffer(binascii.unhexlify(digits.tobytes()), ">u8")


def _integers(data: memoryview, starts: Places) -> tuple[Places, Bytes, NDArray[np.uint64]]:
    """Lengths, markers and values. A zero is no slot, so that a template tells whether each of its integers is."""
    ahead = _windows(data, starts, 24)
    length = (ahead - np.uint8(ord("0")) > 9).argmax(axis=1)
    valid = (np.frombuffer(data, np.uint8)[starts + length] == _QUOTE) & (length > 0) & (length < 20)
    valid &= ahead[:, 0] != ord("0")
    # Each step joins neighbours: digits into pairs, pairs into fours, and fours into eights.
    words = (_windows(data, starts + length - 24, 24) & _LAST_DIGITS.take(length, axis=0)).view("<u8")
    for bits, mask in ((8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF), (32, 0xFFFFFFFF)):
        words *= np.uint64((10 ** (bits // 8) << bits) + 1)
        words >>= np.uint64(bits)
        words &= np.uint64(mask)
    value = words[:, 0] * np.uint64(10**16) + words[:, 1] * np.uint64(10**8) + words[:, 2]
    valid &= value < np.uint64(2**63)
    return length, valid * np.where(length == 19, np.uint8(LONG_INTEGER), np.uint8(INTEGER)), value


def _texts(data: memoryview, starts: Places) -> tuple[Places, Bytes]:
    ahead = _windows(data, starts, _LONGEST_TEXT + 1)
    length = ((ahead == _QUOTE) | (ahead == ord("\\")) | (ahead < ord(" "))).argmax(axis=1)
    valid = (ahead[np.arange(len(starts)), length] == _QUOTE) & (length > 0)
    return length, valid * np.uint8(TEXT)
