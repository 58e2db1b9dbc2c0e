"""Make each exec an NVTX range while a profiler is attached."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import Any

from gputrace.core import observers
from gputrace.core.sites import Label
from gputrace.core.span import Span
from gputrace.process import logs
from gputrace.process.import_hooks import when_imported
from gputrace.schema.causes import task_name
from gputrace.schema.nvtx import DOMAIN, SUSPENDING, to_payload
from gputrace.schema.record import OTHER

_MOST_NAMES = 1024  # NVTX keeps each for ever
_RANGE = "nvtx_range"  # in the span's own dictionary, so that one that never ends leaves nothing behind here


class _NvtxObserver(observers.Observer):
    """Starts and ends ranges. Push and pop would not do: a call may return a generator, and end on another thread."""

    def __init__(self) -> None:
        self.domain: Any = None
        self.must_import = False
        self._names: dict[tuple[Label, bool], str] = {}

    def on_start(self, span: Span, stream: object, in_coroutine: bool) -> None:
        if self.must_import:
            self.must_import = False
            if not logs.guarded(_import_nvtx):
                logs.warn("nvtx", "a profiler is attached; for it to show tasks, pip install 'nvtx>=0.2.13'")
        if (domain := self.domain) is not None:
            attributes = domain.get_event_attributes(message=self._name(span), payload=to_payload(span.ids()[1]))
            vars(span)[_RANGE] = domain.start_range(attributes)

    def on_end(self, span: Span) -> None:
        if (range_id := vars(span).pop(_RANGE, None)) is not None:
            self.domain.end_range(range_id)

    def _name(self, span: Span) -> str:
        label, suspends = key = span.site.label, not span.holds_executor and span.kind != "part"
        if (name := self._names.get(key)) is not None:
            return name
        if len(self._names) >= _MOST_NAMES:
            return OTHER + SUSPENDING * suspends
        return self._names.setdefault(key, (task_name(*label) or span.kind) + SUSPENDING * suspends)


_observer = _NvtxObserver()


def _observe() -> None:
    if _observer not in observers.everywhere:
        observers.everywhere.append(_observer)


def _ask_for_profiler(nvtx: Any) -> None:
    # With no profiler attached the domain is a dummy of another class.
    if hasattr(nvtx, "get_domain") and nvtx.enabled() and isinstance(domain := nvtx.get_domain(DOMAIN), nvtx.Domain):
        _observer.domain = domain
        _observe()


def _import_nvtx(_: object = None) -> bool:
    """Import the package, which calls `_ask_for_profiler`. Returns whether a recent enough one is installed."""
    with contextlib.suppress(ImportError):
        return hasattr(sys.modules.get("nvtx") or importlib.import_module("nvtx"), "get_domain")
    return False


def watch_for_profiler() -> None:
    """Find out whether a profiler is attached, once the program imports NumPy.

    Only `nvtx` knows, and it imports NumPy. That would be slow, and would come before the program has set the number of
    NumPy's threads. Where the environment names a profiler, the first exec asks instead.
    """
    when_imported("nvtx", _ask_for_profiler)
    when_imported("numpy", _import_nvtx)
    if os.environ.get("NVTX_INJECTION64_PATH") and _observer.domain is None:
        _observer.must_import = True
        _observe()
