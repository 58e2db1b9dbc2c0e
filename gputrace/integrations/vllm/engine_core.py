"""Hook the engine core and its scheduler, which see each request's arrival, steps, tokens and end."""

import functools
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from gputrace.integrations import api
from gputrace.integrations.vllm import messages
from gputrace.integrations.vllm.recorder import RequestOrigin, StepRecorder

_ORIGIN = "_gputrace_origin"  # on a request, on its way from the input thread to the scheduler

_recorders: WeakKeyDictionary[object, StepRecorder] = WeakKeyDictionary()  # by scheduler


class _OpenWork:
    """A change whose undoing abandons the open spans, as nothing would end them once the hooks are off."""

    def apply(self) -> None:
        pass

    def undo(self) -> None:
        for recorder in list(_recorders.values()):
            api.guarded(recorder.abandon)


def _recorder_of(scheduler: Any) -> StepRecorder:
    if (recorder := _recorders.get(scheduler)) is None:
        recorder = _recorders.setdefault(scheduler, StepRecorder(scheduler.vllm_config.model_config.served_model_name))
    return recorder


def _has_own_loop(core: Any) -> bool:
    return hasattr(core, "run_busy_loop")


def install_core(module: Any, hooks: api.Hooks) -> None:
    def noting_origin(preprocess: Any) -> Any:
        @functools.wraps(preprocess)
        def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = preprocess(self, *args, **kwargs)
            if api.is_on():
                with hooks.expecting_shape():
                    request = result[0]
                    parent, request.trace_headers = messages.take_parent(request.trace_headers)
                    setattr(request, _ORIGIN, RequestOrigin(args[0].external_req_id, parent))
                    _recorder_of(self.scheduler).has_own_loop = _has_own_loop(self)
            return result

        return traced

    def closing(shutdown: Any) -> Any:
        @functools.wraps(shutdown)
        def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
            # In the program's own process, an exception in flight may have nothing to do with the engine.
            error = sys.exception() if _has_own_loop(self) else None
            with hooks.expecting_shape():
                if hasattr(self, "scheduler") and (recorder := _recorders.get(self.scheduler)) is not None:
                    recorder.close(error if isinstance(error, Exception) else None)
            if _has_own_loop(self):  # its process is ending, and may be killed while it frees the model
                api.guarded(api.runtime.close)
            return shutdown(self, *args, **kwargs)

        return traced

    hooks.patch(module.EngineCore, "__init__", api.muted)  # loading and warming up call the model
    hooks.patch(module.EngineCore, "preprocess_add_request", noting_origin)
    hooks.patch(module.EngineCore, "shutdown", closing)


def install_scheduler(module: Any, hooks: api.Hooks) -> None:
    def tell(scheduler: Any, note: Callable[..., None], *details: Any) -> None:
        if api.is_on() and not hooks.has_stood_down:
            try:
                note(_recorder_of(scheduler), *details)
            except Exception as error:
                hooks.stand_down_for(error)

    def adding(add_request: Any) -> Any:
        @functools.wraps(add_request)
        def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = add_request(self, *args, **kwargs)
            tell(self, _add, args)
            return result

        return traced

    def scheduling(schedule: Any) -> Any:
        @functools.wraps(schedule)
        def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
            scheduler_output = schedule(self, *args, **kwargs)
            tell(self, StepRecorder.begin_step, scheduler_output)
            return scheduler_output

        return traced

    def updating(update: Any) -> Any:
        @functools.wraps(update)
        def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
            scheduler_output = args[0] if args else kwargs.get("scheduler_output")
            tell(self, StepRecorder.begin_output)
            try:
                outputs = update(self, *args, **kwargs)
            except BaseException as error:
                tell(self, StepRecorder.end_output, scheduler_output, None, error)
                raise
            tell(self, StepRecorder.end_output, scheduler_output, outputs, None)
            return outputs

        return traced

    def finishing(finish_requests: Any) -> Any:
        @functools.wraps(finish_requests)
        def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
            tell(self, _note_stopped, args)
            return finish_requests(self, *args, **kwargs)

        return traced

    def freeing(free_request: Any) -> Any:
        """However a request ends, it passes here once."""

        @functools.wraps(free_request)
        def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
            tell(self, _end, args)
            return free_request(self, *args, **kwargs)

        return traced

    hooks.add(_OpenWork())
    hooks.patch(module.Scheduler, "add_request", adding)
    hooks.patch(module.Scheduler, "schedule", scheduling)
    hooks.patch(module.Scheduler, "update_from_output", updating)
    hooks.patch(module.Scheduler, "finish_requests", finishing)
    hooks.patch(module.Scheduler, "_free_request", freeing)


def _add(recorder: StepRecorder, args: tuple[Any, ...]) -> None:
    origin = vars(request := args[0]).pop(_ORIGIN, None)
    if not request.is_finished():
        recorder.add(request, origin or RequestOrigin(None, None))


def _note_stopped(recorder: StepRecorder, args: tuple[Any, ...]) -> None:
    recorder.stopped = messages.stopped_among(args[0] if args else None)


def _end(recorder: StepRecorder, args: tuple[Any, ...]) -> None:
    recorder.end(args[0])
