"""The caller: whether it is a plain function, a generator, a coroutine or PyTorch's compiler."""

import contextlib
from sys import modules
from types import FrameType

from gputrace.native.twins import bind

_GENERATOR, _COROUTINE = 0x20, 0x80 | 0x200  # flags of a code object; the last is an async generator's
_CONTEXTLIB = vars(contextlib)


def compiling() -> bool:
    """Whether Dynamo is tracing the caller, where our clocks would break its graph. Dynamo can trace this test."""
    return "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling()


def style_of(frame: FrameType) -> tuple[bool, bool]:
    """Whether a `with` block in this frame holds its thread throughout, and whether it is in a coroutine."""
    flags = frame.f_code.co_flags
    if not flags & (_GENERATOR | _COROUTINE) and frame.f_globals is not _CONTEXTLIB:
        return True, False
    if flags & _COROUTINE:
        return False, True
    caller = frame.f_back
    # Through `contextmanager` or `ExitStack`, the block is really in their caller.
    if caller is not None and (frame.f_globals is _CONTEXTLIB or caller.f_globals is _CONTEXTLIB):
        return style_of(caller)
    return False, False


bind(style_of=style_of, contextlib_globals=_CONTEXTLIB)
