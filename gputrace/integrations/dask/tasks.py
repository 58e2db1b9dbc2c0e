"""The task that records one attempt at a Dask task."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from dask.utils import key_split

from gputrace.capture import device_use
from gputrace.capture.start import add_details, create
from gputrace.core.buffer import buffer
from gputrace.core.sites import site_for
from gputrace.core.span import RUNNING, State
from gputrace.integrations.api import inside_explicit_task
from gputrace.process.threads import report_fault

NAME = "gputrace"  # of the plugins, and of what they add to Dask's messages
_MODEL_ANNOTATION = "gputrace_model"
_TRACE_BITS = (1 << 128) - 1


class Ticket(NamedTuple):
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

    def new_state(self) -> State:
        pool = None if self.worker is None else f"dask-worker-{self.worker[0]}"
        site = site_for(self.model, self.action, None, None, None, pool)
        if self.random_ids is None:
            state = create(State, site)
        else:  # a trace of its own, whatever the context of the worker's event loop
            state = State(site)
            state.random_ids = self.random_ids
        add_details(state, self.key, None, self.worker and {"dask.worker": self.worker[1]}, None)
        state.links = tuple([(random_ids & _TRACE_BITS, random_ids >> 128, "after") for random_ids in self.after])
        state.enqueued_ns, state.dequeued_ns = self.enqueued_ns, self.dequeued_ns
        state.automatic = True
        return state


class TracedSpec:
    """Stands in for what Dask calls to run a task. It is plain data, so an executor of processes can take it too."""

    def __init__(self, spec: Any, ticket: Ticket) -> None:
        self.spec, self.ticket = spec, ticket

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.ticket.worker is not None and self.spec.is_coro:
            return self._await(args, kwargs)
        state = self._begin(in_coroutine=False)
        try:
            with device_use.watch(
                state, getattr(self.spec, "func", None), (getattr(self.spec, "args", ()), *args), kwargs
            ):
                result = self.spec(*args, **kwargs)
        except BaseException as error:
            _leave(state, error)
            raise
        _leave(state, None)
        return result

    async def _await(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state = self._begin(in_coroutine=True)
        try:
            result = await self.spec(*args, **kwargs)
        except BaseException as error:
            _leave(state, error)
            raise
        _leave(state, None)
        return result

    def _begin(self, in_coroutine: bool) -> State | None:
        if not buffer.on or (self.ticket.worker is None and inside_explicit_task()):
            return None
        try:
            state = self.ticket.new_state()
            state.stage = RUNNING
            state.enter(False, not in_coroutine, in_coroutine)
        except Exception:
            report_fault()
            return None
        return state

    def __getattr__(self, name: str) -> Any:
        return getattr(self.spec, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return TracedSpec, (self.spec, self.ticket)

    def __repr__(self) -> str:
        return repr(self.spec)


def _leave(state: State | None, error: BaseException | None) -> None:
    if state is None:
        return
    if type(error).__name__ == "Reschedule":  # the task asks to be run elsewhere
        state.note_result("cancelled", None)
    state.leave(error)
