"""The `for` and `while` loops that a sampled stack is inside, read from bytecode."""

import dis
import functools
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

from gputrace.probes.origins import origin_of
from gputrace.probes.stacks import Stack

_DEAD_ENDS = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE")


class CodeLoop(NamedTuple):
    code: CodeType
    offsets: frozenset[int]
    is_while: bool


def loops_around(stack: Stack) -> list[CodeLoop]:
    """Innermost first. Those outside the program's outermost frame only run the program, as a notebook's do."""
    owners = [origin_of(code.co_filename).owner for code, _ in stack]
    outermost = max((at for at, owner in enumerate(owners) if owner == "program"), default=len(stack))
    return [
        loop
        for (code, offset), owner in zip(stack[: outermost + 1], owners, strict=False)
        if owner not in ("standard", "gputrace")
        for loop in _loops_of(code)
        if offset in loop.offsets
    ]


@functools.lru_cache(maxsize=256)
def _loops_of(code: CodeType) -> list[CodeLoop]:
    """Smallest first. A jump back is not enough: from Python 3.12 every handler of an exception ends with one."""
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode)
    sources = defaultdict(list)
    for source, target in _edges(instructions, bytecode.exception_entries):
        sources[target].append(source)
    ends = {each.offset: after.offset for each, after in pairwise(instructions)}
    jumps = defaultdict(list)
    for each in instructions:
        if "BACKWARD" in each.opname and "NO_INTERRUPT" not in each.opname:  # which is that of an await
            jumps[each.argval].append(each.offset)
    operations = [each for each in instructions if each.opname != "EXTENDED_ARG"]
    loops = []
    for start, pending in jumps.items():
        body: set[int] = set()
        while pending:
            if (offset := pending.pop()) >= start and offset not in body:
                body.add(offset)
                pending += sources[offset] if offset != start else ()
        if start in body:
            first = next(each for each in operations if each.offset >= start)
            with_caches = frozenset(at for offset in body for at in range(offset, ends.get(offset, offset + 2), 2))
            loops.append(CodeLoop(code, with_caches, first.opname not in ("FOR_ITER", "GET_ANEXT")))
    return sorted(loops, key=lambda loop: len(loop.offsets))


def _edges(instructions: list[dis.Instruction], handlers: list[Any]) -> Iterator[tuple[int, int]]:
    for each, after in pairwise(instructions):
        if not each.opname.startswith(_DEAD_ENDS):
            yield each.offset, after.offset
    yield from ((each.offset, each.argval) for each in instructions if each.opcode in dis.hasjrel)
    yield from ((at, handler.target) for handler in handlers for at in range(handler.start, handler.end, 2))
