"""Make each call of transformers' `generate` one task, and each pass of its model an iteration."""

import functools
import inspect
import threading
from dataclasses import dataclass
from typing import Any

from gputrace.integrations import api
from gputrace.integrations.transformers_decoding import Decoding, is_token_ids
from gputrace.integrations.transformers_models import Args, Keywords, labels_of, observe

_LOOPS = ("_sample", "_beam_search", "_assisted_decoding")
_ENCODERS = (  # each version has some of these
    "_prepare_encoder_decoder_kwargs_for_generation",
    "_prepare_text_encoder_decoder_kwargs_for_generation",
    "_prepare_multimodal_encoder_kwargs_for_generation",
)
_INPUTS = ("inputs", "input_ids", "inputs_embeds", "input_features", "pixel_values")
_CANCELLATIONS = ("_GenerationCancelled",)  # how `transformers serve` stops for a client that has left


@dataclass(slots=True)
class _Generating:
    """The innermost call of `generate` on a thread."""

    call: api.GenerateCall | None  # None inside a step of another call, as an assistant's is
    inputs: object = None
    loop: Decoding | None = None


class _GeneratingThread(threading.local):
    current: _Generating | None = None


_thread = _GeneratingThread()


def install(utils: Any, hooks: api.Hooks) -> None:
    mixin = utils.GenerationMixin
    for name in _LOOPS:
        observe(hooks, mixin, name, functools.partial(_before_loop, name == "_assisted_decoding"))
    for name in [name for name in _ENCODERS if name in vars(mixin)]:
        observe(hooks, mixin, name, _before_encoder)
    observe(hooks, mixin, "_has_unfinished_sequences", _before_next_step)
    observe(hooks, utils.StoppingCriteriaList, "__call__", _before_criteria)
    if hasattr(utils, "DeferredStopCheck"):
        observe(hooks, utils.DeferredStopCheck, "__call__", _before_deferred_check)
    _hook_generate(mixin, mixin, hooks)
    hooks.patch(mixin, "__init_subclass__", lambda _: _hooking_subclasses(mixin, hooks))


def install_streamers(streamers: Any, hooks: api.Hooks) -> None:
    """Its queue carries text, which is no request for the next traced call of whoever reads it."""

    def before(args: Args, _: Keywords) -> api.After:
        return lambda _, error: None if error else api.queue_waits.ignore(args[0].text_queue)

    for kind in (streamers.TextIteratorStreamer, streamers.AsyncTextIteratorStreamer):
        observe(hooks, kind, "__init__", before)


def install_server(serving: Any, hooks: api.Hooks) -> None:
    """`transformers serve` repacks each request on its way from the server's process to the thread that generates."""
    if (runner := getattr(serving, "GenerateRunner", None)) is not None:
        for name in ("generate", "submit"):
            observe(hooks, runner, name, lambda *_: api.relay_taken_item())
        observe(hooks, runner, "cancel", lambda *_: api.forget_taken_items())


def _hook_generate(kind: type, mixin: type, hooks: api.Hooks) -> None:
    """Hook a class and its subclasses. A model such as Whisper has a `generate` that calls the mixin's many times."""
    method = vars(kind).get("generate")
    # A program's own class may be pickled by value, for a process that has no gputrace.
    if inspect.isfunction(method) and kind.__module__.startswith(("transformers.", "transformers_modules.")):
        before = functools.partial(_before_generate, f"{kind.__module__}.{kind.__qualname__}.generate", kind is mixin)
        if not inspect.isgeneratorfunction(inspect.unwrap(method)):
            hooks.patch(kind, "generate", lambda plain: api.as_hook(api.observed(plain, before, hooks.stand_down_for)))
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        _hook_generate(subclass, mixin, hooks)


def _hooking_subclasses(mixin: Any, hooks: api.Hooks) -> Any:
    if "__init_subclass__" in vars(mixin):
        raise TypeError("GenerationMixin has an __init_subclass__")

    def __init_subclass__(cls: Any, /, **kwargs: Any) -> None:
        super(mixin, cls).__init_subclass__(**kwargs)
        with hooks.expecting_shape():
            _hook_generate(cls, mixin, hooks)

    return classmethod(__init_subclass__)


def _before_generate(function: str, is_mixins: bool, args: Args, kwargs: Keywords) -> api.After | None:
    outer = _thread.current
    # With a paged cache it only makes requests for continuous batching, which are tasks themselves.
    if not args or (outer is None and (not api.is_on() or kwargs.get("cache_implementation") == "paged")):
        return None
    model = args[0]
    inputs = args[1] if len(args) > 1 else next((kwargs[key] for key in _INPUTS if kwargs.get(key) is not None), None)
    call: api.GenerateCall | None
    if outer is not None:
        call = outer.call if outer.loop is None else None
    else:
        name, attributes = labels_of(model)
        # Its iterations have the device's time, unless it has a loop of its own and so may have none.
        has_loop = not is_mixins or kwargs.get("custom_generate") is not None or not api.is_observed(model._sample)
        if (stream := has_loop and api.stream_of_module(model, (inputs,), {})) is not False:
            api.note_device_work(stream)
        call = api.GenerateCall((name, type(model).__name__, function), inputs, api.rows_of(inputs), stream)
        call.span.cancelled_by = _CANCELLATIONS
        call.describe(attributes)
    _thread.current = _Generating(call, inputs)

    def after(_: object, error: BaseException | None) -> None:
        _thread.current = outer
        if outer is None and call is not None:
            call.leave(error)

    return after


def _before_encoder(args: Args, _: Keywords) -> api.After | None:
    if (current := _thread.current) is None or current.call is None or current.loop is not None:
        return None
    inputs: Any = current.inputs
    sizes = [inputs.shape[1]] * inputs.shape[0] if is_token_ids(inputs) else [1] * (api.rows_of(inputs) or 1)
    step = current.call.begin_step(sizes, api.stream_of_module(args[0], (inputs,), {}))
    return None if step is None else lambda _, error: step.leave(error)


def _before_loop(has_drafts: bool, args: Args, options: Keywords) -> api.After | None:
    if (current := _thread.current) is None or current.call is None or current.loop is not None:
        return None
    # A model's own loop may call the mixin's in its own way, or with several codebooks for a token.
    if len(args) != 2 or not is_token_ids(args[1]) or not {"generation_config", "stopping_criteria"} <= options.keys():
        return None
    model, ids = args
    loop = Decoding(current.call, api.stream_of_module(model, (ids,), {}), ids, options, has_drafts)
    loop.begin(current.inputs if model.config.is_encoder_decoder else None, options)
    current.loop = loop

    def after(result: object, error: BaseException | None) -> None:
        current.loop = None
        loop.end(result, error)

    return after


def _current_loop() -> Decoding | None:
    return None if (current := _thread.current) is None else current.loop


def _before_next_step(*_: object) -> api.After | None:
    loop = _current_loop()
    return None if loop is None else lambda goes_on, _: loop.next_step(goes_on is True)


def _before_criteria(args: Args, _: Keywords) -> api.After | None:
    if (loop := _current_loop()) is None or len(args) < 2 or not loop.end_step(args[1]):
        return None
    return lambda is_done, error: None if error else loop.note_stopped(is_done)


def _before_deferred_check(args: Args, _: Keywords) -> api.After | None:
    loop = _current_loop()
    return None if loop is None else lambda *_: loop.defer(args[0].stop_reported)
