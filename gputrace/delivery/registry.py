"""Find the exporter for a destination."""

import functools
import importlib
import re
from collections.abc import Callable, Sequence
from typing import Any, cast

from gputrace.errors import ConfigError
from gputrace.exporting import Exporter, Outcome
from gputrace.schema.record import Record
from gputrace.settings.otel import VariableError
from gputrace.settings.table import Settings

_GROUP = "gputrace.exporters"

Factory = Callable[[Any, Settings], Exporter[Any]]


class _UnusableExporter(Exporter[None]):
    """The stand-in for a destination that a variable has made unusable. Its tasks are counted as rejected."""

    def __init__(self, name: str, reason: str) -> None:
        self.name, self._reason = name, reason

    def encode(self, records: Sequence[Record]) -> list[None]:
        return [None] * len(records)

    def send(self, items: Sequence[None]) -> Outcome:
        return Outcome(rejected=range(len(items)), reason=self._reason, misconfigured=True)

    def check(self) -> Outcome:
        return self.send([None])


def open_exporter(target: object, settings: Settings) -> Exporter[Any]:
    """Return the exporter for `scheme`, `scheme:address` or an SDK object. It makes no connection yet."""
    if not isinstance(target, str):
        return _factory("sdk")(target, settings)
    scheme, _, address = target.partition(":")
    # With an @ after it, the text before a colon may be a piece of a password.
    factory = _factory(scheme, is_secret="@" in address)
    try:
        exporter = factory(address.strip(), settings)
    except VariableError as error:
        return _UnusableExporter(scheme, str(error).removesuffix("."))
    if not hasattr(exporter, "name"):
        exporter.name = scheme
    return exporter


def open_live_exporter(target: object, settings: Settings) -> Exporter[Any]:
    """Return the exporter for a running program, which cannot write a timeline."""
    if isinstance(target, str) and target.startswith("perfetto:"):
        raise ConfigError("perfetto is written from a recording. Use file:DIR, then gputrace export DIR --to it.")
    exporter = open_exporter(target, settings)
    exporter.live = True
    return exporter


@functools.cache
def _factory(scheme: str, *, is_secret: bool = False) -> Factory:
    if scheme == "file":
        # Every process under `gputrace run` wants this one. Reading the entry points is slow, and a child in another
        # virtual environment does not have them.
        return cast(Factory, importlib.import_module(f"{_GROUP}.file").FileExporter)

    from importlib.metadata import entry_points

    known = {entry.name: entry for entry in entry_points(group=_GROUP)}
    if scheme not in known:
        raise ConfigError(_unknown(scheme, sorted({"file", *known} - {"sdk"}), is_secret))
    try:
        return cast(Factory, known[scheme].load())
    except ImportError as error:
        raise ConfigError(f"the destination {scheme} cannot be loaded: {error}.") from None


def _unknown(scheme: str, known: list[str], is_secret: bool) -> str:
    if scheme in ("http", "https"):
        return f"a URL needs its kind in front, as in otlp:{scheme}://HOST:4318 or elasticsearch:{scheme}://HOST:9200."
    # Text of any other shape may be a piece of a password.
    shown = repr(scheme) if re.fullmatch(r"[\w./~-]{1,200}", scheme) and not is_secret else "that"
    return f"{shown} is not a kind of destination. The kinds are {', '.join(known)}, as in file:traces,otlp."
