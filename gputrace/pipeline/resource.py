"""The resource attributes, which describe the process on each of its spans."""

import contextlib
import os
import sys
from urllib.parse import unquote

from gputrace.probes import stacks
from gputrace.process.logs import warn
from gputrace.schema.attributes import RANK_KEY
from gputrace.schema.record import Attributes, AttributeValue
from gputrace.version import VERSION

_RANK_VARIABLES = (
    *(("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")),
    *(("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS")),
)


def detect() -> Attributes:
    """Return the attributes of the host, of the SDK's optional detectors and of the `OTEL_*` variables."""
    import socket

    found: dict[str, object] = {}
    if os.environ.get("OTEL_EXPERIMENTAL_RESOURCE_DETECTORS"):
        with contextlib.suppress(ImportError):  # `gputrace run` lends gputrace alone to another environment
            from opentelemetry.sdk.resources import Resource

            found = {key: value for key, value in Resource.create().attributes.items() if key != "service.instance.id"}
    attributes = {
        "service.name": f"unknown_service:{os.path.basename(sys.executable or 'python')}",
        "host.name": socket.gethostname(),
        "telemetry.sdk.language": "python",
        "telemetry.sdk.name": "gputrace",
        "telemetry.sdk.version": VERSION,
        **({"gputrace.watchdog": why} if (why := stacks.why_unavailable()) else {}),
        **({} if (rank := _launchers_rank()) is None else {RANK_KEY: rank}),
        **{key: value for key, value in (found | from_variables()).items() if value != ""},
    }
    return {str(_valid(key)): _valid(value) for key, value in attributes.items()}


def _launchers_rank() -> int | None:
    """The rank in a job of several. A launcher's own comes before that of Slurm, which may have started it."""
    for rank, size in _RANK_VARIABLES:
        if (text := os.environ.get(rank, "")).isdecimal() and len(text) < 10 and os.environ.get(size, "1") != "1":
            return int(text)
    return None


def from_variables() -> dict[str, str]:
    """Parse `OTEL_RESOURCE_ATTRIBUTES` and `OTEL_SERVICE_NAME` as the SDK does, which may not be installed."""
    found = {}
    for pair in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "").split(","):
        key, equals, value = (part.strip() for part in pair.partition("="))
        if key and equals:
            found[key] = unquote(value)
        elif pair.strip():
            warn(("resource", pair), f"OTEL_RESOURCE_ATTRIBUTES: {pair!r} is ignored, as it is not KEY=VALUE")
    if service := os.environ.get("OTEL_SERVICE_NAME"):
        found["service.name"] = service
    return found


def for_this_process(detected: Attributes) -> Attributes:
    return {"service.instance.id": os.urandom(8).hex(), **detected, "process.pid": os.getpid()}


def _valid(value: object) -> AttributeValue:
    if isinstance(value, bool | int):
        return value
    return str(value).encode("utf-8", "backslashreplace").decode()
