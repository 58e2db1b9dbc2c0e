"""What the front end tells the engine core, inside vLLM's own messages. An engine core that is untraced ignores it."""

import json
from collections.abc import Mapping
from typing import Any

from gputrace.integrations import api

_PARENT = "gputrace-parent"  # among a request's trace headers, of which vLLM reads only W3C's
_STOPPED = "\0gputrace-stopped:"  # before an id in an abort: vLLM skips the ids that it does not know


def with_parent(headers: Mapping[str, str] | None, parent: tuple[Any, ...]) -> dict[str, str]:
    return {**(headers or {}), _PARENT: json.dumps(parent)}


def take_parent(headers: Mapping[str, str] | None) -> tuple[object, Mapping[str, str] | None]:
    """A request's parent, and its headers as they would be untraced. vLLM sends those back with every token."""
    if not headers or _PARENT not in headers:
        return api.parent_in(headers), headers
    others = dict(headers)
    try:
        return api.parent_from(json.loads(others.pop(_PARENT))), others or None
    except (TypeError, ValueError):
        return None, others or None


def with_stopped(request_ids: list[str], stopped: list[str]) -> list[str]:
    """The ids of an abort, of which `stopped` have reached a stop string. The front end ends those by aborting them."""
    return [*request_ids, *[_STOPPED + request_id for request_id in stopped]]


def stopped_among(request_ids: object) -> set[str]:
    if not isinstance(request_ids, list | tuple):  # an iterator would be used up
        return set()
    return {each.removeprefix(_STOPPED) for each in request_ids if type(each) is str and each.startswith(_STOPPED)}
