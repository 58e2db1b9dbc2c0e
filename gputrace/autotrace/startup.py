"""Attach the targets in a process under `gputrace run`, before the program's first line."""

import os
import sys

from gputrace.core.buffer import buffer
from gputrace.settings import run_plan

_started = False


def start(loaded_before: set[str]) -> None:
    """Attach them if importing gputrace turned tracing on. A wrong setting, or our own command, leaves it off."""
    global _started
    if _started:  # a `run` inside a `run` of another installation has two bootstraps
        return
    _started = True
    if buffer.on:
        run_plan.leave_note(run_plan.STARTED)
        wanted = run_plan.Plan.from_environment()
        if wanted.targets:
            from gputrace.autotrace import targets

            targets.attach(wanted.targets)
    else:
        run_plan.leave_note(run_plan.OFF)
    _unshadow(set(sys.modules) - loaded_before)


def _unshadow(loaded: set[str]) -> None:
    """Unload the modules that the program has its own of, such as a `token.py`: its directory joins the path later."""
    script = sys.argv[0] if sys.argv else ""
    home = "." if script in ("", "-", "-c", "-m") else os.path.realpath(script)
    home = home if os.path.isdir(home) else os.path.dirname(home)
    for name in () if sys.flags.safe_path else loaded - {"gputrace", *sys.builtin_module_names}:
        own = os.path.join(home, name)
        if "." not in name and (os.path.isfile(f"{own}.py") or os.path.isfile(os.path.join(own, "__init__.py"))):
            for part in [part for part in loaded if part.partition(".")[0] == name]:
                del sys.modules[part]
