"""Start tracing in a Python under `gputrace run`, which puts this directory first on PYTHONPATH.

Any Python from 2.7 on may load this file, so it keeps to their common syntax. It prints nothing, as the output is the
program's: what goes wrong is left as a note for `gputrace run` to report.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


class _FallbackFinder:
    """An import finder for an environment that lacks gputrace. It finds the wrapper's, and no other package."""

    def __init__(self, metadata):
        # type: (str) -> None
        self._metadata = metadata

    def find_spec(self, name, path=None, target=None):
        # type: (str, object, object) -> object
        from importlib.util import spec_from_file_location

        if name == "_gputrace_vllm":  # an entry point in the metadata names it
            return spec_from_file_location(name, os.path.join(os.path.dirname(_PACKAGE), name + ".py"))
        if name == "gputrace":
            folder = _PACKAGE
        elif name in ("gputrace.cli", "gputrace.dashboards", "gputrace.exporters"):  # beside it, in a checkout
            folder = os.path.join(os.path.dirname(_PACKAGE), name.partition(".")[2])
        else:
            return None
        return spec_from_file_location(name, os.path.join(folder, "__init__.py"))

    def find_distributions(self, context=None):
        # type: (object) -> object
        """Find gputrace's metadata, whose entry points name the destinations."""
        from importlib.metadata import DistributionFinder, MetadataPathFinder

        if getattr(context, "name", None) not in (None, "gputrace"):
            return iter(())
        return MetadataPathFinder().find_distributions(
            DistributionFinder.Context(name="gputrace", path=[self._metadata])
        )


def _start():
    # type: () -> None
    loaded_before = set(sys.modules)
    from importlib.util import find_spec

    if find_spec("gputrace") is None:
        sys.meta_path.append(_FallbackFinder(os.environ.get("GPUTRACE_RUN_METADATA", _PACKAGE)))  # type: ignore[arg-type]
    from gputrace.autotrace.startup import start

    start(loaded_before)


def _note(name, text):
    # type: (str, str) -> None
    for directory in os.environ.get("GPUTRACE_RUN_NOTES", "").split(os.pathsep):
        try:
            if directory:
                with open(os.path.join(directory, name), "w") as note:
                    note.write(text)
        except Exception:
            continue


def _main():
    # type: () -> None
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    version = ".".join(str(part) for part in sys.version_info[:2])
    python = str(sys.executable) + " (Python " + version + ")"
    try:
        if tuple(sys.version_info) < (3, 11):
            _note("untraced", python + " was not traced: gputrace needs Python 3.11 or later.")
        else:
            _start()
    except Exception as error:
        advice = ". Install this release of gputrace in its environment."
        _note("untraced", python + " was not traced: loading gputrace raised " + repr(error) + advice)

    # Give way to the program's own sitecustomize. If it has none, `site` expects the ImportError.
    this = sys.modules.pop("sitecustomize", None)  # held, as Python 2 empties a module that it lets go of
    __import__("sitecustomize")
    del this


_main()
