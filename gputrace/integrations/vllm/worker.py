"""Time each step on the device, if the worker is in the engine core's process, and keep its module calls unrecorded."""

import functools
import threading
from time import monotonic_ns
from typing import Any

from gputrace.integrations import api
from gputrace.integrations.vllm.recorder import ScheduledStep, open_steps


class _Launch(threading.local):
    step: ScheduledStep | None = None  # whose forward call is launched, and whose sampling is not


_launch = _Launch()


def install_wrapper(module: Any, hooks: api.Hooks) -> None:
    def executing(execute_model: Any) -> Any:
        @functools.wraps(execute_model)
        def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
            if (unsampled := _launch.step) is not None:  # its end was not seen, so no figure would be true
                api.stop_timing(unsampled.span)
            step = _launch.step = open_steps.get(id(args[0])) if args else None
            if step is None:
                return execute_model(self, *args, **kwargs)
            with hooks.expecting_shape():
                if getattr(self.worker.device, "type", "cuda") == "cuda":
                    api.begin_launch(step.span)
            output = _call_for(step, execute_model, (self, *args), kwargs)
            if output is not None:  # as from a pooling model, which samples nothing
                _end_launch()
            return output

        return traced

    def sampling(sample_tokens: Any) -> Any:
        def traced(*args: Any, **kwargs: Any) -> Any:
            if (step := _launch.step) is None:
                return sample_tokens(*args, **kwargs)
            output = _call_for(step, sample_tokens, args, kwargs)
            _end_launch()
            return output

        return traced

    def forwarding(get_attribute: Any) -> Any:
        @functools.wraps(get_attribute)
        def traced(self: Any, name: str) -> Any:
            found = get_attribute(self, name)
            return sampling(found) if name == "sample_tokens" and _launch.step is not None else found

        return traced

    wrapper = module.WorkerWrapperBase
    hooks.patch(wrapper, "execute_model", executing)
    if hasattr(wrapper, "sample_tokens"):
        hooks.patch(wrapper, "sample_tokens", lambda method: functools.wraps(method)(sampling(method)))
    else:
        hooks.patch(wrapper, "__getattr__", forwarding)


def _call_for(step: ScheduledStep, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    began_ns = monotonic_ns()
    try:
        return method(*args, **kwargs)
    except BaseException as error:
        _launch.step = None
        api.leave_engine_step(step.span, error)
        raise
    finally:
        step.launched_ns = monotonic_ns()
        step.launch_ns += step.launched_ns - began_ns


def _end_launch() -> None:
    step, _launch.step = _launch.step, None
    if step is not None:
        api.end_launch(step.span)


def install_local_executor(module: Any, hooks: api.Hooks) -> None:
    hooks.patch(module.UniProcExecutor, "collective_rpc", api.muted)


def install_worker_process(module: Any, hooks: api.Hooks) -> None:
    hooks.patch(module.WorkerProc, "worker_main", lambda main: staticmethod(api.muted(main.__func__)))
