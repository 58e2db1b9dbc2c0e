from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any, final

SOURCES_CHECKSUM: int

def thread_stacks(
    gc: ModuleType, current_frames: Callable[[], dict[int, FrameType]], idents: tuple[int, ...], /
) -> dict[int, tuple[tuple[CodeType, int], ...]] | None:
    """`gputrace.probes.stacks.of_threads`, or None while another sample is being taken."""

def own_stack() -> tuple[tuple[CodeType, int], ...]:
    """The calling thread's stack."""

def await_chain(
    gc: ModuleType, coroutine: object, kinds: tuple[tuple[object, ...], ...], /
) -> tuple[tuple[CodeType, int], ...] | None:
    """`gputrace.probes.stacks.of_coroutine`, which describes `kinds`, or None while another sample is being taken."""

def append_if_in_place(descriptor: int, device: int, inode: int, path: bytes, pieces: tuple[bytes, ...], /) -> int:
    """`os.writev`, if both the descriptor and the path still lead to that inode; or else -1."""

def cut_spans(
    data: memoryview, exact_keys: tuple[bytes, ...], /
) -> tuple[list[bytes], bytes, bytes, bytes, bytes, list[str]] | None:
    """`gputrace.readers.spans.shapes.cut`, with the bytes of each array."""

def relay_signal_to(handler: int, /) -> int:
    """Return the address of a signal handler that ends `wait_for_signal`, and then calls the one at this address."""

def wait_for_signal() -> None: ...
def bind(name: str, value: object, /) -> None:
    """Give the twins one of the objects that bound.h lists."""

def claim(claimant: object, /) -> bool:
    """Whether this is the object that was first given here. Only its owner may use the extension."""

def find_twin(name: str, owner: type | str, /) -> Callable[..., object]:
    """The twin of a method of the class `owner`, or of a function of the module with that name."""

class SpanFields:
    """`gputrace.core.span_fields.SpanFields`, laid out as in span.h."""

    def __init__(self, site: object, /) -> None: ...

@final
class ExecBlock:
    """What the twin of `gputrace.capture.task._exec_block` gives in place of an `_Exec`."""

    def __enter__(self) -> Any: ...
    def __exit__(self, kind: object, error: BaseException | None, traceback: object, /) -> None: ...

@final
class SpanEncoder:
    """The `fill` of a `gputrace.exporters.encoding.span_encoding.SpanEncoding`, which describes what this is given."""

    def __init__(
        self,
        format: str,
        record_type: type,
        labels: tuple[str, ...],
        own_fields: tuple[tuple[str, type, str | bytes], ...],
        phases: tuple[tuple[str, str, int], ...],
        templates: Mapping[tuple[object, ...], tuple[Any, Any]],
        user_keys: Mapping[str, Any],
        link_endings: Mapping[str, Any],
        with_error: Callable[[Any], Any],
        resource_of: Callable[[Any], Any],
        /,
    ) -> None: ...
    def encode(self, records: Sequence[Any], phase_spans: bool, /) -> list[Any] | None:
        """One item for each record, or None if any has a value of another type or range than `Record` promises."""

@final
class Interval:
    """`gputrace.cuda.timeline.Interval`, laid out as in timeline.h."""

    def __init__(self, thread: int, start: int, recorded_ns: int, basis: int, /) -> None: ...

@final
class EventCalls:
    """`gputrace.cuda.event_calls.EventCalls`, which describes each method, with one release of the GIL a call."""

    def __init__(self, addresses: dict[str, int], /) -> None: ...
    def record(
        self,
        context: int,
        context_id: int,
        event: int,
        stream: int,
        stream_id: int | None,
        required_id: int | None,
        /,
    ) -> tuple[int, int, int, tuple[int, bool] | None]: ...
    def create(self, context: int, context_id: int, count: int, /) -> tuple[int, list[int]]: ...
    def probe(
        self, context: int, context_id: int, event: int, stream: int, since: int, patience_ns: int, /
    ) -> tuple[int, int, int, int]: ...
    def read(self, requests: list[tuple[int, int, list[list[int]]]], /) -> list[list[tuple[int, int, list[int]]]]: ...
