"""Check what a file says against what a `Record` promises."""

import base64
import hashlib
import math
import re
import sys
from typing import Annotated, Any, get_args

import msgspec

from gputrace.readers.context import NewerFormat, ReadContext
from gputrace.schema.attributes import BY_KEY, Attribute
from gputrace.schema.record import AttributeValue, Kind, Link, Record, Result
from gputrace.version import FORMAT_VERSION, VERSION

LATEST_NS = 2**63 - 1
LONGEST_NS = 2**60  # 36 years, so that a start and its phases add up within 64 bits

Integer = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Instant = Annotated[int, msgspec.Meta(ge=0, le=LATEST_NS)]
Length = Annotated[int, msgspec.Meta(ge=0, le=LONGEST_NS)]
DECODING_ERRORS = (ValueError, OverflowError, RecursionError)

KINDS = frozenset(get_args(Kind)) - {"phase"}
RESULTS = frozenset(get_args(Result))

_UNPREFIXED = {f"user.{key}": key for key in BY_KEY}


def check_version(version: object) -> None:
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", text := str(version)) and float(text) > FORMAT_VERSION:
        raise NewerFormat(
            f"it is in format version {text[:20]}, and gputrace {VERSION} reads up to {FORMAT_VERSION}. "
            "Upgrade gputrace."
        )


def is_hex(text: str) -> bool:
    return not text.encode().translate(None, b"0123456789abcdef")


def hex_id(text: str, digits: int) -> str:
    """An id in lower-case hex, also from upper case and from the base64 of protobuf's own JSON."""
    if len(text) != digits:
        text = base64.b64decode(text, validate=True).hex()
    if len(text) != digits or not is_hex(text := text.lower()):
        raise ValueError("not an id")
    return text


def with_valid_ids(records: list[Record], context: ReadContext) -> list[Record]:
    """The records whose ids are valid. They are checked all at once, since they nearly always are."""
    ids = [record.trace_id + record.span_id for record in records if len(record.span_id) == 16]
    if len(ids) == len(records) and set(map(len, ids)) <= {48} and is_hex("".join(ids)):
        return records
    valid = []
    for record in records:
        try:
            record.trace_id, record.span_id = hex_id(record.trace_id, 32), hex_id(record.span_id, 16)
        except ValueError:
            context.skip()
        else:
            valid.append(record)
    return valid


def derive_ids(*parts: object) -> tuple[str, str]:
    """A trace id and a span id for an imported record, which a second import gives again."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=24).hexdigest()
    return digest[:32], digest[32:]


def link(trace_id: str, span_id: str, relation: Any) -> Link | None:
    """A link with checked ids, or None for one that other instrumentation added."""
    if relation not in ("batch", "member", "after"):
        return None
    return Link(hex_id(trace_id, 32), hex_id(span_id, 16), sys.intern(relation))  # type: ignore[arg-type]


def is_amount(attribute: Attribute) -> bool:
    """Whether the attribute is an amount, which cannot be negative."""
    return attribute.field.endswith(("_ns", "weight", "dropped"))


def field_value(attribute: Attribute, value: object) -> object:
    """The value as its field's type: tools that pass JSON on turn 1.0 into 1, and numbers into text."""
    if value is None:
        return None
    if not isinstance(value, str | int | float):
        raise ValueError(attribute.key)
    if attribute.type is str:
        return sys.intern(str(value))
    if attribute.type is bool:
        return value in (True, "true", "True")
    number = attribute.type(value)
    lowest, highest = (0, LONGEST_NS) if is_amount(attribute) else (-(2**63), LATEST_NS)
    if not lowest <= number <= highest:  # type: ignore[operator]
        raise ValueError(attribute.key)
    return number


def user_key(key: str) -> str:
    """The user's own name for an attribute, which a span prefixes if it is also one of ours."""
    return _UNPREFIXED.get(key) or sys.intern(key)


def attribute_value(value: object) -> AttributeValue:
    """The value of a user's attribute. What OpenTelemetry's attributes cannot hold becomes its JSON text."""
    if _is_scalar(value):
        return value  # type: ignore[return-value]
    if isinstance(value, list | tuple) and all(map(_is_scalar, value)):
        kinds = set(map(type, value))
        if len(kinds) < 2:
            return tuple(value)
        if kinds == {int, float}:
            return tuple(map(float, value))
    return str(value) if isinstance(value, float) else msgspec.json.encode(value).decode()


def _is_scalar(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, str) or (isinstance(value, int) and -(2**63) <= value <= LATEST_NS)
