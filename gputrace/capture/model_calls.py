"""Make each outermost call of a library's inference method a task."""

import functools
import re
import threading
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from gputrace.capture.caller_frame import compiling
from gputrace.capture.calls import begin_call
from gputrace.capture.device_use import note_device_work, traced_call
from gputrace.capture.labels import Labels, site_of
from gputrace.capture.wrapping import full_name_of
from gputrace.core.buffer import buffer
from gputrace.core.span import Span, inside_explicit_task
from gputrace.process.logs import report_fault


class _SettingUp(threading.local):
    is_active = False


setting_up = _SettingUp()  # while a library runs a model for its own ends, the model's calls are no tasks


class ModelCall(NamedTuple):
    """What an integration knows of one call."""

    model: str
    inputs: object  # the argument in which items from a queue are looked for
    size: int | None
    stream: object = False


def hook_method(method: Any, describe: Callable[..., ModelCall], call: Callable[..., Any] = traced_call) -> Any:
    """Wrap a method. `describe` is given its arguments, and `call` runs it as `traced_call` does."""
    action, function = method.__name__, full_name_of(method)

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Span | None:
        try:
            model, inputs, size, stream = describe(*args, **kwargs)
            if stream is not False:
                note_device_work(stream)
            labels = Labels(model, action, size=size, stream=stream)
            return begin_call(site_of(labels, function), labels, (inputs,), {})
        except RecursionError:
            return None
        except Exception:
            report_fault()
            return None

    @functools.wraps(method)
    def traced(*args: Any, **kwargs: Any) -> Any:
        if compiling() or not buffer.on or not args or inside_explicit_task():
            return method(*args, **kwargs)
        return call(begin(args, kwargs), method, args, kwargs)

    return as_hook(traced)


def as_hook(method: Any) -> Any:
    """Mark a method's wrapper as one that makes each call a task."""
    vars(method)["_gputrace_hook"] = True
    return method


def is_hook(function: Any) -> bool:
    return type(function) is FunctionType and "_gputrace_hook" in vars(function)


def is_hooked(function: Any) -> bool:
    """Whether it is a bound method that `as_hook` has marked, which a pool must not count again."""
    return type(function) is MethodType and is_hook(function.__func__)


def hub_name(path: str) -> str | None:
    """The name of the model, if the path is in Hugging Face's cache, where the nearer folders are hashes."""
    match = re.search(r"models--(?:[^/]*--)?([^/]+)/snapshots/", path)
    return match and match[1]
