"""A program that makes itself a daemon closes every descriptor, and its own files then get our numbers."""

import os


def identity(descriptor: int) -> tuple[int, int] | None:
    """What the number refers to just now."""
    try:
        found = os.fstat(descriptor)
    except OSError:
        return None
    return found.st_dev, found.st_ino
