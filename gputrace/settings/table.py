"""The settings table. Each field is a keyword of `configure()`, a `GPUTRACE_*` variable, a flag and a row of docs."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from gputrace.errors import ConfigError
from gputrace.settings import units

_PATH_SCHEMES = ("file", "ndjson", "perfetto")
_URL_SCHEMES = ("otlp", "otlp-grpc", "elasticsearch")
# What a second destination looks like inside the address of the first, after anything but a comma.
_SECOND_KIND = rf"[^\w/.@=-](?:{'|'.join(_PATH_SCHEMES + _URL_SCHEMES)}):|[\s;|&]otlp(?:-grpc)?(?=$|[;|])"
_SECOND_ACCOUNT = r"[\s;|&,][a-z][\w-]*:\S*@"
_OFF = ("off", "none", "false", "")
# The names of the rows of `integrations.table`, which a setting must be checked without importing.
INTEGRATION_NAMES = (
    *("asgi", "bentoml", "celery", "compile", "cupy", "dask", "futures", "gc", "litserve", "multiprocessing"),
    *("onnxruntime", "pytorch", "queues", "sentence_transformers", "transformers", "vllm", "wsgi"),
)


def _destinations(value: object) -> tuple[object, ...]:
    """Parse `export` into strings of the form `scheme` or `scheme:address`, and SDK objects."""
    if isinstance(value, list | tuple):
        found = [target for item in value for target in _destinations(item)]
        return tuple(target for at, target in enumerate(found) if target not in found[:at])
    if isinstance(value, str):
        # A comma inside a path or a password does not start a destination.
        parts = [part.strip() for part in re.split(r",(?=\s*(?:[a-z][\w-]*:|(?:otlp[\w-]*)?\s*(?:,|$)))", value)]
        return tuple(dict.fromkeys(_destination(part) for part in parts if part.lower() not in _OFF))
    if hasattr(value, "export") or hasattr(value, "on_end"):
        return (value,)
    if value is None:
        return ()
    raise ValueError("a destination is text such as file:DIR, or an SDK SpanExporter or SpanProcessor")


def _destination(text: str) -> str:
    scheme, _, address = text.partition(":")
    if _holds_another(scheme, address.strip()):
        raise ValueError(f"{scheme} seems to be followed by another destination. Separate them with a comma")
    if scheme not in _PATH_SCHEMES:
        return text
    if not address.strip():
        raise ValueError(f"{scheme} needs a path, as in {scheme}:traces")
    return f"{scheme}:{units.path(address)}"


def _holds_another(scheme: str, address: str) -> bool:
    if scheme not in _PATH_SCHEMES:
        return scheme in _URL_SCHEMES and bool(re.search(_SECOND_KIND, address, re.IGNORECASE))
    # A directory that exists may have any name, as the working directory may.
    suspects = re.finditer(rf"(?:{_SECOND_KIND}|{_SECOND_ACCOUNT})[^/]*", address, re.IGNORECASE)
    return "://" in address or any(not os.path.isdir(units.path(address[: found.end()])) for found in suspects)


def _rates(value: object) -> dict[str, float]:
    if isinstance(value, str) and "=" in value:
        pairs = [part.rpartition("=") for part in value.split(",") if part.strip()]
        value = {model.strip() or "*": rate for model, _, rate in pairs}
    if isinstance(value, Mapping):
        return {"*": 1.0} | {str(model): units.share(rate) for model, rate in value.items()}
    return {"*": units.share(value)}


def _slowness(value: object) -> float | str:
    match = re.fullmatch(r"p(\d\d?(?:\.\d+)?)", str(value).strip().lower())
    if match and float(match[1]) > 0:
        return match[0]
    try:
        return units.duration(value)
    except ValueError:
        raise ValueError("it must be a duration such as 50ms, a percentile such as p99, or off") from None


def _integrations(value: object) -> tuple[str, ...]:
    parts = value if isinstance(value, list | tuple | set | frozenset) else str(value).split(",")
    names = {str(part).strip().lower().replace("-", "_") for part in parts} - {""}
    if len(names) == 1 and not names.isdisjoint(_OFF):
        return ()
    if not names <= {"auto", *INTEGRATION_NAMES}:
        raise ValueError(f"it must be off, auto, or a list from: {', '.join(INTEGRATION_NAMES)}")
    return tuple(sorted(names))


def _gpu_timing(value: object) -> str:
    if (choice := str(value).strip().lower()) in ("all", "sampled", "off"):
        return choice
    raise ValueError("it must be all, sampled or off")


def _parent_sampling(value: object) -> str:
    if (choice := str(value).strip().lower()) in ("follow", "ignore"):
        return choice
    raise ValueError("it must be follow or ignore")


def _metrics(value: object) -> str:
    text = str(value).strip()
    match = re.fullmatch(r"otlp|prometheus:(?:\S+:)?(\d{1,5})", text)
    if not match or not 0 < int(match[1] or 1) < 65536:
        raise ValueError("it must be otlp, prometheus:PORT or prometheus:HOST:PORT")
    return text


def _device_metrics(value: object) -> str:
    if str(value).strip().lower() in ("auto", "on", "true"):
        return "auto"
    raise ValueError("it must be auto or off")


def _optional(parse: Callable[[object], object], off: tuple[str, ...] = _OFF) -> Callable[[object], object]:
    return lambda value: None if str(value).strip().lower() in off else parse(value)


def _setting(parse: Callable[[object], object], default: str, meaning: str, *, secret: bool = False) -> Any:
    metadata = {"parse": parse, "default": default, "meaning": meaning, "secret": secret}
    return field(default_factory=lambda: parse(default), metadata=metadata, repr=not secret)


@dataclass(frozen=True, slots=True)
class Settings:
    """The parsed settings: durations in seconds, sizes in bytes, paths absolute. Parsing one again changes nothing."""

    export: tuple[object, ...] = _setting(
        _destinations, "none", "Destinations: a list, or comma-separated", secret=True
    )
    instrument: tuple[str, ...] = _setting(
        _integrations, "off", "Libraries to trace: auto, as under gputrace run, or a list such as asgi,pytorch"
    )
    sample_rate: Mapping[str, float] = _setting(
        _rates, "1", "Share of traces exported: 0.01, 1% or 1/100; or per model, as resnet=1%,*=1"
    )
    keep_errors: bool = _setting(units.boolean, "true", "Export failed tasks that sampling would skip")
    keep_slow: float | str | None = _setting(
        _optional(_slowness), "off", "50ms or p99: export slow tasks, their batch and what they waited behind"
    )
    parent_sampling: str = _setting(
        _parent_sampling, "follow", "follow or ignore: whether a foreign parent that is not sampled hides its tasks"
    )
    gpu_timing: str = _setting(_gpu_timing, "all", "Which tasks get device times: all, sampled or off")
    stall_after: float | None = _setting(
        _optional(units.positive_duration), "20ms", "When the watchdog starts to look at an open request or group"
    )
    stuck_after: float | None = _setting(
        _optional(units.positive_duration), "5s", "When open work that makes no progress is reported, with its stack"
    )
    phase_spans: bool | None = _setting(
        _optional(units.boolean, ("auto", "none")), "auto", "Child spans for the phases; auto is on for OTLP and SDK"
    )
    flush_interval: float = _setting(units.positive_duration, "1s", "The longest a finished task stays in memory")
    buffer_size: int = _setting(units.count, "250000", "Records held in memory; more are dropped and counted")
    max_file_size: int = _setting(units.byte_size, "64MB", "A file is closed at this size")
    max_file_age: float = _setting(units.positive_duration, "10s", "An ndjson file is closed at this age")
    max_disk: int | None = _setting(
        _optional(units.byte_size), "1GB", "Cap on a recording's directory, and on a spool; the oldest files go first"
    )
    spool_dir: str | None = _setting(
        _optional(units.path), "none", "Holds what a network destination has not accepted, across restarts"
    )
    exit_timeout: float = _setting(
        units.duration, "2s", "How long exit waits for the device, the network or a hung disk"
    )
    flush_on_sigterm: bool = _setting(units.boolean, "true", "Deliver what is finished before SIGTERM ends the process")
    stats_interval: float | None = _setting(
        _optional(units.positive_duration, (*_OFF, "0")), "off", "How often to log the two status lines"
    )
    metrics: str | None = _setting(_optional(_metrics), "off", "otlp, prometheus:PORT or prometheus:HOST:PORT")
    device_metrics: str | None = _setting(
        _optional(_device_metrics), "auto", "auto or off: read the health of each GPU in use, once a second"
    )
    capacity: int | None = _setting(
        _optional(units.count), "off", "Devices or workers requested, for the efficiency in the status lines"
    )
    settings_file: str | None = _setting(_optional(units.path), "none", "A TOML file, read again when it changes")
    elasticsearch_api_key: str | None = _setting(
        _optional(str), "none", "An Elasticsearch API key, in its encoded form", secret=True
    )
    elasticsearch_ca_file: str | None = _setting(
        _optional(units.path), "none", "The certificate authority that signed Elasticsearch's certificate"
    )
    # These two are not settings: `sources.resolve` reads them from `OTEL_TRACES_SAMPLER`.
    parent_rate: float = 1.0  # at which foreign parents are taken to be sampled
    parent_applies_rate: bool = False  # `sample_rate` comes from that variable too

    @property
    def payload_limit(self) -> int:
        """The bytes of attributes and errors that the buffer, and each backlog, may hold."""
        return max(64_000_000, 256 * self.buffer_size)


class Setting(NamedTuple):
    """One row of the table."""

    name: str
    parse: Callable[[object], object]
    default: str
    meaning: str
    secret: bool  # its value may hold credentials, so no message repeats it

    @property
    def variable(self) -> str:
        return f"GPUTRACE_{self.name.upper()}"

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


TABLE = {row.name: Setting(row.name, **row.metadata) for row in fields(Settings) if row.metadata}


def parse(values: Mapping[str, object]) -> dict[str, Any]:
    """Check and convert settings given by name, for `Settings(**...)`."""
    parsed = {}
    for name, value in values.items():
        if name not in TABLE:
            close = difflib.get_close_matches(name, TABLE, n=1)
            cure = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(TABLE)}."
            raise ConfigError(f"{name!r} is not a setting. {cure}")
        try:
            parsed[name] = TABLE[name].parse(value)
        except ValueError as error:
            shown = "wrong:" if TABLE[name].secret or re.search("@|://", repr(value)) else f"{value!r}, but"
            raise ConfigError(f"{name} is {shown} {error}.") from None
    return parsed
