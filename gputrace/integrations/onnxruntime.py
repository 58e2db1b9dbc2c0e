"""Make each run of an ONNX Runtime session a task. It has no device times, as the session hides its streams."""

import functools
from concurrent.futures import Future
from pathlib import PurePath
from typing import Any

from gputrace.integrations import api

# What exporters call any graph, and folders that hold any model.
_UNNAMED = ("", "graph", "main_graph", "model", "models", "onnx", "tf2onnx", "torch-jit-export", "torch_jit")


def install(onnxruntime: Any, hooks: api.Hooks) -> None:
    session = onnxruntime.InferenceSession
    for name in ("run", "run_with_ort_values", "run_with_iobinding"):
        hooks.patch(session, name, lambda method: api.hook_method(method, _describe))
    hooks.patch(session, "run_async", lambda method: api.hook_method(method, _describe, _call_until_callback))


def _describe(session: Any, /, *args: Any, **kwargs: Any) -> api.ModelCall:
    feed = args[1] if len(args) > 1 else kwargs.get("input_feed", kwargs.get("input_dict_ort_values"))
    first: Any = next(iter(api.values_of(feed)), None)
    if type(first).__name__ == "OrtValue":
        size = next(iter(first.shape()), None) if first.is_tensor() else None
    else:
        size = api.rows_of(first)
    graph = getattr(vars(session).get("_model_meta"), "graph_name", "")
    return api.ModelCall(_name_of(vars(session).get("_model_path") or "", graph) or type(session).__name__, feed, size)


@functools.lru_cache(1024)
def _name_of(path: str, graph: str) -> str | None:
    """The file's name; or for `model.onnx` and a model in memory, that of its repository, graph or folder."""
    file = PurePath(path)
    if repository := api.hub_name(path):
        return repository if file.stem == "model" else f"{repository}:{file.stem}"
    folders = [folder.name for folder in file.parents if not folder.name.isdigit()]  # a number is a version
    return next((name for name in (file.stem, graph, *folders[:2]) if name not in _UNNAMED), None)


def _call_until_callback(span: api.Span | None, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `run_async`, and keep its task open until the session calls back."""
    callback: Any = args[3] if len(args) > 3 else kwargs.get("callback")
    if span is None or not callable(callback):
        return api.traced_call(span, method, args, kwargs)
    outcome: Future[None] = Future()

    def finished(results: object, user_data: object, error: str) -> Any:
        outcome.set_exception(RuntimeError(error)) if error else outcome.set_result(None)
        return callback(results, user_data, error)

    api.complete_when(span, outcome)
    if len(args) > 3:
        return api.traced_call(span, method, (*args[:3], finished, *args[4:]), kwargs)
    return api.traced_call(span, method, args, kwargs | {"callback": finished})
