"""Find the steps of a loop that does not mark them, from its calls of data loaders, models and optimisers."""

from __future__ import annotations

from sys import _getframe
from time import monotonic_ns

from gputrace.capture.steps import MOST_CHILDREN, PartSpan, StepSpan, begin_loop, is_serving, loop_here, open_step
from gputrace.core.buffer import buffer
from gputrace.core.call_stack import stack_from
from gputrace.core.loops import PARTS, Loop, Timeline, loops, on_abandon
from gputrace.core.sites import site_for
from gputrace.core.span import Span, get_innermost

_SITE = site_for(None, "train", None, None, None, None)
_MOST_MODELS = 256
_PAUSE_NS = 20_000_000  # between two calls, beyond which they are more like serving than evaluation
_RECENT_NS = 10_000_000_000  # within which a backward pass is taken to be that of the last forward call
_STACK_EVERY_NS = 20_000_000  # so that quick steps seldom pay for one


class _Process:
    has_optimiser = False
    last_forward: Span | None = None  # while there is no loop; a span holds nothing of the program's


class Training:
    """Where one loop's steps end. Models and optimisers are known by their addresses, so that none is kept alive."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.has_trained = False  # until its first backward pass or optimiser step, it may be any loop
        self.has_backward = False  # in the open step
        self.leader: int | None = None  # the optimiser that steps most often
        self.others: set[int] = set()  # those that have stepped in the open step
        self.trained_models: set[int] = set()
        self.optimiser_since_ns = self.evaluating_since_ns = 0
        self.ungraded_since_ns = 0  # the start of the calls without gradients that are the latest
        self.trained_classes: set[int] = set()
        self.ungraded: set[int] = set()  # the models called without gradients in the open step
        self.routine: set[int] = set()  # and those of the step before, such as a teacher
        self.has_evaluated = False  # between two steps
        self._stack_due_ns = 0
        self.likely_end: Timeline | None = None  # the open step as far as it counts, unless training goes on

    def begin_step(self, start_ns: int | None = None) -> None:
        if start_ns is None:
            self.loop.cut()
        open_step(self.loop, StepSpan(_SITE), start_ns or self.loop.since_ns)

    def end_step(self) -> None:
        self.has_backward, self.evaluating_since_ns, self.ungraded_since_ns = False, 0, 0
        self.others.clear()
        self.routine, self.ungraded, self.likely_end = self.ungraded, set(), None
        if not self.loop.is_manual and self.loop.step is not None:
            self.loop.step.close(self.loop)
            self.begin_step(self.loop.since_ns)
            if self.loop.since_ns >= self._stack_due_ns:
                self._stack_due_ns = self.loop.since_ns + _STACK_EVERY_NS
                self.loop.step_ended_at = stack_from(_getframe(1))

    def end_loop(self) -> None:
        """End the open step, which is what follows the last. It has no natural end, so its last part gives one."""
        loop = self.loop
        if loop.is_manual or (step := loop.step) is None:
            return
        loop.step, timeline = None, self.likely_end or loop.cut()
        if self.has_trained and (timeline[0] or step.children):
            is_whole = self.has_backward and self.leader is None
            step.kind = "step" if is_whole or step.result == "failed" else "remainder"
            step.close(loop, timeline[0][-1][1] if timeline[0] else step.enqueued_ns, timeline)
        else:
            step.discard()

    def note_likely_end(self) -> None:
        """Note that the thread turns to what may be other work. If it never trains again, the run ends here."""
        if self.likely_end is None:
            self.likely_end = self.loop.segments[:], dict(self.loop.earlier_ns), self.loop.earlier_until_ns

    def note_serving(self) -> None:
        self.note_likely_end()
        self.loop.is_watched = False

    def note_training(self) -> None:
        self.has_trained = self.loop.is_watched = True
        self._resume()

    def note_saving(self) -> None:
        if self.loop.is_watched:  # the last checkpoint may follow the wait that found the end of the data
            self._resume()

    def _resume(self) -> None:
        self.has_evaluated |= bool(self.evaluating_since_ns)
        self.evaluating_since_ns, self.ungraded_since_ns, self.likely_end = 0, 0, None

    def note_closure(self) -> None:
        """Count an optimiser's step up to its first backward pass as the forward pass, which its closure was."""
        loop, since_ns = self.loop, self.optimiser_since_ns
        if since_ns and loop.open and loop.open[-1] is PARTS["optimizer"]:
            loop.leave(loop.enter(PARTS["forward"]))
            loop.cover(since_ns, PARTS["forward"])
        self.optimiser_since_ns = 0

    def note_optimiser(self, address: int) -> None:
        """Note an optimiser's step. Of several optimisers, the one that does so most often ends the steps."""
        self.note_training()
        if self.leader in (None, address) or address in self.others:
            self.leader = address
            self.end_step()
        else:
            self.others.add(address)

    def kind_of_call(self, model: int, its_class: int, has_gradients: bool, is_training: bool) -> str:
        """Tell evaluation from a forward pass, of which a frozen teacher's call is one."""
        loop, segments = self.loop, self.loop.segments
        if has_gradients:
            if is_training or not self.has_trained:  # a server may well have left gradients on
                self._resume()
                loop.is_watched |= _Process.has_optimiser
            self.evaluating_since_ns = self.ungraded_since_ns = 0
            if len(self.trained_models) < _MOST_MODELS:
                self.trained_models.add(model)
                self.trained_classes.add(its_class)
            return "forward"
        if not (self.trained_models or self.has_trained or loop.is_manual):
            loop.is_watched = False  # it may never train, and its tasks would then name a parent that has no record
        if len(self.ungraded) < _MOST_MODELS:
            self.ungraded.add(model)
        has_fetched = bool(segments) and segments[-1][2] is PARTS["data"]
        is_next_batch = has_fetched and self.ungraded_since_ns
        self.ungraded_since_ns = self.ungraded_since_ns or (segments[-1][0] if has_fetched else monotonic_ns())
        is_copy = its_class in self.trained_classes and loop.steps and model not in self.routine  # as an EMA is
        if self.evaluating_since_ns:
            if not (has_fetched or self.has_evaluated) and monotonic_ns() - loop.since_ns > _PAUSE_NS:
                self.note_likely_end()
        elif is_next_batch or (not is_training and (model in self.trained_models or is_copy)):
            self.evaluating_since_ns = self.ungraded_since_ns
        return "evaluation" if self.evaluating_since_ns else "forward"


def _training_here(may_begin: bool, start_ns: int | None = None) -> Training | None:
    if not buffer.on:
        return None
    if (loop := loop_here()) is None and not may_begin:
        return None
    # A request may take gradients, as for a saliency map, and is no step of a loop.
    if (loop is None or not loop.is_manual) and is_serving(get_innermost()):
        return None
    if loop is None and (loop := begin_loop()) is None:
        return None
    if loop.training is None:
        loop.training = Training(loop)
        if not loop.is_manual:
            loop.is_watched = _Process.has_optimiser
            loop.training.begin_step(start_ns)
    training: Training = loop.training
    return training


def _restart(training: Training) -> None:
    if not training.loop.is_manual and all(cause.kind == "work" for cause in training.loop.open):
        training.note_likely_end()  # a task that is open belongs to the next run
        training.end_loop()
        loops.pop(training.loop.worker, None)


def note_new_optimiser() -> None:
    """Begin another run, as an optimiser was made."""
    _Process.has_optimiser = True
    if (training := _training_here(False)) is not None and not training.has_backward:
        _restart(training)


def note_new_epoch() -> None:
    """Note that a data loader begins. Before any training, the first step begins with it."""
    if (training := _training_here(False)) is not None and not training.has_trained:
        _restart(training)
    _training_here(True)


def before_model_call(model: int, its_class: int, has_gradients: bool, is_training: bool) -> None:
    """Say what the task that begins next is."""
    if (loops or _Process.has_optimiser) and (training := _training_here(has_gradients and _Process.has_optimiser)):
        kind = "forward" if training.loop.open else training.kind_of_call(model, its_class, has_gradients, is_training)
        training.loop.next_task = PARTS[kind]


def note_forward(span: Span) -> None:
    _Process.last_forward = span


class OpenPart:
    """A part of a step that has begun."""

    __slots__ = ("_depth", "_span", "training")

    def __init__(self, training: Training, kind: str, stream: object) -> None:
        loop, self.training, self._span = training.loop, training, None
        if kind == "checkpoint":
            training.note_saving()
        self._depth = loop.enter(PARTS[kind])
        step = loop.step
        if stream is not _NO_SPAN and step is not None and len(step.children) < MOST_CHILDREN:
            self._span = PartSpan(kind, step, None)
            self._span.enter_aside(stream)

    def wait_for_ranks(self) -> None:
        """Make the rest of this part a collective."""
        self.training.loop.enter(PARTS["collective"])

    def leave(self) -> None:
        if self._span is not None:
            self._span.leave(None)
        self.training.loop.leave(self._depth)


_NO_SPAN = object()  # that of a part with no device work is made when its step ends


def begin_part(kind: str) -> OpenPart | None:
    """Begin a part that only the host takes time for, if this thread has a loop."""
    training = _training_here(False) if loops else None
    return None if training is None else OpenPart(training, kind, _NO_SPAN)


def begin_wait_for_item() -> OpenPart | None:
    """Begin the data part of a loop that trains and takes its data from a queue."""
    training = _training_here(False) if loops else None
    if training is None or not ((training.has_trained and training.loop.is_watched) or training.loop.is_manual):
        return None
    if not training.loop.open:  # it may as well be waiting for its next job
        training.note_likely_end()
    return OpenPart(training, "data", _NO_SPAN)


def begin_backward(stream: object, fills_gradients: bool) -> OpenPart | None:
    """Begin a backward pass. One that only returns its gradients does not show that a loop trains."""
    forward, start_ns = _Process.last_forward, None
    if forward is not None and loop_here() is None and monotonic_ns() - (forward.completed_ns or 0) < _RECENT_NS:
        start_ns = forward.started_ns
    if (training := _training_here(fills_gradients, start_ns)) is None:
        return None
    if start_ns is not None and forward is not None:
        training.loop.segments.append((start_ns, forward.completed_ns or start_ns, PARTS["forward"]))
    if fills_gradients:
        _Process.last_forward = None  # or a later loop whose forward pass is unseen would begin with this one's
        training.note_closure()
        training.note_training()
    return OpenPart(training, "backward", stream if training.has_trained or training.loop.is_manual else _NO_SPAN)


def end_backward(part: OpenPart, has_filled_gradients: bool) -> None:
    part.leave()
    part.training.has_backward |= has_filled_gradients
    if has_filled_gradients and not _Process.has_optimiser and part.training.leader is None:
        part.training.end_step()


def begin_optimiser(stream: object) -> OpenPart | None:
    training = _training_here(True)
    if training is None:
        return None
    part = OpenPart(training, "optimizer", stream)
    training.optimiser_since_ns = training.loop.since_ns
    return part


def end_optimiser(part: OpenPart, address: int | None) -> None:
    """End the step of the optimiser at that address, or with None one that raised."""
    part.leave()
    if address is not None:
        part.training.note_optimiser(address)


def note_error(error: Exception) -> None:
    """Fail the step whose backward pass raised, as no task would show that."""
    loop = loop_here()
    if loop and not loop.is_manual and loop.step and loop.open and loop.open[-1] is PARTS["backward"]:
        loop.step.note_error(error)


def note_zeroed_gradients() -> None:
    """End a step whose optimiser is never seen, as when it is compiled."""
    if (training := _training_here(False)) is not None and training.has_backward and training.leader is None:
        training.end_step()


def _end_loops() -> None:
    for loop in list(loops.values()):
        if loop.training is not None:
            loop.training.end_loop()


on_abandon.append(_end_loops)
