"""Read PyTorch profiler (Kineto) traces, and count a rank once if it is also in a merged trace."""

import re
from collections.abc import Iterable, Iterator

from gputrace.readers.context import ReadContext
from gputrace.readers.files import File
from gputrace.readers.kineto.events import ProfilerTrace, read_documents
from gputrace.readers.kineto.ranks import fingerprints, processes
from gputrace.readers.profiles.events import Events
from gputrace.readers.profiles.lost_times import drop_lost_times
from gputrace.readers.profiles.records import no_kernel_records, records
from gputrace.schema.record import Record

_MARKER = re.compile(
    r'"(?:deviceProperties|baseTimeNanoseconds)"\s*:'
    r'|"cat"\s*:\s*"(?:cpu_op|user_annotation|cuda_runtime|cuda_driver|kernel|gpu_mem\w+|Kernel|Runtime|Operator|Trace)"'
)


def detect(head: str) -> re.Match[str] | None:
    return _MARKER.search(head) if head.startswith(("{", "[")) else None


def read(files: list[File], context: ReadContext) -> Iterator[list[Record]]:
    # A rank's own file says more about it than a merged one, so merged ranks wait until all files have been seen.
    merged: list[Events] = []
    seen: set[object] = set()

    def read_file(text: Iterable[str]) -> Iterator[list[Record]]:
        for document in read_documents(text, context):
            found = _processes(document, context)
            context.found += len(found)
            if len(found) > 1 or any(document.by_tag):
                merged.extend(found)
            elif found:
                seen.update(fingerprints(found[0]))
                yield from records(found[0], context)

    yield from context.read_each(files, read_file)
    for events in merged:
        if seen & fingerprints(events):
            context.note("Ranks that are both in a merged profiler trace and in files of their own are counted once.")
        else:
            yield from records(events, context)


def _processes(document: ProfilerTrace, context: ReadContext) -> list[Events]:
    every = document.by_tag.values()
    if any(events.work for events in every):
        for events in every:
            drop_lost_times(events, context)
        if any(events.calls and not events.work for events in every):
            context.note("Some ranks of a merged profiler trace have no kernel records, and are left out.")
    elif document.launch_count:
        context.problem = no_kernel_records("this profiler trace", document.launch_count)
    elif any(events.calls for events in every):
        context.problem = "this profiler trace has CUDA calls, but no kernel or copy was recorded while it ran"
    elif any(events.operators or events.annotations for events in every):
        context.problem = (
            "this profiler trace is CPU-only: it has no kernels or copies. "
            "Record with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], on a GPU"
        )
    elif not context.problem:
        context.problem = "this profiler trace has no kernels or copies"
    return processes(document, context)
