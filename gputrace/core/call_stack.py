"""A stack as code objects and offsets, which keep no frame and no value of the program's alive."""

from types import CodeType, FrameType

Stack = tuple[tuple[CodeType, int], ...]  # each frame's code and `f_lasti`, innermost first

MOST_FRAMES = 64


def stack_from(frame: FrameType | None) -> Stack:
    """The stack from this frame outwards. On Python 3.11 this is safe only for the calling thread's own frames."""
    positions: list[tuple[CodeType, int]] = []
    while frame is not None and len(positions) < MOST_FRAMES:
        positions.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(positions)
