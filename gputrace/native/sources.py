"""A checksum of the extension's sources, which tells whether a build is of this checkout. setup.py runs this too."""

import binascii
import os


def checksum() -> int | None:
    """The CRC-32 of the C files in this folder, or None if there are none, as in a wheel."""
    folder, total = os.path.dirname(__file__), None
    for name in sorted(os.listdir(folder)):
        if name.endswith((".c", ".h")) and not name.startswith("."):
            with open(os.path.join(folder, name), "rb") as file:
                total = binascii.crc32(file.read(), total or 0)
    return total
