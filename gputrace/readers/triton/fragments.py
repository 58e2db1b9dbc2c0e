"""Split a Triton trace file into fragments. It is often not JSON: it may end anywhere, and Triton escapes nothing."""

import enum
import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from gputrace.readers.json_scanner import Malformed, OverLimit, Scanner, valid_text

_LONGEST_ID = 1 << 16  # characters in a request id that is not valid JSON

_START = r'\{"id":\d+,"(?:timestamps|model_name|activity)"'
_STAMP = r'"timestamps":\[\{"name":"[^"\\]*","ns":\d{1,18}\}\]\}'
# As Triton writes them: one id's run of stamps, or its model. A request id runs to the end of its fragment.
_AS_WRITTEN = re.compile(
    rf',?\{{"id":(\d{{1,19}}),(?:({_STAMP}(?:,\{{"id":\1,{_STAMP})*+)'
    r'|"model_name":"([^"]*)","model_version":(-?\d{1,19})'
    rf'(?:,"request_id":"((?:(?!,\s*{_START}).){{0,{_LONGEST_ID}}}?)")?(?:,"parent_id":(\d{{1,19}}))?\}}'
    rf"(?=\s*(?:,\s*{_START}|\]\s*\[|\]?\s*\Z)))",
    re.DOTALL | re.ASCII,
)
_NAME_AND_TIME = re.compile(r'"name":"([^"]*)","ns":(\d+)')
_TENSOR_START = re.compile(
    r'\{\s*"id":\s*\d+,\s*"activity":\s*"\w+",\s*"tensor":\s*\{\s*"name":\s*"[^"]*",\s*"data":\s*"'
)
_TENSOR_END = re.compile(r'"(?:dtype|shape)":\s*"[\w,-]{0,999}"\s*\}\s*\}')
_ESCAPES = re.compile(r"(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+")
_CONTENT = re.compile(r"[^\s,\ufeff]")
_ANY_START = re.compile(r'\{\s*"(?:id"\s*:\s*\d+\s*,|(?:model_name|timestamps)"\s*:)|\](?=\s*\[\s*\{)')


class Fragment(NamedTuple):
    """One JSON object of a trace file: some of a request's timestamps, or its model."""

    number: int | None  # Triton's id, which 1.x may leave out
    stamps: Sequence[tuple[str, str | int]] = ()
    model: str | None = None
    version: str | None = None
    request_id: str | None = None
    parent: int | None = None


class Sign(enum.Enum):
    """What a trace file holds between fragments."""

    OPEN = enum.auto()
    CLOSE = enum.auto()
    TENSOR = enum.auto()
    DAMAGE = enum.auto()


def fragments(scanner: Scanner) -> Iterator[Fragment | Sign]:
    """Yield the fragments and signs. Raises `OverLimit` at JSON that is too long or too deep to be a fragment."""
    while True:
        scanner.fill(2 * _LONGEST_ID)
        if match := _AS_WRITTEN.match(scanner.text, scanner.at):
            scanner.at = match.end()
            number, stamps, model, version, request_id, parent = match.groups()
            if stamps:
                yield Fragment(int(number), _NAME_AND_TIME.findall(stamps))
            else:
                model, request_id = _unescaped(model), request_id and _unescaped(request_id)
                yield Fragment(int(number), (), model, version, request_id, int(parent) if parent else None)
            continue
        before = scanner.position
        if not (content := scanner.find(_CONTENT)):
            return
        if scanner.position > before:
            continue
        if content[0] in "[]":
            scanner.at += 1
            yield Sign.OPEN if content[0] == "[" else Sign.CLOSE
        elif tensor := _TENSOR_START.match(scanner.text, scanner.at):
            # The data is the user's, and may look like fragments: nothing in it is read.
            scanner.at = tensor.end()
            if end := scanner.find(_TENSOR_END):
                scanner.at = end.end()
            yield Sign.TENSOR if end else Sign.DAMAGE
        else:
            yield _as_json(scanner)


def _unescaped(text: str) -> str:
    """Decode the escapes of non-ASCII text. Triton writes none, but a tool that saves its file again may."""
    return _ESCAPES.sub(lambda match: valid_text(json.loads(f'"{match[0]}"')), text) if "\\u" in text else text


def _as_json(scanner: Scanner) -> Fragment | Sign:
    """Parse a fragment as JSON: one that another tool saved, or the 1.x form, a whole request in one object."""
    before = scanner.position
    try:
        if scanner.text[scanner.at] != "{":
            raise Malformed
        return _checked(scanner.value()[0])
    except OverLimit:
        raise
    except (ValueError, TypeError, KeyError):
        scanner.at += scanner.position == before
        scanner.find(_ANY_START)
        return Sign.DAMAGE


def _checked(value: dict[str, Any]) -> Fragment | Sign:
    if "activity" in value:
        return Sign.TENSOR
    stamps = [(valid_text(str.strip(stamp["name"])), _number(stamp["ns"])) for stamp in value.get("timestamps", ())]
    number, parent = (None if value.get(key) is None else _number(value[key]) for key in ("id", "parent_id"))
    model, version, request_id = (_label(value.get(key)) for key in ("model_name", "model_version", "request_id"))
    if model is None and (number is None or "timestamps" not in value):
        raise Malformed
    return Fragment(number, stamps, model, version, request_id, parent)


def _number(value: Any) -> int:
    if isinstance(value, str):
        value = int(value.removesuffix(".0"))
    if not 0 <= value < 2**62:
        raise Malformed
    return int(value)


def _label(value: object) -> str | None:
    if isinstance(value, int | Decimal):
        return str(value).removesuffix(".0")
    return valid_text(value) if isinstance(value, str) else None
