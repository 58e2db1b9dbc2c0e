"""Samples of the stacks of threads and coroutines. A sample has code objects and offsets, never a frame or a value."""

import gc
import sys
from collections.abc import AsyncIterator, Collection
from sys import _current_frames
from types import AsyncGeneratorType, CodeType, CoroutineType, GeneratorType
from typing import Any

from gputrace import native
from gputrace.core.call_stack import MOST_FRAMES, stack_from
from gputrace.core.call_stack import Stack as Stack
from gputrace.process.fork import reset_in_child

_MOST_LINKS = 4096
_IS_SAFE_IN_PYTHON = sys.version_info >= (3, 12)  # on 3.11 a collection in mid-walk crashes the process

_extension = native.extension()


def _wrapper_types() -> list[type]:
    """The awaitables that only wrap a coroutine or an asynchronous generator. No module names them."""

    async def generate() -> AsyncIterator[None]:
        yield

    async def wait() -> None: ...

    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, None)  # so that this thread's event loop does not adopt the generator
    try:
        generator: Any = generate()
        steps = [generator.asend(None), generator.aclose(), anext(generator, None), (coroutine := wait()).__await__()]
        for step in (*steps[:3], coroutine):
            step.close()  # or it warns that it was never awaited
        return [type(step) for step in steps]
    finally:
        sys.set_asyncgen_hooks(*hooks)


# The links of an await chain: a type, and its attributes for the frame, for what it awaits and for whether it is
# running. A type alone is a wrapper of its first referent. `ag_running` is also true in an await, so an asynchronous
# generator is known to be suspended only where a suspended link awaits it.
_KINDS: tuple[tuple[Any, ...], ...] = (
    (CoroutineType, "cr_frame", "cr_await", "cr_running"),
    (GeneratorType, "gi_frame", "gi_yieldfrom", "gi_running"),
    (AsyncGeneratorType, "ag_frame", "ag_await", None),
    *((wrapper,) for wrapper in _wrapper_types()),
)


def why_unavailable() -> str | None:
    """Why no stack can be sampled in this process, or None if one can."""
    if _extension is not None or _IS_SAFE_IN_PYTHON:
        return None
    return f"Python 3.11 needs the native extension to sample stacks, and {native.why_unused()}"


def of_threads(idents: Collection[int]) -> dict[int, Stack]:
    """The innermost frames of each of these threads that still exists."""
    try:
        if _extension is not None:
            return _extension.thread_stacks(gc, _current_frames, tuple(idents)) or {}
        return _walk_threads(tuple(idents)) if _IS_SAFE_IN_PYTHON else {}
    except Exception:  # an audit hook may refuse
        return {}


def of_coroutine(coroutine: object) -> Stack:
    """The innermost frames of a suspended coroutine's await chain. One that is running or has finished has none."""
    try:
        if _extension is not None:
            return _extension.await_chain(gc, coroutine, _KINDS) or ()
        return _walk_awaits(coroutine) if _IS_SAFE_IN_PYTHON else ()
    except Exception:
        return ()


def of_caller() -> Stack:
    """The calling thread's stack, which is safe to walk on any Python."""
    return stack_from(sys._getframe(1))


def _walk_threads(idents: tuple[int, ...]) -> dict[int, Stack]:
    frames = _current_frames()
    try:
        return {ident: stack_from(frames.pop(ident)) for ident in idents if ident in frames}
    finally:
        frames.clear()  # it has this frame too, and that cycle would keep them all


def _walk_awaits(link: Any) -> Stack:
    positions: list[tuple[CodeType, int]] = []
    for _ in range(_MOST_LINKS):
        # No call comes between a check and its read, so no other thread can resume the link there.
        if (kind := type(link)) is CoroutineType and not link.cr_running:
            link, frame = link.cr_await, link.cr_frame
        elif kind is GeneratorType and not link.gi_running:
            link, frame = link.gi_yieldfrom, link.gi_frame
        elif kind is AsyncGeneratorType and positions and link.ag_suspended:
            link, frame = link.ag_await, link.ag_frame
        elif any(kind is row[0] and len(row) == 1 for row in _KINDS):
            link, frame = gc.get_referents(link)[0], None
        else:
            break
        if frame is not None:
            positions.append((frame.f_code, frame.f_lasti))
    return tuple(positions[: -MOST_FRAMES - 1 : -1])


# A child that was forked in mid-sample has its collections put off, until a sample ends in it.
reset_in_child(lambda: of_coroutine(None))
