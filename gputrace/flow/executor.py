"""The executor, and the views of it that add parents and labels to what is submitted."""

from __future__ import annotations

import concurrent.futures
import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from gputrace.capture.labels import AttributeMap, Labels
from gputrace.flow.scheduler import Scheduler
from gputrace.flow.steps import call_of, overlay

P = ParamSpec("P")
R = TypeVar("R")

_numbers = itertools.count()


class Submitter(concurrent.futures.Executor):
    """A view of an executor, from `after` or `options`. It shares the workers, and may be kept and used again."""

    def __init__(self, scheduler: Scheduler, owner: Submitter | None, parents: tuple[Any, ...], labels: Labels) -> None:
        self._scheduler, self._owner, self._parents, self._labels = scheduler, owner, parents, labels

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[R]:
        """Run `fn` on a worker. The future is done when its device work is, and that of every step that it pushes."""
        return self._scheduler.submit(call_of(fn, args, kwargs, self._labels), self._parents)

    def after(self, *futures: Any) -> Submitter:
        """Submit what runs once these futures, of any executor, have succeeded. If one does not, it is cancelled."""
        for future in futures:
            if not hasattr(future, "add_done_callback"):
                hint = " Unpack it with *." if isinstance(future, list | tuple | set) else ""
                raise TypeError(f"after takes futures, not a {type(future).__name__}.{hint}")
        parents = {id(future): future for future in (*self._parents, *futures)}
        return Submitter(self._scheduler, self._owner or self, tuple(parents.values()), self._labels)

    def options(
        self,
        *,
        model: str | None = None,
        action: str | None = None,
        model_version: str | int | None = None,
        action_id: object = None,
        size: int | None = None,
        attributes: AttributeMap = None,
        parent: object = None,
        stream: object = None,
    ) -> Submitter:
        """Submit with these labels and on this stream. They win over those of the function's own decorator."""
        given = Labels(model, action, model_version, None, None, action_id, size, attributes, None, parent, stream)
        return Submitter(self._scheduler, self._owner or self, self._parents, overlay(self._labels, given))


class Executor(Submitter):
    """A pool of threads that submit device work and never wait for it. Its futures do, with tracing on or off."""

    def __init__(self, max_workers: int | None = None, thread_name_prefix: str = "") -> None:
        if max_workers is None:
            max_workers = min(32, (os.cpu_count() or 1) + 4)
        if max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        super().__init__(Scheduler(thread_name_prefix or f"flow-{next(_numbers)}", max_workers), None, (), Labels())
        weakref.finalize(self, self._scheduler.release).atexit = False

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take work only from its own steps, and finish all of it; or with `cancel_futures`, start no more steps.

        Called from one of its steps or callbacks, it does not wait.
        """
        self._scheduler.shutdown(wait, cancel_futures)
