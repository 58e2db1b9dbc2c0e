"""Which CUDA device holds a call's arrays, or a module's weights. Only attributes are read, never data."""

import sys
from collections.abc import Mapping
from typing import Any

from gputrace.capture import device_timing
from gputrace.core.arguments import is_array, members_of
from gputrace.core.span import Span
from gputrace.cuda.streams import CurrentOn
from gputrace.process.logs import warn

CPU = -1

_MOST_MODULES = 128
_ALWAYS_CHECKED, _CHECKED_EVERY = 100, 61  # a prime, so that calls which take turns at the devices are all seen


def device_of(value: Any) -> int | None:
    """The ordinal of a PyTorch or CuPy array's device, or CPU for a tensor in host memory. None for anything else."""
    if not is_array(type(value)):
        return None
    try:
        place = value.device
        if type(place).__module__.startswith("cupy"):
            return int(place.id)
        return int(place.index) if place.type == "cuda" else CPU if place.type == "cpu" else None
    except Exception:  # NumPy's and JAX's
        return None


def device_of_arguments(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int | None:
    """The device of the first CUDA array among the arguments, or in a container of theirs."""
    for given in (*args, *kwargs.values()):
        for value in (given,) if is_array(type(given)) else members_of(given):
            if (ordinal := device_of(value)) is not None and ordinal != CPU:
                return ordinal
    return None


def device_of_weights(module: Any) -> int | None:
    """Where a `torch.nn.Module` keeps its first weight; or its last, as an embedding may have been left on the CPU."""
    first = _first_weight(module, -1)
    return _first_weight(module, 1) if first == CPU else first


def _first_weight(module: Any, step: int) -> int | None:
    # `parameters()` costs several times as much, and a subclass may override it.
    waiting = [module]
    for _ in range(_MOST_MODULES):
        if not waiting:
            break
        if (module := waiting.pop()) is not None:
            if module._buffers and (found := device_of(next(iter(module._buffers.values())))) not in (None, CPU):
                return found
            for weight in module._parameters.values():
                if weight is not None:
                    return device_of(weight)
            waiting += list(module._modules.values())[::step]
    return None


def stream_of_module(module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> object:
    """The current stream of the device that holds its weights, or else its input. False if it runs on the CPU."""
    torch = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return None
    ordinal = of_weights = device_of_weights(module)
    if ordinal is None or ordinal == CPU:
        ordinal = device_of_arguments(args, kwargs)
    if ordinal is not None:
        return CurrentOn(ordinal)
    # Offloaded weights move during the call. A build with no CUDA has every tensor on the CPU, so that says nothing.
    is_on_cpu = of_weights == CPU and torch.version.cuda and "_hf_hook" not in vars(module)
    return False if is_on_cpu else None


def check_stream(span: Span, args: tuple[Any, ...], kwargs: Mapping[str, Any], stream: object) -> None:
    """Warn if a timed call's arrays are on another device than the stream that it is timed on.

    That costs as much as the rest of the task, so after a function's first calls only some are looked at.
    """
    site = span.site
    if site.checks_to_skip > 0:
        site.checks_to_skip -= 1
        return
    site.checks += 1
    site.checks_to_skip = 0 if site.checks < _ALWAYS_CHECKED else _CHECKED_EVERY - 1
    try:
        if not device_timing.has_several_devices() or (ordinal := device_of_arguments(args, kwargs)) is None:
            return
        if ordinal != (timed := span.timings[0].context.ordinal) and not (
            type(stream) is CurrentOn and stream.device == timed
        ):
            warn(
                ("other device", span.site.function, ordinal),
                f"{span.site.function} was given tensors on cuda:{ordinal}, but is timed on a stream of cuda:{timed}, "
                f"so its GPU time leaves out its work on cuda:{ordinal}. Give stream=, or make that device current",
            )
    except Exception:  # another thread changed a container, or ended the task
        return


def stream_of_array(value: Any) -> object:
    """The current stream of the device that holds an array, or False if the host does."""
    ordinal = device_of(value)
    return False if ordinal is None or ordinal == CPU else CurrentOn(ordinal)
