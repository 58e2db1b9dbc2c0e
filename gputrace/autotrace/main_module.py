"""Find targets in the program's main module, which defines them and calls them without ever finishing an import.

Its frame is followed line by line until each name has appeared, and no longer: following slows the thread down.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any, Protocol

from gputrace.process.import_hooks import when_imported
from gputrace.process.patching import patch
from gputrace.process.threads import report_fault

_MAIN_NAMES = ("__main__", "__mp_main__")  # the second is what a spawned worker calls its parent's


class Sought(Protocol):
    """A target, as far as the search needs to know it."""

    module: str
    path: list[str]

    def attach(self, module: Any) -> bool: ...
    def note_missing(self, why: str) -> None: ...


class _Follower:
    """A trace function that follows the main module's own frame, and attaches each target as its name appears."""

    def __init__(self, targets: Sequence[Sought]) -> None:
        self._targets = targets
        self._begun = False
        self._seen: dict[Sought, int] = {}  # what each first name was bound to when it was last tried

    def start(self) -> None:
        if sys.gettrace() is None or isinstance(sys.gettrace(), _Follower):
            sys.settrace(self)
            return
        for target in self._targets:
            if target.module == "__main__":
                target.note_missing("a debugger or a coverage tool was already following __main__")

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        # Only the first such frame: `dataclass`, for one, runs more code with the same globals.
        if self._begun or frame.f_code.co_name != "<module>" or frame.f_globals.get("__name__") not in _MAIN_NAMES:
            return None
        self._begun = True
        names = ("__main__", getattr(frame.f_globals.get("__spec__"), "name", None), _stem(frame.f_code))
        self._targets = [target for target in self._targets if target.module in names]
        for target in self._targets:
            target.note_missing(f"{target.module} has no {target.path[0]} at its top level")
        self._targets = [target for target in self._targets if target.path[0] in frame.f_code.co_names]
        return self._on_line(frame, event, argument)

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        try:
            self._targets = [target for target in self._targets if not self._try(target, frame.f_globals)]
        except Exception:
            self._targets = []
            report_fault()
        if self._targets and event != "return":
            return self._on_line
        frame.f_trace = None
        if sys.gettrace() is self:
            sys.settrace(None)
        return None

    def _try(self, target: Sought, namespace: dict[str, Any]) -> bool:
        value = namespace.get(target.path[0])
        if value is None or self._seen.get(target) == id(value):
            return False
        self._seen[target] = id(value)
        return target.attach(_module_of(namespace))


def _stem(code: CodeType) -> str:
    return os.path.basename(code.co_filename).removesuffix(".py")


def _module_of(namespace: dict[str, Any]) -> Any:
    module = sys.modules.get(namespace["__name__"])
    return module if getattr(module, "__dict__", None) is namespace else _Namespace(namespace)


class _Namespace:
    """Stands for a module, where a runner such as a profiler gives the script globals with none."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def watch(targets: Sequence[Sought]) -> None:
    def following(run_code: Any) -> Any:
        @functools.wraps(run_code)
        def followed(
            code: Any, namespace: Any, initial: Any = None, mod_name: Any = None, *args: Any, **kw: Any
        ) -> Any:
            if mod_name in _MAIN_NAMES:
                _Follower(targets).start()
            return run_code(code, namespace, initial, mod_name, *args, **kw)

        return followed

    # For `-m`, and for the workers of `multiprocessing`.
    when_imported("runpy", lambda runpy: patch(runpy, "_run_code", following))
    if sys.argv[:1] != ["-m"]:
        _Follower(targets).start()
