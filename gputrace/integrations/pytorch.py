"""Make each outermost call of a `torch.nn.Module` a task."""

import functools
from collections.abc import Callable
from sys import _getframe, modules
from typing import Any
from weakref import WeakKeyDictionary

from gputrace.integrations import api

_WRAPPERS = {"OptimizedModule": "_orig_mod", "DataParallel": "module", "DistributedDataParallel": "module"}

_names: WeakKeyDictionary[type, tuple[str, str, str]] = WeakKeyDictionary()


def install(module: Any, hooks: api.Hooks) -> None:
    torch = modules["torch"]
    is_compiling: Callable[[], object] | None = None  # until Dynamo is loaded, nothing can be

    def trace_calls(call: Any) -> Any:
        @functools.wraps(call)
        def traced(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            # In this order: Dynamo must get no further, and most calls are of a layer inside a traced one.
            if is_compiling is not None and (torch.compiler.is_dynamo_compiling() or is_compiling()):
                return call(self, *args, **kwargs)
            if api.inside_explicit_task() or (span := _begin(self, args, kwargs)) is None:
                return call(self, *args, **kwargs)
            return api.traced_call(span, call, (self, *args), kwargs)

        return traced

    def keep_out_of_dynamo(eval_frame: Any) -> None:
        """Exempt the wrapper. Compiled as a frame of its own, it would soon meet the limit on recompiling."""
        nonlocal is_compiling
        with hooks.expecting_shape():
            eval_frame.skip_code(trace_calls(len).__code__)
            is_compiling = torch._C._dynamo.eval_frame.get_eval_frame_callback

    hooks.patch(module.Module, "__call__", trace_calls)
    api.when_imported("torch._dynamo.eval_frame", keep_out_of_dynamo)


def _begin(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> api.Span | None:
    try:
        if not api.is_on() or api.setting_up.is_active or (names := _names_of(module)) is None:
            return None
        if (torch := modules["torch"])._C._current_graph_task_id() != -1:  # a checkpointed layer, in a backward pass
            return None
        if (stream := api.stream_of_module(module, args, kwargs)) is not False:
            api.note_device_work(stream)
        has_gradients = torch.is_grad_enabled()
        api.training.before_model_call(id(module), id(type(module)), has_gradients, module.training)
        span = api.begin_task(names, args, kwargs, api.rows_of(api.subject_of(args, kwargs, lists=False)), stream)
        if has_gradients:
            api.training.note_forward(span)
        return span
    except Exception:
        api.report_fault()
        return None


def _names_of(module: Any) -> tuple[str, str, str | None] | None:
    """The model, action and function of a module's task, or None if the call is not one."""
    if "torch._dynamo" in modules and (modules["torch"].compiler.is_compiling() or _is_compiled_graph(module)):
        return None
    while (inside := _WRAPPERS.get(type(module).__name__)) is not None and inside in module._modules:
        module = module._modules[inside]
    kind = type(module)
    if kind.__name__.endswith(("ScriptModule", "TracedModule")):
        return getattr(module, "original_name", kind.__name__), "forward", None
    if api.is_traced(vars(module).get("forward") or kind.forward):
        return None
    if (names := _names.get(kind)) is None:
        names = _names[kind] = kind.__name__, "forward", f"{kind.__module__}.{kind.__qualname__}.forward"
    return names


def _is_compiled_graph(module: Any) -> bool:
    """Whether it is a piece of a compiled function, and so no model of the program's."""
    if "_graph" not in vars(module):
        return False
    frame = _getframe(1)
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith((__name__, "torch.fx.")):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("torch._")
