"""Observe the calls of a library's function, whose private parts the observer may read."""

import functools
from collections.abc import Callable
from sys import modules
from typing import Any

from gputrace.process.import_hooks import when_imported

After = Callable[[Any, BaseException | None], object]  # takes the result, or else None and the error
Before = Callable[[tuple[Any, ...], dict[str, Any]], After | None]

_dynamo_callback: Callable[[], object] | None = None  # until Dynamo is loaded, nothing can be compiling


def observed(function: Any, before: Before, on_fault: Callable[[Exception], object]) -> Any:
    """Wrap a function. What `before` returns is called at its end, and `on_fault` gets what either raises.

    Inside a function that `torch.compile` runs, neither is called: Dynamo would compile them too.
    """

    def tell(observer: Callable[..., Any], *facts: object) -> Any:
        try:
            return observer(*facts)
        except RecursionError:
            return None
        except Exception as error:
            on_fault(error)
            return None

    @functools.wraps(function)
    def observing(*args: Any, **kwargs: Any) -> Any:
        if _dynamo_callback is not None and (modules["torch"].compiler.is_dynamo_compiling() or _dynamo_callback()):
            return function(*args, **kwargs)
        if (after := tell(before, args, kwargs)) is None:
            return function(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            tell(after, None, error)
            raise
        tell(after, result, None)
        return result

    return observing


def is_observed(function: Any) -> bool:
    return getattr(function, "__code__", None) is _OBSERVING


@functools.cache
def keep_observers_out_of_dynamo() -> None:
    """Exempt the wrapper. Compiled as a frame of its own, it would soon meet the limit on recompiling."""

    def exempt(eval_frame: Any) -> None:
        global _dynamo_callback
        _dynamo_callback = modules["torch"]._C._dynamo.eval_frame.get_eval_frame_callback
        eval_frame.skip_code(_OBSERVING)

    when_imported("torch._dynamo.eval_frame", exempt)


_OBSERVING = observed(len, lambda *_: None, repr).__code__
