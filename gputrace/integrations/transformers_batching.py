"""Make each request of transformers' `ContinuousBatchingManager` one task, and each of its steps an iteration."""

import re
import threading
from collections import deque
from sys import modules
from typing import Any
from weakref import WeakKeyDictionary

from gputrace.integrations import api
from gputrace.integrations.transformers_models import Args, Keywords, labels_of, observe

_OLDEST = (5, 27)


class _BatchedRequest:
    """The task of a request, which is forked into several sequences if it asks for several."""

    def __init__(self, manager: Any, prompt: Any) -> None:
        name, attributes = labels_of(manager.model)
        function = f"{type(manager).__module__}.{type(manager).__qualname__}.add_request"
        self.task, self.span = api.enqueue_request((name, function), prompt, attributes)
        self.sequences: set[str] = set()  # the ids of those that are unfinished
        self.latest_update = -1  # that gave it a token


class _Batcher:
    """The open requests of one manager, and the steps that it has launched."""

    def __init__(self) -> None:
        self.requests: dict[str, _BatchedRequest] = {}  # by the id of each sequence
        self.launched: deque[api.Span | None] = deque()  # whose tokens asynchronous batching has yet to read
        self.updates = 0

    def add(self, request: _BatchedRequest, state: Any) -> None:
        request.sequences = {state.request_id, *[f"{state.request_id}__child#{n}" for n in range(state.num_children)]}
        request.span.action_id = str(state.request_id)
        self.requests.update(dict.fromkeys(request.sequences, request))

    def begin_step(self, batch: list[Any], stream: object) -> api.Span | None:
        sizes: dict[api.Span, int] = {}
        for scheduled in batch:
            if (request := self.requests.get(scheduled.state.request_id)) is not None:
                sizes[request.span] = sizes.get(request.span, 0) + scheduled.query_length
        return api.begin_step([*sizes], [*sizes.values()], stream) if sizes and api.is_on() else None

    def leave_launched(self, keep: int = 0) -> None:
        while len(self.launched) > keep:
            if (step := self.launched.popleft()) is not None:
                step.leave(None)

    def add_token(self, request: _BatchedRequest) -> None:
        if request.latest_update == self.updates and request.span.generation is not None:
            request.span.generation.earlier_tokens += 1  # another sequence's, of the same step, so there is no gap
        else:
            request.latest_update = self.updates
            request.task.token()

    def end(self, state: Any, error: BaseException | None = None, is_cancelled: bool = False) -> None:
        """End a sequence, and its request if that has no other."""
        if (request := self.requests.get(state.request_id)) is None:
            return
        # One that has yet to be forked takes the others with it.
        for sequence in [*request.sequences] if error is not None or state.num_children else [state.request_id]:
            request.sequences.discard(sequence)
            self.requests.pop(sequence, None)
        if is_cancelled:
            request.span.note_result("cancelled", None)
        if error is not None:
            request.task.fail(error)
        elif not request.sequences and request.span.result == "ok":
            request.task.complete()
        elif not request.sequences:
            request.task.cancel()


class _BatchingThread(threading.local):
    adding: tuple[_Batcher, _BatchedRequest] | None = None  # inside `add_request`
    serving: Any = None  # the router of the manager whose loop it runs


_thread = _BatchingThread()
_batchers: WeakKeyDictionary[Any, _Batcher] = WeakKeyDictionary()  # by the router, which all a manager's parts know


def install(library: Any, hooks: api.Hooks) -> None:
    manager, processor = library.ContinuousBatchingManager, library.ContinuousBatchProcessor
    if tuple(map(int, re.findall(r"\d+", modules["transformers"].__version__)[:2])) < _OLDEST:
        # Every program with a model imports this module, so only one that makes a manager is told.
        message = "transformers' continuous batching is not traced: gputrace supports {}.{} and later".format(*_OLDEST)
        observe(hooks, manager, "__init__", lambda *_: api.warn("continuous batching", message))
        return
    observe(hooks, manager, "add_request", _before_add)
    observe(hooks, library.RequestState, "__post_init__", _before_new_state)
    observe(hooks, manager, "cancel_request", lambda *_: api.forget_taken_items())
    observe(hooks, manager, "warmup", _before_setting_up)
    observe(hooks, manager, "_get_batch_processor", _before_setting_up)
    observe(hooks, processor, "prepare_next_batch", _before_scheduling)
    observe(hooks, processor, "_generation_step", _before_step)
    observe(hooks, library.RequestState, "update_and_check_completion", _before_token)
    observe(hooks, library.Scheduler, "clear_cancelled_requests", _before_cancelling)
    observe(hooks, library.OutputRouter, "fail_and_deliver", _before_failing)
    observe(hooks, processor, "update_batch", _before_update)


def _before_add(args: Args, kwargs: Keywords) -> api.After | None:
    prompt = args[1] if len(args) > 1 else kwargs.get("input_ids")
    if not api.is_on() or not hasattr(prompt, "__len__") or not (manager := args[0]).is_tp_driver:
        return None
    batcher = _batchers.get(manager.output_router) or _batchers.setdefault(manager.output_router, _Batcher())
    request = _BatchedRequest(manager, prompt)
    _thread.adding = batcher, request

    def after(request_id: str | None, error: BaseException | None) -> None:
        _thread.adding = None
        if request_id is None:
            for sequence in request.sequences:
                batcher.requests.pop(sequence, None)
            request.task.fail(error or "the manager has stopped taking requests")

    return after


def _before_new_state(args: Args, _: Keywords) -> None:
    """Learn the request's id before it is queued: the manager may finish it before `add_request` returns."""
    if (adding := _thread.adding) is not None:
        _thread.adding = None
        adding[0].add(adding[1], args[0])


def _before_setting_up(*_: object) -> api.After:
    """The manager runs its model to size the cache and to capture graphs, which serves no request."""
    before, api.setting_up.is_active = api.setting_up.is_active, True
    return lambda *_: setattr(api.setting_up, "is_active", before)


def _before_scheduling(args: Args, _: Keywords) -> api.After | None:
    _thread.serving = router = args[0].output_router

    def after(has_batch: bool | None, _: object) -> None:
        # With nothing to launch, the manager leaves its last step unread until the next request.
        if not has_batch and (batcher := _batchers.get(router)) is not None:
            batcher.leave_launched()

    return after


def _before_step(args: Args, _: Keywords) -> api.After | None:
    processor, model = args
    if (batcher := _batchers.get(processor.output_router)) is None:
        return None
    tensors, is_async = processor.inputs_and_outputs, processor.use_async_batching
    batch = (tensors.io_pairs[tensors.current_pair].host_io if is_async else tensors).requests_in_batch
    stream = tensors.compute_stream if model.device.type == "cuda" else api.stream_of_module(model, (), {})
    step = batcher.begin_step(batch, stream)

    def after(_: object, error: BaseException | None) -> None:
        if is_async and error is None and not (step and step.timings):
            # With no events on its stream, only the reading of its tokens shows that it has ended.
            batcher.launched.append(step)
        elif step is not None:
            step.leave(error)

    return after


def _before_update(args: Args, _: Keywords) -> api.After | None:
    if (batcher := _batchers.get(args[0].output_router)) is None:
        return None
    batcher.updates += 1
    return lambda *_: batcher.leave_launched(keep=1)


def _before_token(args: Args, _: Keywords) -> api.After | None:
    state, batcher = args[0], _serving()
    if batcher is None or (request := batcher.requests.get(state.request_id)) is None:
        return None
    batcher.leave_launched(keep=1)
    before = len(state.generated_tokens)

    def after(is_finished: bool | None, _: object) -> None:
        if len(state.generated_tokens) > before:
            batcher.add_token(request)
        if is_finished:
            batcher.end(state)

    return after


def _before_cancelling(*_: object) -> api.After | None:
    def after(states: list[Any] | None, _: object) -> None:
        if states and (batcher := _serving()) is not None:
            for state in states:
                batcher.end(state, is_cancelled=True)

    return after


def _before_failing(args: Args, _: Keywords) -> None:
    router, state, error = args
    if (batcher := _batchers.get(router)) is not None:
        batcher.end(state, error)


def _serving() -> _Batcher | None:
    return None if _thread.serving is None else _batchers.get(_thread.serving)
