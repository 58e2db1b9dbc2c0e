"""Make each call of one of CuPy's custom kernels a task."""

from typing import Any

from gputrace.integrations import api


def install(cupy: Any, hooks: api.Hooks) -> None:
    """Put a traced subclass in place of each kernel class, since the classes themselves cannot be changed."""
    for name in ("RawKernel", "ElementwiseKernel", "ReductionKernel"):
        hooks.patch(cupy, name, _traced_class)


def _traced_class(plain: Any) -> type:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        span = None
        try:
            if api.is_on() and not api.inside_explicit_task():
                api.note_device_work(stream := kwargs.get("stream"))
                span = api.begin_task((None, self.name, f"cupy.{plain.__name__}"), args, kwargs, stream=stream)
        except Exception:
            api.report_fault()
        return api.traced_call(span, plain.__call__, (self, *args), kwargs)

    return api.stand_in(plain, "cupy", {"__call__": call})
