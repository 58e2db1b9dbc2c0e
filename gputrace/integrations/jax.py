"""Note each step of a compilation by JAX as a pause: tracing, lowering and the backend's work."""

import contextlib
import re
from time import monotonic_ns
from typing import Any

from gputrace.integrations import api

_MOST_NAMES = 4096


def install(monitoring: Any, hooks: api.Hooks) -> None:
    hooks.add(_CompileListener(monitoring))


class _CompileListener:
    def __init__(self, monitoring: Any) -> None:
        self._monitoring = monitoring
        self._is_registered = False
        self._compiled: set[str] = set()

    def apply(self) -> None:
        if not self._is_registered:
            self._monitoring.register_event_duration_secs_listener(self)
            self._is_registered = True

    def undo(self) -> None:
        with contextlib.suppress(AttributeError):  # an older JAX cannot, and there it stays and notes nothing
            with contextlib.suppress(AssertionError, ValueError):  # the program has cleared the listeners
                self._monitoring.unregister_event_duration_listener(self)
            self._is_registered = False

    def __call__(self, event: str, duration_secs: float, **details: object) -> None:
        try:
            if event.startswith("/jax/core/compile/"):
                start_ns = monotonic_ns() - int(duration_secs * 1e9)
                function = re.sub(r"^\w+\((.*)\)$", r"\1", str(details.get("fun_name", "<unnamed>")))
                api.note_compilation(start_ns, f"{function}: {self._occasion(function)}")
                if event.endswith("backend_compile_duration") and len(self._compiled) < _MOST_NAMES:
                    self._compiled.add(function)
        except Exception:
            api.report_fault()

    def _occasion(self, function: str) -> str:
        """JAX gives neither a reason nor more than the name, which for a lambda tells nothing."""
        if function.startswith("<") or len(self._compiled) >= _MOST_NAMES:
            return "compiled"
        return "compiled again" if function in self._compiled else "first compilation"
