"""Files as text, a piece at a time: the one place that knows about gzip, encodings and byte-order marks."""

import codecs
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

PIECE_BYTES = 1 << 18

_GZIP = b"\x1f\x8b"
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
# JSON starts with ASCII, so where the zero bytes fall tells the encoding of a file with no mark.
_ZERO_BYTES = {(1, 2, 3): "utf-32-le", (0, 1, 2): "utf-32-be", (1, 3): "utf-16-le", (0, 2): "utf-16-be"}


def read_bytes(file: BinaryIO, size: int, advance: Callable[[int], object] | None = None) -> Iterator[bytes]:
    """The next `size` bytes. The first piece is small, as a caller may want only the head."""
    step = 8192
    while size > 0 and (piece := file.read(min(size, step))):
        size, step = size - len(piece), PIECE_BYTES
        if advance:
            advance(len(piece))
        yield piece


def is_plain(head: bytes) -> bool:
    """Whether a file that starts so is uncompressed UTF-8, which can be read from any line on."""
    return not head.startswith(_GZIP) and _encoding(head) == "utf-8"


def decode(pieces: Iterable[bytes]) -> Iterator[str]:
    """The text in these bytes. What is not valid in its encoding becomes U+FFFD."""
    head, pieces = _peek(pieces)
    if head.startswith(_GZIP):
        head, pieces = _peek(_gunzip(pieces))
    decoder = codecs.getincrementaldecoder(_encoding(head))(errors="replace")
    for piece in pieces:
        if text := decoder.decode(piece):
            yield text


def _peek(pieces: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    rest, head = iter(pieces), b""
    while len(head) < 4 and (piece := next(rest, None)) is not None:
        head += piece
    return head, itertools.chain([head], rest)


def _encoding(head: bytes) -> str:
    for mark, name in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return name
    return _ZERO_BYTES.get(tuple(at for at, byte in enumerate(head[:4]) if not byte), "utf-8")


def _gunzip(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """All that can be recovered, where `gzip.open` would raise and drop its last block."""
    inflater = zlib.decompressobj(wbits=31)
    inside = False
    try:
        for piece in pieces:
            while piece := piece if inside else piece.lstrip(b"\0"):
                yield inflater.decompress(piece, PIECE_BYTES)
                piece, inside = inflater.unconsumed_tail, not inflater.eof
                if inflater.eof:  # another member may follow
                    piece, inflater = inflater.unused_data, zlib.decompressobj(wbits=31)
        yield inflater.flush()
    except zlib.error:
        inside = True
    if inside:
        yield b"\0\0\0\0"  # no format accepts this, so each counts the damage even if it fell between two records
