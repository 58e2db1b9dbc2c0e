"""Pass the keywords of `configure()` to child processes."""

import os
import sys
from typing import Any

from gputrace.settings import sources


def publish(keywords: str | None) -> None:
    """Make future children inherit `keywords`, which is JSON, or `None` once tracing is shut down."""
    if keywords is None:
        os.environ.pop(sources.INHERITED, None)
    else:
        os.environ[sources.INHERITED] = keywords
    # A fork server keeps the environment that it started with, but each `Process` is sent a copy of this table.
    if (module := sys.modules.get("multiprocessing.process")) is not None:
        module.current_process()._config["gputrace"] = _ParentKeywords()


class _ParentKeywords:
    """An object whose unpickling in a child applies the keywords that the parent had when it was pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _follow_parent, (os.environ.get(sources.INHERITED),)


def _follow_parent(keywords: str | None) -> _ParentKeywords:
    if keywords != os.environ.get(sources.INHERITED):
        control = sys.modules["gputrace.control"]
        control.shutdown()
        publish(keywords)
        control.start_from_environment()
    return _ParentKeywords()
