"""Read an event that is not JSON: the profiler does not escape every name, and leaves some values empty."""

import re
from typing import Any

from gputrace.readers.json_scanner import Scanner

NEXT_EVENT = r'\{\s*"(?:ph|name|cat|args)"\s*:\s*(?:"[^"]*"\s*,\s*"(?:ph|cat|name|id|pid)"|\{)'

_LONGEST = 1 << 16
_END = re.compile(rf'(\}})\s*(?:,\s*(?={NEXT_EVENT})|\]\s*(?:,\s*"\w+"\s*:|\}}|\Z))|{NEXT_EVENT}')
_FIELDS = ("ph", "cat", "pid", "tid", "ts", "dur")
_ARGUMENTS = ("device", "stream", "correlation", "bytes", "Process Group Name", "Process Group Ranks")
_VALUE = re.compile(rf'"({"|".join(_FIELDS + _ARGUMENTS)})"\s*:\s*(?:"([^"]*)"|(-?[0-9.]+))(?=\s*[,}}])')
_NAME = re.compile(r'"name"\s*:\s*"')
_NAME_END = re.compile(rf'"\s*,\s*"(?:{"|".join(_FIELDS)}|args)"\s*:')


def salvage(scanner: Scanner) -> dict[str, Any] | None:
    """Take the fields that we use from the event at the cursor, if it is whole and has each of its own just once."""
    if not (end := _END.search(scanner.text, scanner.at + 1, scanner.at + _LONGEST)):
        scanner.fill(_LONGEST)
        end = _END.search(scanner.text, scanner.at + 1, scanner.at + _LONGEST)
    if not (end and end[1]):
        return None
    text = scanner.text[scanner.at : end.end(1)]
    if not ((name := _NAME.search(text)) and (name_end := _NAME_END.search(text, name.end()))):
        return None
    found = _VALUE.findall(text[: name.start()] + text[name_end.start() + 1 :])
    if sorted(key for key, _, _ in found if key in _FIELDS) != sorted(_FIELDS):
        return None
    values = {key: quoted or number for key, quoted, number in found}
    scanner.at = end.end(1)
    return values | {"name": text[name.end() : name_end.start()], "args": values}
