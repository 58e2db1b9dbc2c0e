"""OpenTelemetry's rules for its variables. Other software shares them, so a wrong one never turns tracing off."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias, TypeVar

from gputrace.errors import ConfigError
from gputrace.process import logs
from gputrace.settings.table import Settings

Signal: TypeAlias = Literal["traces", "metrics"]
_Value = TypeVar("_Value")

_BARE = ("otlp", "otlp:", "otlp-grpc", "otlp-grpc:")


class VariableError(ConfigError):
    """A variable that is not gputrace's own leaves one destination with no safe way to send."""


@contextlib.contextmanager
def blame_environment() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise VariableError(str(error)) from None


def read(parse: Callable[[str], _Value], *variables: str) -> _Value | None:
    """Return the first value that parses. A wrong one gets a warning, and counts as not set."""
    for variable in variables:
        if text := os.environ.get(variable, "").strip():
            try:
                return parse(text)
            except ValueError as error:
                logs.warn(variable, f"{variable} is ignored, as {error}")
    return None


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"it must be {' or '.join(choices)}")
        return text.lower()

    return parse


def disabled_by(signal: Signal) -> str | None:
    """Return the assignment that turns off the signal's export over OTLP, if there is one."""
    if read(one_of("true", "false"), "OTEL_SDK_DISABLED") == "true":
        return "OTEL_SDK_DISABLED=true"
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    return f"{variable}=none" if read(str.lower, variable) == "none" else None


def without_disabled(settings: Settings) -> Settings:
    """Drop bare `otlp` and `metrics=otlp` if the variables turn them off. A destination with a URL stays."""
    export = tuple(target for target in settings.export if target not in _BARE or not disabled_by("traces"))
    metrics = None if settings.metrics == "otlp" and disabled_by("metrics") else settings.metrics
    return dataclasses.replace(settings, export=export, metrics=metrics)
