"""Make each outermost call of a `torch.nn.Module` a task."""

import functools
from sys import _getframe, modules
from typing import Any
from weakref import WeakKeyDictionary

from gputrace.capture import device_use, placement
from gputrace.capture.arguments import rows_of, subject_of
from gputrace.core.buffer import buffer
from gputrace.core.entry import Site
from gputrace.core.span import State
from gputrace.cuda.streams import CurrentOn
from gputrace.integrations import api
from gputrace.process.import_hooks import when_imported
from gputrace.process.threads import report_fault

_WRAPPERS = {"OptimizedModule": "_orig_mod", "DataParallel": "module", "DistributedDataParallel": "module"}

_sites: WeakKeyDictionary[type, Site] = WeakKeyDictionary()


def attach(module: Any) -> None:
    call = module.Module.__call__
    torch = modules["torch"]
    dynamo_loaded = False

    def traced(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # In this order: Dynamo must get no further, and most calls are of a layer inside a traced one.
        if dynamo_loaded and (torch.compiler.is_dynamo_compiling() or frame_hook()):
            return call(self, *args, **kwargs)
        if api.inside_explicit_task() or (state := _begin(self, args, kwargs)) is None:
            return call(self, *args, **kwargs)
        try:
            result = call(self, *args, **kwargs)
        except BaseException as error:
            state.leave(error)
            raise
        state.leave(None)
        return result

    def frame_hook() -> object:
        return None

    def keep_out_of_dynamo(eval_frame: Any) -> None:
        """Compiled as a frame of its own, the one wrapper of all modules would soon meet the limit on recompiling."""
        nonlocal dynamo_loaded, frame_hook
        dynamo_loaded = True
        eval_frame.skip_code(traced.__code__)
        frame_hook = torch._C._dynamo.eval_frame.get_eval_frame_callback

    module.Module.__call__ = functools.wraps(call)(traced)
    when_imported("torch._dynamo.eval_frame", keep_out_of_dynamo)


def _begin(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> State | None:
    try:
        if not buffer.on or (site := _site_of(module)) is None:
            return None
        if (stream := _stream_of(module, args, kwargs)) is not False:
            device_use.note_work(stream)
        return api.begin(site, rows_of(subject_of(args, kwargs, lists=False)), args, kwargs, stream)
    except Exception:
        report_fault()
        return None


def _stream_of(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """The current stream of the device that holds its weights, or else its input. False if it runs on the CPU."""
    torch = modules["torch"]
    if not torch.cuda.is_initialized():
        return None
    ordinal = of_weights = placement.device_of_weights(module)
    if ordinal is None or ordinal == placement.CPU:
        ordinal = placement.device_of_arguments(args, kwargs)
    if ordinal is not None:
        return CurrentOn(ordinal)
    # Offloaded weights move during the call. A build with no CUDA has every tensor on the CPU, so that says nothing.
    is_on_cpu = of_weights == placement.CPU and torch.version.cuda and "_hf_hook" not in vars(module)
    return False if is_on_cpu else None


def _site_of(module: Any) -> Site | None:
    if "torch._dynamo" in modules and (modules["torch"].compiler.is_compiling() or _is_compiled_graph(module)):
        return None
    while (inside := _WRAPPERS.get(type(module).__name__)) is not None and inside in module._modules:
        module = module._modules[inside]
    kind = type(module)
    if kind.__name__.endswith("ScriptModule") or kind.__name__.endswith("TracedModule"):
        return api.site_of(getattr(module, "original_name", kind.__name__), "forward", None)
    if api.is_traced(vars(module).get("forward") or kind.forward):
        return None
    if (site := _sites.get(kind)) is None:
        site = _sites[kind] = api.site_of(kind.__name__, "forward", f"{kind.__module__}.{kind.__qualname__}.forward")
    return site


def _is_compiled_graph(module: Any) -> bool:
    """A piece of a compiled function, which is no model of the program's."""
    if "_graph" not in vars(module):
        return False
    frame = _getframe(1)
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith((__name__, "torch.fx.")):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("torch._")
