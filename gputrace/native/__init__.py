"""The C extension, for the jobs that Python cannot do safely or cheaply. gputrace works without it."""

import functools
import importlib
import os
import sys
from types import ModuleType

from gputrace.native import sources


@functools.cache
def why_unused() -> str | None:
    """Why the Python path is in use, or None if the extension is."""
    if os.environ.get("GPUTRACE_NATIVE", "").strip().lower() in ("0", "false", "no", "off"):
        return "GPUTRACE_NATIVE turns it off"
    if "t" in sys.abiflags:  # it would load, and crash, as objects have another layout there
        return "this Python is free-threaded"
    try:
        module = importlib.import_module(f"{__name__}._extension")
        checksum = sources.checksum()
    except ModuleNotFoundError:
        return "it was not built; install a C compiler and Python's headers, then reinstall gputrace"
    except (ImportError, OSError) as error:
        return f"it cannot be loaded: {error}"
    if checksum is not None and checksum != getattr(module, "SOURCES_CHECKSUM", None):
        return "its sources have changed since it was built; run `pip install -e .` in the checkout again"
    # It has one table of objects for the whole process, where each of mod_wsgi's interpreters imports gputrace anew.
    return None if module.claim(why_unused) else "another copy of gputrace in this process has it"


def extension() -> ModuleType | None:
    return None if why_unused() else importlib.import_module(f"{__name__}._extension")
