"""What a sampled stack means: where it is in the program, and what it is waiting for."""

import functools
import os
import re
from collections.abc import Callable
from itertools import takewhile
from types import CodeType
from typing import NamedTuple, TypeVar
from weakref import ref

from gputrace.probes.bytecode import UNKNOWN, Listing, Operation
from gputrace.probes.origins import command_text, origin_of, source_of
from gputrace.probes.stacks import Stack

_Result = TypeVar("_Result")

_MOST_CACHED = 4096
_AWAITS = 0x80 | 0x200  # the flags of a coroutine's code, and an async generator's

# The functions in which a lock is waited for, and whether that lock has one holder at a time.
_ACQUIRES = {
    "threading.Condition.__enter__": True,
    "threading.Semaphore.acquire": False,
    "multiprocessing.synchronize.SemLock.__enter__": None,
    "asyncio.locks.Lock.acquire": True,
    "asyncio.locks.Semaphore.acquire": False,
    "anyio.Lock.acquire": True,
    "anyio.Semaphore.acquire": False,
    "anyio.CapacityLimiter.acquire_on_behalf_of": False,
}
_SYNCHRONISING = (".item", ".cpu", "synchronize", "block_until_ready", "device_get", "asnumpy")
_GETS = {
    *("queue.Queue.get", "queue._PySimpleQueue.get", "asyncio.queues.Queue.get"),
    *("multiprocessing.queues.Queue.get", "multiprocessing.queues.SimpleQueue.get"),
}
_WAITS = {
    *("threading.Condition.wait", "threading.Thread.join", "concurrent.futures._base.Future.result"),
    *("multiprocessing.synchronize.Condition.wait", "multiprocessing.process.BaseProcess.join"),
    *("asyncio.locks.Event.wait", "asyncio.locks.Condition.wait", "asyncio.tasks._wait"),
}
_RESTS = {"threading.Condition.wait", "multiprocessing.synchronize.Condition.wait", "socket.socket.accept"}
_QUEUE_PUTS = {"queue.Queue.put", "multiprocessing.queues.Queue.put"}
_CLIENT_WAITS = ("RequestResponseCycle.receive", "FlowControl.drain")  # uvicorn's
_THREAD_CALL = "anyio.AsyncIOBackend.run_sync_in_worker_thread"
_THREAD_START = "threading.Thread.start"  # which waits for an event, but not for the thread's work
_SERVING_LOOPS = {"BaseEventLoop._run_once", "Runner.run", "Worker.init_process"}  # the last is gunicorn's
_ENTERING = ("__enter__", "__aenter__", "enter_context", "enter_async_context", "acquire", "acquire_on_behalf_of")
_COMPREHENSIONS = re.compile(r"((\.<locals>)?\.<(genexpr|listcomp|setcomp|dictcomp)>)+$")
_LOCK_NAME = re.compile(r"(?<![bBcC])lock|Lock|(?<![BC])LOCK|(?i:mutex|semaphore|(?<![a-z])sema?(?![a-z]))")
_LOCK_MADE = re.compile(r"\b(\w+)(?:: *[\w.]+)? *[=:] *(?:[\w.]+\()?[\w.]*?\b(R?Lock|Condition|\w*Semaphore)\b")


class Lock(NamedTuple):
    """A lock, known only by how the code names it. Two locks may have the same text."""

    texts: tuple[str, ...]  # innermost first, as `("self.lock", "guarded()")`; none if the expression is not plain
    is_exclusive: bool | None  # False for a semaphore or a limiter, whatever its size; None if it could be either
    files: tuple[str, ...] = ()  # where each text is, since `self` in another file is another object


class _Frame(NamedTuple):
    owner: str
    name: str  # with its module
    place: tuple[str, str]


def _cached(work: Callable[[CodeType, int], _Result]) -> Callable[[CodeType, int], _Result]:
    """Cache by the code's identity: its hash is slow, and equal code objects may come from different files."""
    results: dict[tuple[int, int], tuple[_Result, ref[CodeType]]] = {}

    def cached(code: CodeType, offset: int) -> _Result:
        if (found := results.get((id(code), offset))) is None or found[1]() is not code:
            if len(results) >= _MOST_CACHED:
                results.clear()
            found = results[id(code), offset] = work(code, offset), ref(code)
        return found[0]

    return cached


@_cached
def _frame(code: CodeType, offset: int) -> _Frame:
    owner, module = origin_of(code.co_filename)
    if code.co_filename == "<string>" and _is_in_command(code):
        owner = "program"
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None) or code.co_firstlineno
    name = _COMPREHENSIONS.sub("", code.co_qualname)  # or one loop's time would be split between two names
    short_name = code.co_name if name == code.co_qualname else name.rpartition(".")[2]
    where = f"{os.path.basename(code.co_filename)}:{line} in {short_name}"
    module = "anyio" if module.startswith("anyio.") else module  # it moves its classes between private modules
    return _Frame(owner, f"{module}.{name}", (name, where))


def _is_in_command(code: CodeType) -> bool:
    """Whether it is `-c` code, and not generated, as a dataclass's methods are under the same file name."""
    text = command_text()
    return text is not None and all(part in text for part in re.findall(r"(?<![<\w])\w+", code.co_qualname))


@_cached
def _names(code: CodeType, _: int) -> frozenset[str]:
    """All that a function names. A model's stack has many long ones, and this rules most out without a listing."""
    return frozenset((*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars))


@_cached
def _may_name_lock(code: CodeType, _: int) -> bool:
    names = _names(code, 0)
    return any(map(_LOCK_NAME.search, names)) or not names.isdisjoint(_locks_made_in(code.co_filename))


@_cached
def _listing(code: CodeType, _: int) -> Listing | None:
    try:
        return Listing(code)
    except Exception:  # bytecode of an unknown shape
        return None


@_cached
def _operation(code: CodeType, offset: int) -> Operation:
    listing = _listing(code, 0)
    return (listing and listing.operation_at(offset)) or Operation("", UNKNOWN)


@_cached
def _entered(code: CodeType, offset: int) -> set[str]:
    if _frame(code, offset).owner in ("standard", "gputrace") or (listing := _listing(code, 0)) is None:
        return set()
    return listing.entered_at(offset)


@_cached
def _borrows(code: CodeType, offset: int) -> bool:
    listing = _listing(code, 0) if _frame(code, offset).owner == "program" else None
    return listing is not None and listing.borrows_at(offset)


def _is_served(position: tuple[CodeType, int]) -> bool:
    """Whether it is not yet a server's loop, outside which the code only started the server."""
    return position[0].co_qualname not in _SERVING_LOOPS or origin_of(position[0].co_filename).owner == "program"


def place(stack: Stack) -> tuple[str, str] | None:
    """The qualified name and the place, as `app.py:41 in rerank_route`, of the program's own innermost frame."""
    for code, offset in takewhile(_is_served, stack):
        if origin_of(code.co_filename).owner in ("program", "generated"):
            frame = _frame(code, offset)
            if frame.owner == "program":
                return frame.place
    return None


def library_place(stack: Stack) -> tuple[str, str]:
    """As `place`, for a stack with no frame of the program's: that of a library's innermost, or of the innermost."""
    return next((frame for each in stack if (frame := _frame(*each)).owner == "library"), _frame(*stack[0])).place


def full_place(code: CodeType, offset: int) -> str:
    return os.path.join(os.path.dirname(code.co_filename), _frame(code, offset).place[1])


def function(stack: Stack) -> str | None:
    """The module and name of the innermost function of a library, or else of the innermost of all."""
    for position in takewhile(_is_served, stack):
        if (frame := _frame(*position)).owner in ("program", "library"):
            return frame.name
    return _frame(*stack[0]).name if stack else None


def _machinery(stack: Stack) -> list[str]:
    """The innermost functions, as far as they are those of the standard library, anyio and our hooks."""
    names = []
    for position in stack:
        frame = _frame(*position)
        if frame.owner not in ("standard", "gputrace") and not frame.name.startswith("anyio."):
            break
        names.append(frame.name)
    return names


def awaited_lock(stack: Stack) -> Lock | None:
    """The lock or semaphore that a stack is waiting to get. Those inside queues, events and futures do not count."""
    names = _machinery(stack)
    if "asyncio.tasks.sleep" in names:  # anyio yields to the loop even for a lock that is free
        return None
    if not _GETS.isdisjoint(names) and len(stack) > len(names) and _borrows(*stack[len(names)]):
        return _named(stack[len(names) :], False)
    if (at := next((at for at, name in enumerate(names) if name in _ACQUIRES), None)) is None:
        return _lock_in_c(stack) if stack and not names else None
    for name in names[at + 1 :]:
        if name == _THREAD_CALL:
            return Lock((), False)
        if name.rpartition(".")[2] not in (*_ENTERING, "wait_for"):
            return None
    # A semaphore has a condition inside it.
    outermost = next(name for name in reversed(names) if name in _ACQUIRES)
    return _named(stack[len(names) :], _ACQUIRES[outermost])


def _lock_in_c(stack: Stack) -> Lock | None:
    """Any context manager in C looks the same from here, so its name, or how that was assigned, must say `lock`."""
    code, offset = stack[0]
    if not _may_name_lock(code, 0) or (text := _taken(code, offset)) is None:
        return None
    name = re.sub(r"\(.*\)|\[.*\]", "", text).rpartition(".")[2]
    made_as = _locks_made_in(code.co_filename).get(name)
    if made_as is None and not _LOCK_NAME.search(name):
        return None
    if made_as is not None:
        return _named(stack, "Semaphore" not in made_as)
    # Semaphores are entered through Python, but that of `multiprocessing` is acquired in C.
    return _named(stack, True if _operation(code, offset).kind == "with" else None)


@functools.lru_cache(maxsize=256)
def _locks_made_in(file: str) -> dict[str, str]:
    lines = [line[:300] for line in source_of(file).splitlines() if "Lock" in line or "Sema" in line or "Cond" in line]
    return dict(_LOCK_MADE.findall("\n".join(lines)))


def _taken(code: CodeType, offset: int) -> str | None:
    """The text of what a frame is entering or acquiring."""
    operation = _operation(code, offset)
    owner, _, method = operation.text.rpartition(".")
    return (
        operation.text
        if operation.kind == "with"
        else owner
        if method in ("acquire", "__enter__", "__aenter__") or _borrows(code, offset)
        else None
    )


@_cached
def _keeps_for_caller(code: CodeType, offset: int) -> bool:
    """Whether the function returns or yields with the lock that it is taking, as a context manager does."""
    if code.co_name in _ENTERING:
        return _operation(code, offset).kind == "call"
    listing = _listing(code, 0)
    return listing is not None and listing.yields_inside(_taken(code, offset) or UNKNOWN)


def _named(stack: Stack, is_exclusive: bool | None) -> Lock:
    texts, files = [], []
    for code, offset in stack:
        if _frame(code, offset).name.startswith("contextlib.") and code.co_name in _ENTERING:
            continue
        if (text := _taken(code, offset)) is None:
            break
        if UNKNOWN not in text:
            texts.append(text)
            files.append(code.co_filename)
        if not _keeps_for_caller(code, offset):
            break
    return Lock(tuple(texts), is_exclusive, tuple(files))


def holds(stack: Stack, lock: Lock) -> bool:
    """Whether a stack is in the body of a `with` of the lock's text, or between its `acquire()` and `release()`."""
    heads = {re.split(r"\W", text, maxsplit=2)[text.startswith("self.")] for text in lock.texts}
    for code, offset in stack if lock.texts else ():
        if not heads.isdisjoint(_names(code, 0)) and (entered := _entered(code, offset)):
            for at, text in enumerate(lock.texts):
                is_elsewhere = text.startswith("self.") and lock.files and lock.files[at] != code.co_filename
                if text in entered and not is_elsewhere:
                    return True
    return False


def is_idle_loop(stack: Stack) -> bool:
    """Whether it is an event loop's thread, and runs no callback in Python."""
    if not stack:
        return False
    if _frame(*stack[0]).name.startswith("selectors."):
        return len(stack) > 1 and _frame(*stack[1]).name == "asyncio.base_events.BaseEventLoop._run_once"
    return _operation(*stack[0]).text.endswith((".run_until_complete", ".run_forever"))  # uvloop has no frames


def waits_for_item(stack: Stack) -> bool:
    """Whether it is in the `get` of a queue."""
    if not stack:
        return False
    if not _GETS.isdisjoint(_machinery(stack)):
        return True
    # `SimpleQueue` has no frames. Its `get` is told from a mapping's by having no key.
    code, offset = stack[0]
    if _frame(code, offset).owner == "gputrace":
        return code.co_qualname.startswith("_timed_get.")
    if "get" not in _names(code, 0):
        return False
    operation = _operation(code, offset)
    has_key = operation.arguments and not operation.arguments[0].startswith(("block=", "timeout=", "True"))
    return operation.text.endswith(".get") and not operation.is_awaited and not has_key


def waits_for_device(stack: Stack) -> bool:
    """Whether the program has called something that takes time only while a device is busy."""
    own = next((position for position in stack if origin_of(position[0].co_filename).owner == "program"), None)
    return own is not None and _operation(*own).text.endswith(_SYNCHRONISING)


def synchronises(stack: Stack) -> bool:
    """Whether its innermost frame, or the program's, has called something that waits for a device."""
    return waits_for_device(stack) or _operation(*stack[0]).text.lower().endswith(_SYNCHRONISING)


def is_serving_forever(stack: Stack) -> bool:
    """Whether it is a server of the standard library, or one of its pools' threads, with nothing to do."""
    names = _machinery(stack)
    return "socketserver.BaseServer.serve_forever" in names[:2] or names[:1] == ["concurrent.futures.thread._worker"]


def awaits_thread(stack: Stack) -> bool:
    return _THREAD_CALL in _machinery(stack)


def sleeps(stack: Stack) -> bool:
    return bool(stack) and _operation(*stack[0]).text.endswith("sleep")


def waits_in_program(stack: Stack) -> bool:
    """Whether only the standard library is between the program's code and its wait."""
    return any(_frame(*position).owner == "program" for position in stack[len(_machinery(stack)) :][:1])


def rests(stack: Stack) -> bool:
    """Whether the program's own code sleeps, or waits for an event, a condition or a connection."""
    names = _machinery(stack)
    is_resting = sleeps(stack) or (
        not _RESTS.isdisjoint(names) and "concurrent.futures._base.Future.result" not in names
    )
    return is_resting and waits_in_program(stack)


def waits_for_room(stack: Stack) -> bool:
    return not _QUEUE_PUTS.isdisjoint(_machinery(stack))


def waits_for_client(stack: Stack) -> bool:
    """Whether a request waits for its client to send more, or to read what it was sent."""
    return (function(stack) or "").endswith(_CLIENT_WAITS)


def waits_for_other(stack: Stack) -> bool:
    """Whether it waits for another thread, task or process: for a future, an event, a condition, an end or an item."""
    if not stack or awaited_lock(stack) is not None or _THREAD_START in (names := _machinery(stack)):
        return False
    if waits_for_item(stack) or not _WAITS.isdisjoint(names):
        return True
    # An await with no frame inside it is of a future or a task. Those of a sleep or a socket are in asyncio's frames.
    may_await = names in ([], ["asyncio.tasks.wait_for"]) and bool(stack[0][0].co_flags & _AWAITS)
    return may_await and _operation(*stack[0]).is_awaited
