"""The plug-in that vLLM loads in each of its processes. It is outside the package, so that untraced they load no more.

Once it is loaded, `vllm` is the default of the setting `instrument`.
"""

import os
import sys


def register() -> None:
    if "gputrace" not in sys.modules and not any(name.startswith("GPUTRACE_") for name in os.environ):
        return
    from gputrace.core.buffer import buffer

    if buffer.on:
        from gputrace.runtime import runtime

        if not runtime.borrowed:
            runtime.start_from_environment()  # to take the new default; it keeps the keywords of `configure()`
