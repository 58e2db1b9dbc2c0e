"""Make each call of one of CuPy's custom kernels a task."""

from typing import Any

from gputrace.capture import device_use
from gputrace.core.buffer import buffer
from gputrace.core.span import State
from gputrace.integrations import api
from gputrace.process.threads import report_fault


def attach(cupy: Any) -> None:
    """The classes are immutable, so their names are given to subclasses."""
    for name in ("RawKernel", "ElementwiseKernel", "ReductionKernel"):
        setattr(cupy, name, traced_class(getattr(cupy, name)))


def traced_class(plain: Any) -> type:
    class StandsIn(type):
        """Kernels that CuPy makes itself are still of the class that the program sees."""

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, plain) if cls is traced else super().__instancecheck__(value)

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, plain) if cls is traced else super().__subclasscheck__(kind)

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not buffer.on or api.inside_explicit_task() or (state := _begin(self, plain.__name__, args, kwargs)) is None:
            return plain.__call__(self, *args, **kwargs)
        try:
            result = plain.__call__(self, *args, **kwargs)
        except BaseException as error:
            state.leave(error)
            raise
        state.leave(None)
        return result

    # Pickled under CuPy's own name, so that a process without gputrace can load it.
    members = {"__module__": "cupy", "__doc__": plain.__doc__, "__slots__": (), "__call__": call}
    traced = StandsIn(plain.__name__, (plain,), members)
    return traced


def _begin(kernel: Any, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> State | None:
    try:
        device_use.note_work(kwargs.get("stream"))
        return api.begin(api.site_of(None, kernel.name, f"cupy.{kind}"), None, args, kwargs, kwargs.get("stream"))
    except Exception:
        report_fault()
        return None
