"""The plug-in that vLLM loads in each of its processes, whether or not they are traced."""

from gputrace.core.buffer import buffer
from gputrace.settings import sources


def register() -> None:
    """Trace vLLM while tracing is on, unless `instrument` is set. While it is off, only take note."""
    sources.plugged_in.add("vllm")
    if buffer.on:
        from gputrace.runtime import runtime

        if not runtime.borrowed:
            runtime.start_from_environment()  # which keeps the keywords of an earlier `configure()`
