"""The wrapper of each kind of function, which begins an activity and tells it when the function's work ends."""

from __future__ import annotations

import sys
from collections.abc import AsyncGenerator, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType, SimpleNamespace
from typing import Any

from gputrace.capture.activities import Activity, Begin, Resumptions, Returned, is_unstarted, leave, leave_begun
from gputrace.capture.labels import Evaluator, Labels
from gputrace.core import observers, span
from gputrace.core.buffer import buffer
from gputrace.core.contextvar_guard import pin_context
from gputrace.core.recursion import check_room

# A wrapper is given the globals of the function that it wraps, so it must find gputrace's names in its closure.
# cloudpickle (Dask, Ray, joblib) sends that closure with a wrapper from `__main__`, so modules and `buffer`, which
# travel by reference, are not replaced there by their attributes.
#
# Beginning a task takes more stack than the function may need. A call that has no room for it is not traced.

Function = Callable[..., Any]


def for_plain(function: Function, begin: Begin, stream: object) -> Function:
    return _for_plain(function, begin, stream, buffer, _follow)


def _for_plain(function: Function, begin: Begin, stream: object, switch: Any, follow: Function) -> Function:
    find_stream, system, watchers = Evaluator(Labels(stream=stream), function), sys, observers
    type_of, suspending, end, end_begun, spans = type, _SUSPENDING, leave, leave_begun, span

    def traced(*args: Any, **kwargs: Any) -> Any:
        # `caller_frame.compiling`, inlined. It comes first so that Dynamo does not recompile when tracing is turned on.
        if "torch._dynamo" in system.modules and system.modules["torch"].compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        if not switch.on:
            if watchers.of_thread:
                watchers.tell_thread(None, find_stream(args, kwargs)[-1])
            return function(*args, **kwargs)
        before = spans.get_innermost()
        try:
            activity = begin(args, kwargs, True, False)
        except RecursionError:
            activity = None
        except BaseException as error:
            end_begun(before, error)
            raise
        if activity is None:
            return function(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
            try:
                if type_of(result) in suspending:
                    return follow(result, activity)
                activity.leave(None, result)  # Ctrl-C can land in here too
            except RecursionError:
                end(activity, None)
        except BaseException as error:
            try:
                activity.leave(error)  # not through `end`, for whose frame there may be no room
            except RecursionError:
                end(activity, None)
            raise
        return result

    return traced


def for_coroutine(function: Function, begin: Begin) -> Function:
    switch, end, end_begun, spans = buffer, leave, leave_begun, span

    async def traced(*args: Any, **kwargs: Any) -> Any:
        before = spans.get_innermost()
        try:
            activity = begin(args, kwargs, False, True) if switch.on else None
        except RecursionError:
            activity = None
        except BaseException as error:
            end_begun(before, error)
            raise
        if activity is None:
            return await function(*args, **kwargs)
        try:
            result = await function(*args, **kwargs)
        except BaseException as error:
            try:
                activity.leave(error)
            except RecursionError:
                end(activity, None)
            raise
        try:
            activity.leave(None, result)
        except RecursionError:
            end(activity, None)
        return result

    return traced


def for_generator(function: Function, begin: Begin) -> Function:
    switch, system, resumptions_of, pin, end = buffer, sys, Resumptions, pin_context, leave

    def traced(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator, resumptions = function(*args, **kwargs), None
        is_compiling = "torch._dynamo" in system.modules and system.modules["torch"].compiler.is_dynamo_compiling()
        if not is_compiling and switch.on:
            try:  # noqa: SIM105, as `suppress` needs stack too
                resumptions = resumptions_of(begin, args, kwargs, False)
            except RecursionError:
                pass
        del args, kwargs
        if resumptions is None:
            return (yield from generator)
        # Values are popped from this list, so that this frame keeps none alive while it is suspended.
        step, values = generator.send, [None]
        try:
            while True:
                try:
                    with resumptions:
                        values.append(resumptions.passed(step(values.pop())))
                except StopIteration as stop:
                    result = stop.value
                    break
                try:
                    values.append((yield values.pop()))
                    step = generator.send
                except GeneratorExit:
                    pin()
                    with resumptions:
                        generator.close()
                    raise
                except BaseException as error:
                    step, values = generator.throw, [error]  # type: ignore[list-item]
        except BaseException as error:
            end(resumptions.activity, error)
            raise
        end(resumptions.activity, None)
        return result

    return traced


def _first_step(generator: AsyncGenerator[Any, Any]) -> Any:
    """Hide the inner generator from the event loop, which would close it and its wrapper at once, and log an error."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def for_async_generator(function: Function, begin: Begin) -> Function:
    switch, resumptions_of, first_step, pin, end = buffer, Resumptions, _first_step, pin_context, leave

    async def traced(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        resumptions = resumptions_of(begin if switch.on else None, args, kwargs, True)
        del args, kwargs
        step = first_step(generator)
        try:
            while True:
                try:
                    with resumptions:
                        items = [resumptions.passed(await step)]  # popped, so that this frame does not keep the item
                except StopAsyncIteration:
                    break
                finally:
                    del step
                try:
                    step = generator.asend((yield items.pop()))
                except GeneratorExit:
                    pin()
                    with resumptions:
                        await generator.aclose()
                    raise
                except BaseException as error:
                    step = generator.athrow(error)
        except BaseException as error:
            end(resumptions.activity, error)
            raise
        end(resumptions.activity, None)

    return traced


_FOLLOWERS = {CoroutineType: for_coroutine, GeneratorType: for_generator, AsyncGeneratorType: for_async_generator}
_SUSPENDING = frozenset(_FOLLOWERS)


def _follow(result: Any, activity: Activity) -> Any:
    """What a plain function returns in place of a coroutine or a generator, so that its activity ends with that."""
    # One that the program holds elsewhere too is data, which must keep its identity and not be closed with ours.
    if sys.getrefcount(result) > _UNSHARED or not is_unstarted(result):
        activity.leave(None, result)
        return result
    check_room()
    returned = Returned(result, activity)
    follower = _FOLLOWERS[type(result)](returned.take, returned.resume)()
    follower.__name__, follower.__qualname__ = result.__name__, result.__qualname__
    return follower


def _count_unshared() -> int:
    """The count that `_follow` reads for a result that only a wrapper holds. It depends on the version of Python."""
    stand_in: Any = SimpleNamespace(on=True)  # for the switch and for the activity
    count = _for_plain(lambda: (yield), lambda *_: stand_in, False, stand_in, lambda result, _: sys.getrefcount(result))
    return int(count())


_UNSHARED = _count_unshared()
