"""`--trace package.module:function`: make each call of a function that has no decorator a task."""

import functools
import inspect
import os
import sys
from collections.abc import Sequence
from types import FrameType, ModuleType
from typing import Any

from gputrace.capture import generating
from gputrace.capture.activities import Activity, Begin
from gputrace.capture.calls import begin_call
from gputrace.capture.completion import complete_with_arrays
from gputrace.capture.control_flow import failure_in
from gputrace.capture.model_calls import is_hook
from gputrace.capture.placement import device_of_arguments
from gputrace.capture.wrappers import Function
from gputrace.capture.wrapping import full_name_of, is_traced, wrap
from gputrace.core.arguments import rows_of, subject_of
from gputrace.core.sites import site_for
from gputrace.core.span import Span
from gputrace.cuda.streams import CurrentOn
from gputrace.process.import_hooks import when_imported
from gputrace.process.logs import report_fault
from gputrace.process.patching import patch
from gputrace.queue_waits import consumers
from gputrace.settings.run_plan import leave_note, note_on

_ABSENT = object()
_MAIN_NAMES = ("__main__", "__mp_main__")  # the second is what a spawned worker calls its parent's
_LAUNCHERS = ("cProfile", "coverage", "pdb", "profile", "profiling", "runpy", "trace")  # each runs another `__main__`


class Target:
    """A function that `--trace` names."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.module, _, name = text.partition(":")
        self.path = name.split(".")

    def attach(self, module: Any) -> bool:
        """Wrap the function, and return whether the search is over. If it was not found, a note says why."""
        owner, name = module, self.path[-1]
        for at, part in enumerate(self.path):
            try:
                found = getattr(owner, part, _ABSENT)
            except Exception:  # a property, or a lazy import that failed
                found = _ABSENT
            if found is _ABSENT:
                self.note_missing(f"{'.'.join(self.path[:at]) or self.module} has no {part}")
                return at > 0 and inspect.isclass(owner)
            if at < len(self.path) - 1:
                owner = found
        if not (inspect.isroutine(found) or isinstance(found, functools.partial)):
            kind = "a class; name one of its methods" if inspect.isclass(found) else "not a function or a method"
            self.note_missing(f"{name} is {kind}")
            return found is not None
        try:
            if not is_traced(found):
                _replace(owner, name, found)
        except (AttributeError, TypeError, ValueError):
            self.note_missing(f"{name} cannot be replaced, as its owner is immutable")
        else:
            leave_note(note_on(self.text, "found"))
        return True

    def note_missing(self, why: str) -> None:
        leave_note(note_on(self.text, "missing"), why)


def _replace(owner: Any, name: str, found: Any) -> None:
    def traced(function: Any) -> Any:
        if not inspect.isclass(owner):
            kind = type(found.__self__) if inspect.ismethod(found) else None
            return _traced(function, name, kind if isinstance(owner, ModuleType | _Namespace) else type(owner), False)
        if name not in vars(owner):  # it is inherited
            function = inspect.getattr_static(owner, name)
        if not callable(function) and not isinstance(function, classmethod):  # such as a partialmethod
            function = getattr(owner, name)
        return _traced(function, name, owner, not isinstance(function, staticmethod))

    patch(owner, name, traced, key=__name__)
    # Pickle looks a function up where it was defined, and insists on finding the same one.
    home = sys.modules.get(getattr(found, "__module__", None) or "") if inspect.ismodule(owner) else None
    if home is not None and vars(home).get(own_name := getattr(found, "__name__", "")) is found:
        patch(home, own_name, lambda _: getattr(owner, name), key=__name__)


def _traced(function: Any, action: str, kind: type | None, bound: bool) -> Any:
    """Wrap a target. With `bound`, the model is the first argument's class, as a base's method serves several."""

    def prepare(inner: Function) -> Begin:
        full_name, is_generate = full_name_of(inner), action == generating.ACTION
        own_site = site_for(None if kind is None else kind.__name__, action, None, full_name, None, None)

        def begin(args: tuple[Any, ...], kwargs: dict[str, Any], holds: bool, in_coroutine: bool) -> Activity | None:
            try:
                if is_generate and is_hook(inner) and generating.inside_generate():  # a wrapper's, or a draft's
                    return None
                site = own_site
                if bound and args:
                    actual = args[0] if isinstance(args[0], type) else type(args[0])
                    args = args if _holds_several(actual) else args[1:]
                    site = site_for(actual.__name__, action, None, full_name, None, None)
                subject = subject_of(args, kwargs, lists=True) if args or kwargs else None
                size = None if subject is None else rows_of(subject)
                stream = _stream_of(args, kwargs) if "torch" in sys.modules else None
                labels = (None, None, None, None, None, None, size, None, None, None, stream)
                span = begin_call(site, labels, args, kwargs, holds, in_coroutine)
                if is_generate:
                    span.is_target = True
                return _TargetCall(span)
            except RecursionError:
                return None
            except Exception:
                report_fault()
                return None

        return begin

    return wrap(function, prepare)


class _TargetCall:
    """One call of a target. Unlike a decorated function, it cannot say itself when and how its task ends."""

    __slots__ = ("span",)

    def __init__(self, span: Span) -> None:
        self.span = span

    def leave(self, error: BaseException | None, result: object = None) -> None:
        if result is not None and "jax" in sys.modules:
            complete_with_arrays(self.span, result)
        self.span.leave(None if error is None else failure_in(error))


def _stream_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> CurrentOn | None:
    """The current stream of its tensors' device, as a target cannot be given `stream=`."""
    ordinal = device_of_arguments(args, kwargs)
    return None if ordinal is None else CurrentOn(ordinal)


def _holds_several(kind: type) -> bool:
    """Whether `self` is one of the jobs that this consumer took, and not a replica borrowed to serve one."""
    consumer = consumers.with_items()
    return consumer is not None and sum(taken.kind is kind for taken in consumer.held) > 1


class _Follower:
    """A trace function that finds targets in the main module, which calls them without ever finishing an import.

    It follows that frame line by line until each name has appeared, and no longer: following slows the thread down.
    If the main module is a launcher, such as a profiler, it waits for the script that this runs.
    """

    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets = targets
        self._begun = self._is_launched = False
        self._seen: dict[Target, int] = {}  # what each first name was bound to when it was last tried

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
        if self._is_launched and frame.f_code.co_filename.startswith("<"):
            return None
        stem = os.path.basename(frame.f_code.co_filename).removesuffix(".py")
        module = getattr(frame.f_globals.get("__spec__"), "name", None)
        if self._awaits_script(frame, (module or stem).partition(".")[0]):
            return None
        self._begun = True
        self._targets = [target for target in self._targets if target.module in ("__main__", module, stem)]
        for target in self._targets:
            target.note_missing(f"{target.module} has no {target.path[0]} at its top level")
        self._targets = [target for target in self._targets if target.path[0] in frame.f_code.co_names]
        return self._on_line(frame, event, argument)

    def _awaits_script(self, frame: FrameType, program: str) -> bool:
        """Whether this is a launcher: a known one, or a program without the targets that is given a script."""
        others = [word for word in getattr(sys, "argv", ())[1:] if word.endswith(".py")]
        names = ["__main__", *(os.path.basename(path).removesuffix(".py") for path in others)]
        awaited = [target for target in self._targets if target.module in names]
        # A program's own script may be called `trace.py` too, but then it has no module name.
        if program not in _LAUNCHERS or (frame.f_globals.get("__spec__") is None and program != "coverage"):
            has_own = any(target.path[0] in frame.f_code.co_names for target in self._targets)
            if has_own or not others or not awaited:
                return False
        self._is_launched = True
        for target in awaited:
            why = f"{program} ran as __main__, and no script could be followed inside it"
            target.note_missing(f"{why}. Under a debugger or a coverage tool, name a function of an imported module")
        return True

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

    def _try(self, target: Target, namespace: dict[str, Any]) -> bool:
        value = namespace.get(target.path[0])
        if value is None or self._seen.get(target) == id(value):
            return False
        self._seen[target] = id(value)
        module = sys.modules.get(namespace["__name__"])
        return target.attach(module if getattr(module, "__dict__", None) is namespace else _Namespace(namespace))


class _Namespace:
    """A stand-in for the main module, where a launcher gives the script globals but no module."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def attach(texts: Sequence[str]) -> None:
    targets = [Target(text) for text in texts]
    for target in targets:
        if target.module != "__main__":
            when_imported(target.module, target.attach)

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
