"""Whose code a file is: the program's, a library's, the standard library's or gputrace's."""

import functools
import itertools
import os
import re
import sys
from typing import Literal, NamedTuple

_STANDARD = os.path.dirname(re.__path__[0]) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# In a checkout, the last three lie beside the package.
_OURS = (
    _PACKAGE + os.sep,
    *(
        os.path.join(os.path.dirname(_PACKAGE), folder, "")
        for folder in ("cli", "dashboards", "exporters")
        if not os.path.isdir(os.path.join(_PACKAGE, "exporters"))
    ),
)
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_GENERATED = re.compile(r"/torchinductor_[^/]*/|/__autograph_generated_file")


class CodeOrigin(NamedTuple):
    owner: Literal["program", "library", "standard", "gputrace", "generated"]
    module: str


@functools.lru_cache(maxsize=4096)
def origin_of(file: str) -> CodeOrigin:
    if file.startswith("<"):
        if file.startswith("<frozen "):
            return CodeOrigin("standard", file[8:-1])
        # `exec` names its code as `-c` does, so this is only the program's where `frames` finds it to be.
        return CodeOrigin("program" if file.startswith(("<stdin>", "<ipython-input")) else "generated", file)
    name = _module_name(os.path.basename(file))
    if file.startswith(_OURS):
        return CodeOrigin("program" if "/cli/programs/" in file else "gputrace", name)
    if file == _main_script():
        return CodeOrigin("program", name)
    if installed := _INSTALLED.match(file):
        return CodeOrigin("library", _module_name(file[installed.end() :]))
    if file.startswith(_STANDARD):
        return CodeOrigin("standard", _module_name(file[len(_STANDARD) :]))
    if _is_launcher(file):
        return CodeOrigin("library", name)
    return CodeOrigin("generated" if _GENERATED.search(file) else "program", name)


def _module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _main_script() -> str | None:
    """The file that Python was given, unless that only starts a library, as `-m uvicorn` and `bin/uvicorn` do."""
    main = getattr(sys.modules.get("__main__"), "__dict__", {})
    file = main.get("__file__")
    return file if type(file) is str and main.get("__spec__") is None and not _is_launcher(file) else None


def _is_launcher(file: str) -> bool:
    return not file.endswith(".py") and os.path.dirname(file).endswith("/bin")


def command_text() -> str | None:
    """The program, if it was given with `-c`."""
    for flag, text in itertools.pairwise(sys.orig_argv[1:]):
        if re.fullmatch(r"-[bBdEiIOPqsSuv]*c", flag):
            return None if "from multiprocessing." in text else text  # that is how it starts its workers
        if flag == "-m" or flag.endswith(".py"):
            break
    return None


def source_of(file: str) -> str:
    """The start of a file's text, or nothing."""
    if file == "<string>":
        return command_text() or ""
    try:
        if not os.path.isfile(file):  # opening a pipe would block
            return ""
        with open(file, encoding="utf-8", errors="replace") as source:
            return source.read(1 << 19)
    except Exception:
        return ""
