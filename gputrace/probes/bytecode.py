"""What a frame is doing at an offset, read from its bytecode, which is there even where the source is not."""

import bisect
import dis
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

UNKNOWN = "?"  # stands for any part of an expression that is not a name, a constant, a subscript or a call

_NAMES = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CLASSDEREF")
_AWAITING = ("LOAD_CONST", "SEND", "YIELD_VALUE", "RESUME", "JUMP_BACKWARD_NO_INTERRUPT")
_AFTER_AWAIT = ("CLEANUP_THROW", "END_SEND")
_WITHOUT_RESULT = ("POP_", "STORE_", "JUMP", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "PRECALL", "KW_NAMES", "RESUME")
_DEAD_ENDS = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_", "RAISE_", "RERAISE")
_PUTS = ("put", "put_nowait")
_LONGEST_TEXT = 200


class Operation(NamedTuple):
    """One thing that a frame can be blocked in."""

    kind: str  # `with` while it enters one, `call`, or `await` of something other than a call
    text: str  # the context manager, or what is called
    arguments: tuple[str, ...] = ()
    is_awaited: bool = False


class Listing:
    """The operations of one code object, and the extent of its `with` blocks."""

    def __init__(self, code: CodeType) -> None:
        bytecode: Any = dis.Bytecode(code)
        instructions = _as_in_3_13(list(bytecode))
        self._offsets = [each.offset for each in instructions]
        self._handlers = [(entry.start, entry.end, entry.target) for entry in bytecode.exception_entries]
        self._operations = dict(_operations(code, instructions))
        puts = {each.text.rpartition(".")[0]: at for at, each in self._operations.items() if _method(each) in _PUTS}
        self._borrowings = {
            at
            for at, each in self._operations.items()
            if _method(each) == "get" and puts.get(each.text.rpartition(".")[0], 0) > at
            if all(argument.startswith(("block=", "timeout=")) for argument in each.arguments)
        }
        self._blocks: dict[int | None, str] = {}  # by the handler that leaves each
        for at, each in enumerate(instructions):
            if each.opname in ("BEFORE_WITH", "BEFORE_ASYNC_WITH"):
                # The body begins by storing or dropping what `__enter__` returned.
                later = (instructions[index] for index in range(at + 1, len(instructions)))
                body = next(
                    one for one in later if one.offset not in self._operations and one.opname not in _AFTER_AWAIT
                )
                self._blocks[self._handler(body.offset)] = self._operations[each.offset].text
        # Where a generator yields to its caller, which an await does not.
        self._yields = [
            each.offset for each in instructions if each.opname == "YIELD_VALUE" and each.offset not in self._operations
        ]

    def operation_at(self, offset: int) -> Operation | None:
        # An offset may be that of an instruction's cache.
        return self._operations.get(self._offsets[max(0, bisect.bisect_right(self._offsets, offset) - 1)])

    def borrows_at(self, offset: int) -> bool:
        """Whether it gets an item from a queue in which it later puts one, as it would from a pool of models."""
        return self._offsets[max(0, bisect.bisect_right(self._offsets, offset) - 1)] in self._borrowings

    def entered_at(self, offset: int) -> set[str]:
        """The context managers whose blocks enclose an offset, and what has been acquired and not yet released."""
        texts, current = set(), self.operation_at(offset)
        for at, operation in self._operations.items():
            if at > offset:
                break
            owner, _, method = operation.text.rpartition(".")
            if method in ("release", *_PUTS) or (current is not None and current.text == operation.text):
                texts.discard(owner)
            elif (method == "acquire" and not operation.arguments) or at in self._borrowings:  # arguments may fail it
                texts.add(owner)
        handler = self._handler(offset)
        for _ in self._handlers:  # each handler is itself covered by the next one out
            if handler is None:
                break
            texts.add(self._blocks.get(handler, UNKNOWN))
            handler = self._handler(handler)
        return {text for text in texts if UNKNOWN not in text}

    def yields_inside(self, text: str) -> bool:
        return any(text in self.entered_at(offset) for offset in self._yields)

    def _handler(self, offset: int) -> int | None:
        return next((target for start, end, target in self._handlers if start <= offset < end), None)


def _as_in_3_13(instructions: list[dis.Instruction]) -> list[dis.Instruction]:
    """Give the instructions of Python 3.14 their earlier names, which the rest of this module goes by."""
    for at, each in enumerate(instructions):
        if each.opname == "LOAD_SPECIAL" and each.argrepr in ("__enter__", "__aenter__"):
            for index in range(at - 4, at + 1):  # these five look up both methods, and the next calls one
                instructions[index] = instructions[index]._replace(opname="NOP", opcode=dis.opmap["NOP"], arg=None)
            instructions[at + 1] = instructions[at + 1]._replace(opname="BEFORE_WITH")
        elif each.opname == "LOAD_SMALL_INT":
            instructions[at] = each._replace(opname="LOAD_CONST", argrepr=str(each.arg))
        elif each.opname == "BINARY_OP" and each.argrepr == "[]":
            instructions[at] = each._replace(opname="BINARY_SUBSCR")
        elif "_BORROW" in each.opname:
            instructions[at] = each._replace(opname=each.opname.replace("_BORROW", ""))
    return instructions


def _method(operation: Operation) -> str:
    return operation.text.rpartition(".")[2]


def _operations(code: CodeType, instructions: list[dis.Instruction]) -> Iterator[tuple[int, Operation]]:
    """Run through the instructions with each value's text in its place, and yield the operations by offset."""
    values: list[str] = []
    branches: dict[int, list[str]] = {}
    keywords: tuple[str, ...] = ()
    latest = awaited = None
    previous = instructions[0]
    for each in instructions:
        name = each.opname
        if (other := branches.pop(each.offset, None)) is not None:
            ours = other if previous.opname.startswith(_DEAD_ENDS) else values
            pairs = zip(reversed(ours), reversed(other), strict=False)
            values = [one if one == two else UNKNOWN for one, two in pairs][::-1]
        if each.opcode in dis.hasjrel and each.argval > each.offset:
            branches[each.argval] = list(values)
            _apply(branches[each.argval], each, jump=True)
        operation = None
        if name in ("BEFORE_WITH", "BEFORE_ASYNC_WITH"):
            operation = Operation("with", _pop(values, 1)[0])
            values += [UNKNOWN] * (3 if sys.version_info >= (3, 14) else 2)
        elif name in ("CALL", "CALL_KW"):
            if name == "CALL_KW":
                keywords = previous.argval
                _pop(values, 1)
            first, second, *given = _pop(values, (each.arg or 0) + 2)
            labels = [""] * (len(given) - len(keywords)) + [f"{keyword}=" for keyword in keywords]
            operation = Operation("call", first or second, tuple(map(str.__add__, labels, given)))
            text, keywords = f"{operation.text}({', '.join(operation.arguments)})", ()
            values.append(text if len(text) <= _LONGEST_TEXT else UNKNOWN)
            if previous.opname == "PRECALL":  # 3.11 makes some calls from there
                yield previous.offset, operation
        else:
            if name == "KW_NAMES":
                keywords = code.co_consts[each.arg or 0]
            elif name == "GET_AWAITABLE":
                awaited = (latest or Operation("await", UNKNOWN))._replace(is_awaited=True)
            elif name not in _AWAITING or previous.opname == "JUMP_BACKWARD_NO_INTERRUPT":
                awaited = None
            operation = awaited
            _apply(values, each)
        if operation is not None:
            yield each.offset, operation
        latest, previous = operation, each


def _apply(values: list[str], each: dis.Instruction, jump: bool = False) -> None:
    """Do to the texts what an instruction does to the values. The empty text is the NULL beside what is called."""
    name, effect = each.opname, dis.stack_effect(each.opcode, each.arg, jump=jump)
    if name in ("LOAD_FAST_LOAD_FAST", "STORE_FAST_LOAD_FAST"):
        _pop(values, 0 if effect else 1)
        values += each.argval[0 if effect else 1 :]
    elif name.startswith(_NAMES):
        values += [each.argval, ""][:effect][:: 1 if sys.version_info >= (3, 13) else -1]
    elif name in ("LOAD_ATTR", "LOAD_METHOD"):
        values += [f"{_pop(values, 1)[0]}.{each.argval}", ""][: effect + 1]
    elif name == "BINARY_SUBSCR":
        values.append("{}[{}]".format(*_pop(values, 2)))
    elif name in ("LOAD_CONST", "PUSH_NULL"):
        values.append(each.argrepr if len(each.argrepr) <= _LONGEST_TEXT else UNKNOWN)
    elif not name.startswith(_WITHOUT_RESULT):
        replaced = 0 if effect > 0 else 1
        _pop(values, replaced - min(effect, 0))
        values += [UNKNOWN] * max(effect, replaced)
    elif name != "PRECALL":
        _pop(values, -effect)


def _pop(values: list[str], count: int) -> list[str]:
    return [values.pop() if values else UNKNOWN for _ in range(count)][::-1]
