"""Note the parts of a PyTorch training step: data, backward, the optimiser, saving, and waits for other ranks."""

import functools
import threading
from collections.abc import Callable
from sys import _getframe, modules
from typing import Any

from gputrace.integrations import api
from gputrace.integrations.api import training

Function = Callable[..., Any]


class _Stepping(threading.local):
    """The outermost call of an optimiser's `step`. One optimiser may call another's."""

    part: Any = None
    depth = 0


_stepping = _Stepping()
_script_builtins: list[Function] = []  # kept, so that no other function gets their addresses


def _call_guarded(work: Function, *args: Any) -> Any:
    """Call gputrace's own code, so that it cannot raise into the program and Dynamo does not compile it."""
    set_callback = modules["torch"]._C._dynamo.eval_frame.set_eval_frame if "torch._dynamo" in modules else None
    callback = set_callback(None) if set_callback else None
    try:
        return None if set_callback and modules["torch"].compiler.is_compiling() else work(*args)
    except RecursionError:
        return None
    except Exception:
        api.report_fault()
        return None
    finally:
        if set_callback:
            set_callback(callback)


def _around(original: Function, begin: Function, end: Function = lambda part, _: part.leave()) -> Function:
    """Wrap a function. `begin` gets its arguments. `end` gets what that returned, and whether the call succeeded."""

    @functools.wraps(original)
    def traced(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        if (begun := _call_guarded(begin, args, kwargs)) is None:
            return original(*args, **kwargs)
        has_succeeded = False
        try:
            result = original(*args, **kwargs)
            has_succeeded = True
            return result
        except Exception as error:
            _call_guarded(training.note_error, error)
            raise
        finally:
            _call_guarded(end, begun, has_succeeded)

    return traced


def _as_part(kind: str) -> Callable[[Function], Function]:
    return lambda original: _around(original, lambda *_: training.begin_part(kind))


def _before_step(optimiser: Any, args: Any, kwargs: Any) -> None:
    if not ("torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling()):
        _call_guarded(_begin_hooked_step, optimiser)


def _after_step(optimiser: Any, args: Any, kwargs: Any) -> None:
    if not ("torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling()):
        _call_guarded(_end_step, id(optimiser))


def _begin_hooked_step(optimiser: Any) -> None:
    if _stepping.depth:  # a step that raised has called no hook, so the stack must show that one is still open
        frame: Any = _getframe(4)
        while frame is not None and not frame.f_code.co_filename.endswith(("optim/optimizer.py", "grad_scaler.py")):
            frame = frame.f_back
        if frame is None:
            _stepping.depth = 1
            _end_step(None)
    _begin_step(optimiser)


def _begin_step(optimiser: Any) -> int:
    if not _stepping.depth:
        groups = getattr(optimiser, "param_groups", None)
        _stepping.part = training.begin_optimiser(api.stream_of_array(groups and next(iter(groups[0]["params"]), None)))
    _stepping.depth += 1
    return id(optimiser)


def _end_step(address: int | None) -> None:
    _stepping.depth = max(_stepping.depth - 1, 0)
    if not _stepping.depth and (part := _stepping.part) is not None:
        _stepping.part = None
        training.end_optimiser(part, address)


class _StepHooks:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._handles: list[Any] = []

    def apply(self) -> None:
        self._handles = self._handles or [
            self._module.register_optimizer_step_pre_hook(_before_step),
            self._module.register_optimizer_step_post_hook(_after_step),
        ]

    def undo(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def install_optimisers(module: Any, hooks: api.Hooks) -> None:
    def begin_zeroing(*_: Any) -> Any:
        training.note_zeroed_gradients()
        return training.begin_part("optimizer")

    def note_new(*_: Any) -> None:
        if not _stepping.depth:
            training.note_new_optimiser()

    hooks.add(_StepHooks(module))
    hooks.patch(module.Optimizer, "__init__", lambda init: _around(init, note_new))
    hooks.patch(module.Optimizer, "zero_grad", lambda zero: _around(zero, begin_zeroing))


def install_scalers(module: Any, hooks: api.Hooks) -> None:
    """A step whose gradients overflowed never reaches its optimiser, and is a step all the same."""

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        return _begin_step(args[1] if len(args) > 1 else kwargs.get("optimizer"))

    def end(address: int, has_succeeded: bool) -> None:
        _stepping.depth = _stepping.depth if has_succeeded else 1
        _end_step(address if has_succeeded else None)

    hooks.patch(module.GradScaler, "step", lambda step: _around(step, begin, end))


def install_backward(autograd: Any, hooks: api.Hooks) -> None:
    torch = modules["torch"]

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch._C._current_graph_task_id() != -1:  # inside another, perhaps on one of the engine's own threads
            return None
        loss, fills_gradients = next(iter(args[0]), None), bool(kwargs.get("accumulate_grad"))
        if (part := training.begin_backward(api.stream_of_array(loss), fills_gradients)) is None:
            return None
        return part, fills_gradients, _watch_reduction(torch, loss, part) if fills_gradients else None

    def end(begun: Any, has_succeeded: bool) -> None:
        part, fills_gradients, handle = begun
        if handle is not None:
            handle.remove()
        training.end_backward(part, fills_gradients and has_succeeded)

    def keep_out_of_dynamo(eval_frame: Any) -> None:
        with hooks.expecting_shape():
            for function in (_around(len, len), _call_guarded, _before_step, _after_step):
                eval_frame.skip_code(function.__code__)

    # `backward` and `grad` both call this. They cannot be replaced, as tensor subclasses know them by identity.
    hooks.patch(autograd, "_engine_run_backward", lambda run: _around(run, begin, end))
    api.when_imported("torch._dynamo.eval_frame", keep_out_of_dynamo)


def _watch_reduction(torch: Any, loss: Any, part: Any) -> Any:
    """Note when the gradients are computed. After that, the callback of DDP waits for the other ranks."""
    distributed, compiled = modules.get("torch.distributed"), modules.get("torch._dynamo.compiled_autograd")
    if not getattr(distributed, "is_initialized", bool)() or getattr(compiled, "compiled_autograd_enabled", False):
        return None
    if getattr(loss, "grad_fn", None) is None or not loss.is_cpu:  # on a GPU it is the stream that waits
        return None
    computed = functools.partial(_call_guarded, part.wait_for_ranks)
    # The engine calls them in order, and this one is queued before any gradient is ready.
    queue = functools.partial(torch.autograd.Variable._execution_engine.queue_callback, computed)
    return loss.grad_fn.register_prehook(lambda _: queue())


def install_loaders(module: Any, hooks: api.Hooks) -> None:
    def begin_epoch(*_: Any) -> Any:
        training.note_new_epoch()
        return training.begin_part("data")

    hooks.patch(module.DataLoader, "__iter__", lambda begin: _around(begin, begin_epoch))
    hooks.patch(module._BaseDataLoaderIter, "__next__", _as_part("data"))


def install_saving(torch: Any, hooks: api.Hooks) -> None:
    def wrap(original: Function) -> Function:
        # TorchScript knows its built-in functions by address, and would try to compile any other.
        traced, builtins = _as_part("checkpoint")(original), torch.jit._builtins
        if (operator := builtins._find_builtin(original)) is not None:
            builtins._register_builtin(traced, operator)
            _script_builtins.append(traced)
        return traced

    hooks.patch(torch.serialization, "save", wrap)
    hooks.patch(torch, "save", lambda _: torch.serialization.save)  # one object, as pickle expects


def install_ddp(module: Any, hooks: api.Hooks) -> None:
    hooks.patch(module.DistributedDataParallel, "_distributed_broadcast_coalesced", _as_part("collective"))


def install_ranks(c10d: Any, hooks: api.Hooks) -> None:
    """A process that `torch.multiprocessing.spawn` started has no variable that gives its rank."""

    def note(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if args and args[0] is not None and args[0].size() > 1:
            api.note_rank(args[0].rank())

    hooks.patch(c10d, "_update_default_pg", lambda update: _around(update, note))


def install_hugging_face(module: Any, hooks: api.Hooks) -> None:
    hooks.patch(module.Trainer, "evaluate", _as_part("evaluation"))
    hooks.patch(module.Trainer, "_save_checkpoint", _as_part("checkpoint"))


def install_lightning(module: Any, hooks: api.Hooks) -> None:
    hooks.patch(module.Trainer, "save_checkpoint", _as_part("checkpoint"))
    hooks.patch(module._EvaluationLoop, "run", _as_part("evaluation"))


def install_safetensors(module: Any, hooks: api.Hooks) -> None:
    hooks.patch(module, "save_file", _as_part("checkpoint"))
