"""Build the extension with AddressSanitizer and UndefinedBehaviorSanitizer, and have a program use that build."""

import importlib.util
import os
import runpy
import subprocess
import sys
import sysconfig

from support.paths import CACHE, ROOT

_VARIABLE = "GPUTRACE_TEST_EXTENSION"
_FLAGS = "-O1 -g -shared -fPIC -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"

# AddressSanitizer's allocator takes no lock at a fork, so a child forked beside threads may wait for ever in it.
# Such a program gets Python's own checks of memory instead.
FOR_FORKS = {"GPUTRACE_NATIVE": "1", "PYTHONMALLOC": "debug"}


def environment():
    """The variables for such a program. A finding ends it with a status other than 0."""
    folder = ROOT / "gputrace" / "native"
    checksum = runpy.run_path(folder / "sources.py")["checksum"]()  # importing gputrace would load the usual build
    library = CACHE / f"sanitized-{checksum}" / "_extension.abi3.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_name(f"building-{os.getpid()}")
        flags = [*_FLAGS.split(), f"-I{sysconfig.get_path('include')}", f"-DSOURCES_CHECKSUM={checksum}"]
        subprocess.run(["gcc", *flags, "-o", unfinished, *folder.glob("*.c")], check=True)
        unfinished.replace(library)
    # The C++ runtime too, or the first exception in a library that is loaded later stops the sanitizer.
    runtimes = [_runtime("libasan.so"), _runtime("libstdc++.so.6")]
    return {
        _VARIABLE: library,
        "GPUTRACE_NATIVE": "1",
        "LD_PRELOAD": " ".join(runtimes),
        "PYTHONMALLOC": "malloc",  # so that it sees the extension's own buffers
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",  # the interpreter frees little at exit
    }


def _runtime(name):
    return subprocess.run(["gcc", f"-print-file-name={name}"], capture_output=True, text=True).stdout.strip()


def load_if_asked():
    if path := os.environ.get(_VARIABLE):
        assert "gputrace" not in sys.modules, "gputrace is imported already, with the usual build"
        spec = importlib.util.spec_from_file_location("gputrace.native._extension", path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        del os.environ["LD_PRELOAD"]  # the compilers and other tools that the program starts need no checking
