"""Find the exporter for a destination."""

import functools
import importlib
import re
from collections.abc import Callable
from typing import Any, cast

from gputrace.errors import ConfigError
from gputrace.exporting import Exporter
from gputrace.settings.table import Settings

_GROUP = "gputrace.exporters"

Factory = Callable[[Any, Settings], Exporter[Any]]


def open_exporter(target: object, settings: Settings) -> Exporter[Any]:
    """Return the exporter for `scheme`, `scheme:address` or an SDK object. It makes no connection yet."""
    if not isinstance(target, str):
        return _factory("sdk")(target, settings)
    scheme, _, address = target.partition(":")
    return _factory(scheme)(address.strip(), settings)


def open_live_exporter(target: object, settings: Settings) -> Exporter[Any]:
    """Return the exporter for a running program, which cannot write a timeline."""
    if isinstance(target, str) and target.startswith("perfetto:"):
        raise ConfigError("perfetto is written from a recording. Use file:DIR, then gputrace export DIR --to it.")
    return open_exporter(target, settings)


@functools.cache
def _factory(scheme: str) -> Factory:
    if scheme == "file":
        # Every process under `gputrace run` wants this one. Reading the entry points is slow, and a child in another
        # virtual environment does not have them.
        return cast(Factory, importlib.import_module(f"{_GROUP}.file").FileExporter)

    from importlib.metadata import entry_points

    known = {entry.name: entry for entry in entry_points(group=_GROUP)}
    if scheme not in known:
        raise ConfigError(_unknown(scheme, sorted({"file", *known} - {"sdk"})))
    try:
        return cast(Factory, known[scheme].load())
    except ImportError as error:
        raise ConfigError(f"the destination {scheme} cannot be loaded: {error}.") from None


def _unknown(scheme: str, known: list[str]) -> str:
    if scheme in ("http", "https"):
        return f"a URL needs its kind in front, as in otlp:{scheme}://HOST:4318 or elasticsearch:{scheme}://HOST:9200."
    # Text of any other shape may be a piece of a password.
    shown = repr(scheme) if re.fullmatch(r"[\w./~-]{1,200}", scheme) else "that"
    return f"{shown} is not a kind of destination. The kinds are {', '.join(known)}, as in file:traces."
