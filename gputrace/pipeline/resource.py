"""What a process says about itself on each span."""

import os
import sys

from gputrace.record import Attributes, AttributeValue
from gputrace.version import VERSION


def detect() -> Attributes:
    """`OTEL_SERVICE_NAME` and `OTEL_RESOURCE_ATTRIBUTES`, as the SDK reads them, and the host."""
    import socket

    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    # `Resource.create` starts a pool of threads, which only the optional detectors need.
    wants_detectors = os.environ.get("OTEL_EXPERIMENTAL_RESOURCE_DETECTORS")
    found = (Resource.create() if wants_detectors else OTELResourceDetector().detect()).attributes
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


def for_this_process(detected: Attributes) -> Attributes:
    return {"service.instance.id": os.urandom(8).hex(), **detected, "process.pid": os.getpid()}


def _valid(value: object) -> AttributeValue:
    if isinstance(value, bool | int):
        return value
    return str(value).encode("utf-8", "backslashreplace").decode()
