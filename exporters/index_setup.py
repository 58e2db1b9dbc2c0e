"""Prepare a cluster for the data streams: their index template, its rollover, and a component for the user's changes.

Elasticsearch and OpenSearch each refuse the other's way to roll over, so the template as it is published has neither.
"""

from collections.abc import Callable
from typing import Any

from .transport.http import Answer

TEMPLATE_NAME = "traces-gputrace"
TEMPLATE_PATH = f"/_index_template/{TEMPLATE_NAME}"
CUSTOM_COMPONENT = f"{TEMPLATE_NAME}@custom"

Put = Callable[[str, dict[str, Any]], Answer]


def install(put: Put, template: dict[str, Any]) -> Answer:
    """Install the template, and return the cluster's answer to that."""
    composed = template | {"composed_of": [CUSTOM_COMPONENT]}
    # An empty lifecycle rolls over and deletes nothing.
    with_lifecycle = {"template": template["template"] | {"lifecycle": {}}}
    answer = put(TEMPLATE_PATH, composed | with_lifecycle | {"ignore_missing_component_templates": [CUSTOM_COMPONENT]})
    if answer.status != 400:
        return answer
    # This is OpenSearch, or an Elasticsearch from before lifecycles. Neither request replaces what is there.
    put(f"/_component_template/{CUSTOM_COMPONENT}?create=true", {"template": {}})
    put(f"/_plugins/_ism/policies/{TEMPLATE_NAME}", _rollover_policy(template["index_patterns"]))
    answer = put(TEMPLATE_PATH, composed)
    return put(TEMPLATE_PATH, template) if answer.status == 400 else answer  # the component could not be made


def map_new_fields(put: Put, template: dict[str, Any]) -> Answer:
    """Give the existing data streams the fields that they lack. A template applies only from the next rollover."""
    pattern = ",".join(template["index_patterns"])
    return put(f"/{pattern}/_mapping", {"properties": template["template"]["mappings"]["properties"]})


def _rollover_policy(index_patterns: list[str]) -> dict[str, Any]:
    rollover = {"rollover": {"min_size": "50gb", "min_index_age": "30d"}}
    return {
        "policy": {
            "description": "Rolls gputrace's data streams over, and deletes nothing",
            "default_state": "hot",
            "states": [{"name": "hot", "actions": [rollover], "transitions": []}],
            "ism_template": [{"index_patterns": index_patterns, "priority": 0}],  # so that any other policy wins
        }
    }
