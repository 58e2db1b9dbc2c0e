"""Where settings come from, a parent process among them, and which source wins."""

import json
import os
import sys
from collections.abc import Callable, Container, Mapping
from typing import Any

from gputrace.errors import ConfigError
from gputrace.process.logs import warn
from gputrace.process.service import Service
from gputrace.settings import otel, units
from gputrace.settings.run_plan import Plan
from gputrace.settings.table import TABLE, Settings, parse

# How `gputrace run` and `configure()` reach other processes. The last two hold JSON objects of settings.
RUN_DIRECTORIES = "GPUTRACE_RUN_DIRECTORIES"  # a JSON list: a `run` inside a `run` adds its own
RUN_FLAGS = "GPUTRACE_RUN_FLAGS"
INHERITED = "GPUTRACE_INHERITED"

_LARGEST_FILE = 1 << 20
_POLL_S = 0.1
_SAMPLERS_WITHOUT_RATE = ("", "always_on", "jaeger_remote", "xray")


def disabled() -> bool:
    return os.environ.get("GPUTRACE_DISABLED", "").strip().lower() in ("1", "true", "yes", "on")


def from_environment(unless: Container[str] = ()) -> dict[str, Any]:
    """Read the `GPUTRACE_*` variables, except for the settings in `unless`."""
    values: dict[str, Any] = {}
    for name, row in TABLE.items():
        if name not in unless and (text := os.environ.get(row.variable, "").strip()):
            try:
                values |= parse({name: text})
            except ConfigError as error:
                raise ConfigError(f"{row.variable}: {error}") from None
    return values


def _from_otel_sampler(sets_rate: bool) -> dict[str, Any]:
    """Read `OTEL_TRACES_SAMPLER` and its argument. As the specification says, a wrong one is logged and ignored."""
    name = os.environ.get("OTEL_TRACES_SAMPLER", "").strip().lower()
    sampler = name.removeprefix("parentbased_")
    if sampler not in ("always_off", "traceidratio"):
        if sampler not in _SAMPLERS_WITHOUT_RATE:
            warn(("sampler", name), f"OTEL_TRACES_SAMPLER is {name!r}, which gputrace does not know; it is ignored")
        return {}
    text = "0" if sampler == "always_off" else os.environ.get("OTEL_TRACES_SAMPLER_ARG", "").strip() or "1"
    try:
        rate = units.share(text)
    except ValueError:
        warn(("sampler", text), f"OTEL_TRACES_SAMPLER_ARG is {text!r}, not a number from 0 to 1; it is ignored")
        return {}
    values: dict[str, Any] = {"sample_rate": {"*": rate}}
    # The SDK cannot read 10% or 1/10. At 0, a sampled parent was sampled elsewhere, and counts only if parent-based.
    if "%" in text or "/" in text or (not rate and name == sampler):
        return values
    return values | {"parent_rate": rate or 1.0, "parent_applies_rate": sets_rate}


def _json_variable(name: str, kind: type) -> Any:
    try:
        value = json.loads(os.environ[name]) if os.environ.get(name) else kind()
    except ValueError:
        value = None
    if not isinstance(value, kind):
        raise ConfigError(f"{name} is set by gputrace for its child processes, and was altered. Unset it.")
    return value


def run_directories() -> list[str]:
    return [units.path(directory) for directory in _json_variable(RUN_DIRECTORIES, list)]


def run_flags() -> dict[str, Any]:
    return parse(_json_variable(RUN_FLAGS, dict))


def inherited() -> dict[str, Any]:
    """Return the keywords that a parent process gave to `configure()`."""
    return parse(_json_variable(INHERITED, dict))


def to_json(values: Mapping[str, Any]) -> str:
    """Serialise parsed settings for a child process. SDK objects cannot follow it there."""
    portable = dict(values)
    if "export" in portable:
        portable["export"] = [target for target in portable["export"] if isinstance(target, str)]
    return json.dumps(portable)


def publish(keywords: str | None) -> None:
    """Make future children inherit `keywords`, which is JSON, or `None` once tracing is shut down."""
    if keywords is None:
        os.environ.pop(INHERITED, None)
    else:
        os.environ[INHERITED] = keywords
    # A fork server keeps the environment that it started with, but each `Process` is sent a copy of this table.
    if (module := sys.modules.get("multiprocessing.process")) is not None:
        module.current_process()._config["gputrace"] = _ParentKeywords()


class _ParentKeywords:
    """An object whose unpickling in a child applies the keywords that the parent had when it was pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _follow_parent, (os.environ.get(INHERITED),)


def _follow_parent(keywords: str | None) -> _ParentKeywords:
    if keywords != os.environ.get(INHERITED):
        control = sys.modules["gputrace.control"]
        control.shutdown()
        publish(keywords)
        control.start_from_environment()
    return _ParentKeywords()


def from_file(path: str) -> dict[str, Any]:
    """Read the settings in a TOML file, at its top level or under `[gputrace]`."""
    import tomllib

    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError("it is larger than 1 MiB")
        try:
            text = data.decode(json.detect_encoding(data))
        except UnicodeDecodeError:  # as older Windows editors save it
            text = data.decode("cp1252")
        table = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
        if isinstance(table.get("gputrace"), dict):
            table = table.pop("gputrace") | table
        if "settings_file" in table:
            raise ValueError("it cannot name another settings_file")
        return parse({name.replace("-", "_"): value for name, value in table.items()})
    except FileNotFoundError:  # it may be written later
        return {}
    except OSError as error:
        raise ConfigError(f"settings_file {path}: {error.strerror}.") from None
    except RecursionError:
        raise ConfigError(f"settings_file {path}: it is nested too deeply.") from None
    except ValueError as error:
        raise ConfigError(f"settings_file {path}: {error}") from None


class FileWatcher(Service):
    """The service that notices edits to the settings file. One must last two polls: a file is empty while saved."""

    def __init__(self, path: str, changed: Callable[[], object]) -> None:
        super().__init__()
        self.path, self._changed = path, changed
        self._previous: object = None
        self._applied: object = None  # so the file is read once more, in case it changed before we first looked
        self.start()

    def tick(self) -> float:
        try:
            status = os.stat(self.path)
            current: object = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError:
            current = "missing"
        previous, self._previous = self._previous, current
        if current == previous != self._applied:
            self._applied = current
            self._changed()
        return _POLL_S


def resolve(
    configured: Mapping[str, Any],
    flags: Mapping[str, Any] | None = None,
    read_file: Callable[[str], Mapping[str, Any]] = from_file,
) -> Settings:
    """Return the settings in force, given the parsed keywords of `configure()` and the parsed flags of a command."""
    plan = Plan.from_environment()
    no_auto: dict[str, Any] = {} if plan.auto else {"instrument": ()}
    values = dict(configured) | no_auto | run_flags() | dict(flags or {})
    values = from_environment(unless=values) | values
    if values.get("settings_file"):
        values |= read_file(values["settings_file"])
    recordings = [f"file:{directory}" for directory in run_directories()]
    values["export"] = (*values.get("export", ()), *(r for r in recordings if r not in values.get("export", ())))
    if recordings and len(values["export"]) == len(recordings):  # no backend holds the rest of the trace
        values.setdefault("parent_sampling", "ignore")
    plugged_in = ("vllm",) if "_gputrace_vllm" in sys.modules else ()
    values.setdefault("instrument", ("auto",) if recordings else plugged_in)
    if plan.cupy_kernels:
        values["instrument"] += ("cupy",)
    return otel.without_disabled(Settings(**_from_otel_sampler(sets_rate="sample_rate" not in values) | values))
