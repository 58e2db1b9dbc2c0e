"""Act when the program imports a module, without importing it for the program."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gputrace.process import patching
from gputrace.process.logs import guarded

Attach = Callable[[Any], object]

_waiting: dict[str, list[Attach]] = {}


def when_imported(name: str, attach: Attach) -> None:
    """Call `attach` with the module once its body has run, which may be now."""
    _waiting.setdefault(name, []).append(attach)
    if name in sys.modules:
        _imported(name)
    else:
        patching.add(_Finder, _Finder)


def _imported(name: str) -> None:
    module = sys.modules.get(name)  # not always the one that was executed: some replace themselves
    for attach in () if module is None else _waiting.pop(name, ()):
        guarded(attach, module)


class _Finder:
    """The entry of `sys.meta_path` that sees the imports that are waited for."""

    @classmethod
    def apply(cls) -> None:
        if cls not in sys.meta_path:
            sys.meta_path.insert(0, cls)
            for name in list(_waiting):  # the program may have imported them while tracing was off
                _imported(name)

    @classmethod
    def undo(cls) -> None:
        if cls in sys.meta_path:
            sys.meta_path.remove(cls)

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        # Another tool's finder may hand the question back to all the others, ours among them.
        attaches = _waiting.pop(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            _waiting[name] = attaches
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """A stand-in for the real loader. It steps aside before the module runs, which therefore never sees it."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        _imported(self._spec.name)
