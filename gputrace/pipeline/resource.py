"""What a process says about itself on each span."""

import os
import sys
from collections.abc import Mapping

from gputrace.schema.record import Attributes, AttributeValue
from gputrace.version import VERSION


def detect() -> Attributes:
    """`OTEL_SERVICE_NAME` and `OTEL_RESOURCE_ATTRIBUTES`, as the SDK reads them, and the host."""
    import socket

    wants_detectors = os.environ.get("OTEL_EXPERIMENTAL_RESOURCE_DETECTORS")
    found = _from_environment(bool(wants_detectors))
    attributes = {
        "service.name": f"unknown_service:{os.path.basename(sys.executable or 'python')}",
        "host.name": socket.gethostname(),
        "telemetry.sdk.language": "python",
        "telemetry.sdk.name": "gputrace",
        "telemetry.sdk.version": VERSION,
        **{key: value for key, value in found.items() if value != ""},
    }
    if wants_detectors and "service.instance.id" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        attributes.pop("service.instance.id", None)
    return {str(_valid(key)): _valid(value) for key, value in attributes.items()}


def _from_environment(wants_detectors: bool) -> Mapping[str, object]:
    try:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    except ImportError:  # `gputrace run` lends gputrace, and nothing else, to another environment
        from urllib.parse import unquote

        pairs = [
            pair.split("=", 1) for pair in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "").split(",") if "=" in pair
        ]
        service = os.environ.get("OTEL_SERVICE_NAME")
        return {key.strip(): unquote(value.strip()) for key, value in pairs} | (
            {"service.name": service} if service else {}
        )
    # `Resource.create` starts a pool of threads, which only the optional detectors need.
    return (Resource.create() if wants_detectors else OTELResourceDetector().detect()).attributes


def for_this_process(detected: Attributes) -> Attributes:
    return {"service.instance.id": os.urandom(8).hex(), **detected, "process.pid": os.getpid()}


def _valid(value: object) -> AttributeValue:
    if isinstance(value, bool | int):
        return value
    return str(value).encode("utf-8", "backslashreplace").decode()
