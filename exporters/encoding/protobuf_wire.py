"""The little of protobuf's wire format that OTLP needs. Building its message objects costs more than tracing a task."""

import struct

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


def varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    groups = bytearray()
    while number > 0x7F:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    groups.append(number)
    return bytes(groups)


def heading(field: int, length: int) -> bytes:
    """The tag and length that go before a string or a message."""
    return varint(field << 3 | _DELIMITED) + varint(length)


def delimited(field: int, content: bytes) -> bytes:
    if len(content) < 0x80 and field < 16:
        return b"%c%c%b" % (field << 3 | _DELIMITED, len(content), content)
    return heading(field, len(content)) + content


def text(field: int, value: str) -> bytes:
    return delimited(field, value.encode(errors="replace"))


def integer(field: int, value: int) -> bytes:
    return varint(field << 3 | _VARINT) + varint(value)


def fixed32(field: int, value: int) -> bytes:
    return varint(field << 3 | _FIXED32) + struct.pack("<I", value)


def fixed64(field: int, value: int) -> bytes:
    return struct.pack("<BQ", field << 3 | _FIXED64, value)


def double(field: int, value: float) -> bytes:
    return struct.pack("<Bd", field << 3 | _FIXED64, value)


class WireMessage:
    """The fields of a message, by number. Reading stops at any damage, as answers only add detail to a status."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._contents: dict[int, list[bytes]] = {}
        at = 0
        while at < len(data):
            tag, at = _read_varint(data, at)
            if tag & 7 == _VARINT:
                self._numbers[tag >> 3], at = _read_varint(data, at)
            elif tag & 7 == _DELIMITED:
                length, at = _read_varint(data, at)
                self._contents.setdefault(tag >> 3, []).append(data[at : at + length])
                at += length
            elif tag & 7 in (_FIXED64, _FIXED32):
                at += 8 if tag & 7 == _FIXED64 else 4
            else:
                break

    def integer(self, field: int) -> int:
        number = self._numbers.get(field, 0)
        return number - (1 << 64) if number >> 63 else number

    def text(self, field: int) -> str:
        return self._contents.get(field, [b""])[-1].decode(errors="replace")

    def messages(self, field: int) -> list["WireMessage"]:
        return [WireMessage(content) for content in self._contents.get(field, [])]

    def message(self, field: int) -> "WireMessage":
        return WireMessage(b"".join(self._contents.get(field, [])))


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for index, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number & ((1 << 64) - 1), at + index + 1
    return 0, len(data)
