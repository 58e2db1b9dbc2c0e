"""What the hooks on transformers' `generate` and on its continuous batching have in common."""

import functools
import os
import re
from typing import Any

from gputrace.integrations import api

Args = tuple[Any, ...]
Keywords = dict[str, Any]


def observe(hooks: api.Hooks, owner: type, name: str, before: api.Before) -> None:
    api.keep_observers_out_of_dynamo()
    hooks.patch(owner, name, lambda method: api.observed(method, before, hooks.stand_down_for))


def labels_of(model: Any) -> tuple[str, dict[str, object]]:
    """The label `model`, and OpenTelemetry's attributes for a generation."""
    name = _name_on_hub(str(vars(model).get("name_or_path") or "")) or type(model).__name__
    return name.rpartition("/")[2], {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.provider.name": "transformers",
        "gen_ai.request.model": name,
    }


@functools.lru_cache(256)
def _name_on_hub(path: str) -> str | None:
    is_repository = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", path) and not os.path.exists(path)
    return path if is_repository else api.hub_name(path)
