"""Make each `encode` and `predict` of sentence-transformers one task, which includes the tokenising."""

from pathlib import PurePath
from typing import Any
from weakref import WeakKeyDictionary

from gputrace.integrations import api

_names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def install(library: Any, hooks: api.Hooks) -> None:
    later = [vars(library)[name] for name in ("SparseEncoder", "MultiVectorEncoder") if name in vars(library)]
    for encoder in (library.SentenceTransformer, *later):
        for name in ("encode", "encode_query", "encode_document"):
            if name == "encode" or hasattr(encoder, name):
                hooks.patch(encoder, name, lambda method: api.hook_method(method, _describe))
    hooks.patch(library.CrossEncoder, "predict", lambda method: api.hook_method(method, _describe_pairs))


def _describe(model: Any, /, *args: Any, **kwargs: Any) -> api.ModelCall:
    inputs = args[0] if args else kwargs.get("inputs", kwargs.get("sentences"))
    size = 1 if isinstance(inputs, str) else len(inputs) if type(inputs) is tuple else api.rows_of(inputs)
    return api.ModelCall(_name_of(model), inputs, size, api.stream_of_module(model, (), {}))


def _describe_pairs(model: Any, /, *args: Any, **kwargs: Any) -> api.ModelCall:
    call = _describe(model, *args, **kwargs)
    inputs: Any = call.inputs
    is_one_pair = type(inputs) in (list, tuple) and inputs and isinstance(inputs[0], str)
    return call._replace(size=1) if is_one_pair else call


def _name_of(model: Any) -> str:
    """The name that its transformer was loaded by, as a service's models all have the same class."""
    if type(model).__hash__ is None:  # a dataclass
        return type(model).__name__
    if (name := _names.get(model)) is None:
        path = str(next(filter(None, (vars(module).get("name_or_path") for module in model.modules())), ""))
        name = _names[model] = api.hub_name(path) or PurePath(path).name or type(model).__name__
    return name
