"""All that an integration may use of gputrace. It is not public: its names change with the integrations."""

import abc
import contextlib
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from time import monotonic_ns
from types import CodeType, FunctionType
from typing import Any

from gputrace.capture import training
from gputrace.capture.calls import begin_call
from gputrace.capture.completion import complete_when
from gputrace.capture.device_timing import stop_timing
from gputrace.capture.device_use import note_device_work, traced_call
from gputrace.capture.engine_steps import (
    begin_engine_step,
    begin_launch,
    end_launch,
    leave_engine_step,
    muted,
    parent_in,
    parent_of_call,
    start_queued,
)
from gputrace.capture.generating import GenerateCall, begin_step, enqueue_request, forget_taken_items, relay_taken_item
from gputrace.capture.idle_waits import is_wait
from gputrace.capture.labels import Labels
from gputrace.capture.model_calls import ModelCall, as_hook, hook_method, hub_name, setting_up
from gputrace.capture.observed_calls import After, Before, is_observed, keep_observers_out_of_dynamo, observed
from gputrace.capture.pickling import clock_name
from gputrace.capture.placement import stream_of_array, stream_of_module
from gputrace.capture.remote_work import begin_arrived, start_arrived
from gputrace.capture.requests import RequestSpan, arrival_on, begin_on_thread, current_request
from gputrace.capture.start import add_details, start
from gputrace.capture.submissions import Origin, Submission, UnrunCall, is_task_already
from gputrace.capture.wrapping import is_traced
from gputrace.core import pauses
from gputrace.core.arguments import rows_of, subject_of, values_of
from gputrace.core.buffer import buffer
from gputrace.core.generations import add_tokens
from gputrace.core.identity import parent_from, plain_parent, surrounding_parent
from gputrace.core.sites import site_for
from gputrace.core.span import Span, inside_explicit_task
from gputrace.core.span_fields import TRACE_BITS, draw_random_ids
from gputrace.core.unit_context import ask_thread, current_unit
from gputrace.core.units import ThreadCall
from gputrace.core.values import Failure
from gputrace.core.worker import this_thread
from gputrace.pipeline.statistics import Status
from gputrace.probes import frames, stacks
from gputrace.probes.collector import LEAST_PAUSE_NS, CollectionTimer
from gputrace.process import patching
from gputrace.process.import_hooks import when_imported
from gputrace.process.logs import guarded, log, report_fault, warn
from gputrace.process.patching import suspend
from gputrace.process.thread_ids import on_own_thread
from gputrace.queue_waits import tracking as queue_waits
from gputrace.queue_waits.consumers import Arrival
from gputrace.runtime import runtime
from gputrace.schema.causes import Cause
from gputrace.settings import Settings, parse, sources
from gputrace.settings.run_plan import BOOTSTRAP

# What is passed on from elsewhere, beside the names that are defined here.
__all__ = [
    "BOOTSTRAP",
    "After",
    "Arrival",
    "Before",
    "Failure",
    "GenerateCall",
    "Labels",
    "ModelCall",
    "Origin",
    "RequestSpan",
    "Span",
    "Status",
    "Submission",
    "ThreadCall",
    "UnrunCall",
    "add_tokens",
    "arrival_on",
    "as_hook",
    "ask_thread",
    "begin_arrived",
    "begin_engine_step",
    "begin_launch",
    "begin_on_thread",
    "begin_step",
    "clock_name",
    "complete_when",
    "current_request",
    "current_unit",
    "draw_random_ids",
    "end_launch",
    "enqueue_request",
    "forget_taken_items",
    "guarded",
    "hook_method",
    "hub_name",
    "inside_explicit_task",
    "is_observed",
    "is_task_already",
    "is_traced",
    "is_wait",
    "keep_observers_out_of_dynamo",
    "leave_engine_step",
    "log",
    "muted",
    "note_device_work",
    "observed",
    "on_own_thread",
    "parent_from",
    "parent_in",
    "parent_of_call",
    "plain_parent",
    "queue_waits",
    "relay_taken_item",
    "report_fault",
    "rows_of",
    "runtime",
    "setting_up",
    "start_arrived",
    "start_queued",
    "stop_timing",
    "stream_of_array",
    "stream_of_module",
    "subject_of",
    "surrounding_parent",
    "suspend",
    "traced_call",
    "training",
    "values_of",
    "warn",
    "when_imported",
]

_DEFAULTS = Settings()


class Hooks:
    """The patches of one integration. `gputrace.shutdown()` takes them off, and `configure()` puts them back."""

    def __init__(self, library: str) -> None:
        self._library = library
        self.has_stood_down = False
        self._patched: list[tuple[Any, str]] = []

    def patch(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replace a function or a class with `make(original)`, which must act as the original while tracing is off."""
        if not callable(getattr(owner, name)):
            raise TypeError(f"{name} is not callable")
        patching.patch(owner, name, lambda original: _with_signature(make(original)), key=self)
        self._patched.append((owner, name))

    def add(self, change: patching.Undoable) -> None:
        """Apply a change that is not a replacement, such as a callback's registration, and undo it with the patches."""
        patching.add((id(change), "", self), change)
        self._patched.append((change, ""))

    @contextlib.contextmanager
    def expecting_shape(self) -> Iterator[None]:
        """A block that relies on the library's private parts. If it raises, the integration stands down."""
        try:
            yield
        except Exception as error:
            self.stand_down_for(error)

    def stand_down_for(self, error: Exception) -> None:
        """What `expecting_shape` does with an error, for a path on which a `with` block would cost too much."""
        self.stand_down(f"gputrace does not know this version ({type(error).__name__}: {error})")

    def stand_down(self, reason: str) -> None:
        """Take the patches off for good, and say so once."""
        warn(("stand down", self._library), f"{self._library} is not traced: {reason}")
        self.has_stood_down = True
        while self._patched:
            patching.remove(*self._patched.pop(), key=self)


def _with_signature(wrapper: Any) -> Any:
    """Show a wrapper's original arguments to `inspect.getfullargspec` too, which does not follow `__wrapped__`."""
    if type(wrapper) is FunctionType:
        with contextlib.suppress(ValueError):  # a function in C may have no signature
            vars(wrapper)["__signature__"] = inspect.signature(wrapper)
    return wrapper


def stand_in(plain: type, module: str, members: Mapping[str, Any]) -> type:
    """A subclass to put in place of a class that cannot be changed. `isinstance` takes the two to be the same."""

    def is_subclass(cls: type, other: type) -> Any:
        return issubclass(other, plain) if cls is subclass else NotImplemented

    # It has the library's own name, so that a process without gputrace can unpickle it.
    common: dict[str, object] = {
        "__module__": module,
        "__doc__": plain.__doc__,
        "__slots__": (),
        "__subclasshook__": classmethod(is_subclass),
    }
    for name, method in members.items():
        _with_signature(method).__module__, method.__qualname__ = module, f"{plain.__name__}.{name}"
    subclass = abc.ABCMeta(plain.__name__, (plain,), {**common, **members})
    return subclass


def is_on() -> bool:
    return buffer.on


def is_programs_code(code: CodeType) -> bool:
    """Whether it is the program's own code, and not a library's."""
    return frames.place(((code, 0),)) is not None


def begin_task(
    names: tuple[str | None, str, str | None],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    size: int | None = None,
    stream: object = None,
) -> Span:
    """Enter the exec of a call, named by its model, action and function. Give the result to `traced_call`."""
    model, action, function = names
    labels = (None, None, None, None, None, None, size, None, None, None, stream)
    return begin_call(site_for(model, action, None, function, None, None), labels, args, kwargs)


def start_attempt(
    names: tuple[object, str, str | None],
    action_id: str,
    attributes: Mapping[str, object] | None,
    random_ids: int | None,
    after: tuple[int, ...],
) -> Span:
    """Start a scheduler's task, named by its model, action and pool. Its ids, and those it follows, may be given."""
    model, action, pool = names
    site = site_for(model, action, None, None, None, pool)
    if random_ids is None:
        span = start(site)
    else:  # a trace of its own, whatever the context of the worker's event loop
        span = Span(site)
        span.random_ids = random_ids
    add_details(span, action_id, None, attributes, None)
    span.links = tuple([(ids & TRACE_BITS, ids >> 128, "after") for ids in after])
    span.automatic = True
    return span


def time_collections(hooks: Hooks) -> None:
    hooks.add(CollectionTimer())


def note_compilation(start_ns: int, name: str, compiled: CodeType | None = None) -> None:
    """Note a pause of this thread that ends now. It is placed at the program's call, or else at what was compiled."""
    end_ns = monotonic_ns()
    if buffer.on and end_ns - start_ns >= LEAST_PAUSE_NS:
        place = frames.place(stacks.of_caller()) or (compiled and frames.place(((compiled, 0),)))
        cause = Cause("compile", name[:200], place[1] if place else None)
        pauses.recent.append(pauses.Pause(start_ns, end_ns, cause, this_thread.current[1]))


def note_rank(rank: int) -> None:
    """Give this process's spans a rank from now on."""
    if (pipeline := runtime.pipeline) is not None:
        pipeline.processor.set_rank(rank)


def settings_in_force() -> Settings:
    return _DEFAULTS if runtime.pipeline is None else runtime.pipeline.settings


def portable_settings(settings: Mapping[str, object]) -> dict[str, Any]:
    """Return the keywords of `configure()` with `settings` over them, as plain values for another process."""
    return dict(json.loads(sources.to_json(sources.inherited() | parse(settings))))
