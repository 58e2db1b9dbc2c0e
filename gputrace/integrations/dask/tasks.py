"""The task that records one attempt at a Dask task."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from dask.utils import key_split

from gputrace.integrations import api

NAME = "gputrace"  # of the plugins, and of what they add to Dask's messages
_MODEL_ANNOTATION = "gputrace_model"


class AttemptDetails(NamedTuple):
    """What is known of an attempt before it runs."""

    key: str
    action: str
    model: object = None
    random_ids: int | None = None  # its ids, which the scheduler draws so that it can link later tasks to it
    after: tuple[int, ...] = ()  # those of its dependencies
    enqueued_ns: int | None = None
    dequeued_ns: int | None = None
    worker: tuple[str, str] | None = None  # its name and address

    @classmethod
    def for_key(cls, key: Any, annotations: Mapping[str, Any] | None = None) -> Self:
        return cls(str(key), key_split(key), (annotations or {}).get(_MODEL_ANNOTATION))

    def start(self) -> api.Span:
        pool = None if self.worker is None else f"dask-worker-{self.worker[0]}"
        attributes = None if self.worker is None else {"dask.worker": self.worker[1]}
        span = api.start_attempt((self.model, self.action, pool), self.key, attributes, self.random_ids, self.after)
        span.enqueued_ns, span.dequeued_ns = self.enqueued_ns, self.dequeued_ns
        return span


class TracedSpec:
    """A wrapper of what Dask calls to run a task. It is plain data, so an executor of processes can take it too."""

    def __init__(self, spec: Any, details: AttemptDetails) -> None:
        self.spec, self.details = spec, details

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.details.worker is not None and self.spec.is_coro:
            return self._await(args, kwargs)
        return api.traced_call(self._begin(in_coroutine=False), self.spec, args, kwargs)

    async def _await(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (span := self._begin(in_coroutine=True)) is None:
            return await self.spec(*args, **kwargs)
        try:
            result = await self.spec(*args, **kwargs)
        except BaseException as error:
            span.leave(error)
            raise
        span.leave(None)
        return result

    def _begin(self, in_coroutine: bool) -> api.Span | None:
        if not api.is_on() or (self.details.worker is None and api.inside_explicit_task()):
            return None
        try:
            span = self.details.start()
            span.cancelled_by = ("Reschedule",)  # the task asks to be run elsewhere
            span.enter(False, not in_coroutine, in_coroutine)
        except Exception:
            api.report_fault()
            return None
        return span

    def __getattr__(self, name: str) -> Any:
        return getattr(self.spec, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return TracedSpec, (self.spec, self.details)

    def __repr__(self) -> str:
        return repr(self.spec)
