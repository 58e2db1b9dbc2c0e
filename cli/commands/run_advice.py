"""What `gputrace run` says when something was not traced."""

import signal
from collections.abc import Iterator

from gputrace.settings import run_plan, sources
from gputrace.settings.run_plan import Plan, note_on, read_note


def problems(notes: str, wanted: Plan) -> Iterator[str]:
    if untraced := read_note(notes, run_plan.UNTRACED):
        yield untraced
    for target in wanted.targets:
        if read_note(notes, note_on(target, "found")) is None:
            why = read_note(notes, note_on(target, "missing")) or f"{target.partition(':')[0]} was never imported"
            yield f"--trace {target} was never found: {why}."


def why_nothing(notes: str, wanted: Plan, status: int) -> str:
    return f"Nothing was recorded: {_cause(notes, wanted, status)}"


def _cause(notes: str, wanted: Plan, status: int) -> str:
    if sources.disabled():
        return "GPUTRACE_DISABLED is set. Unset it."
    if read_note(notes, run_plan.STARTED) is None:
        if read_note(notes, run_plan.UNTRACED) is not None:
            return "no Python that the command started could be traced."
        if read_note(notes, run_plan.OFF) is not None:
            return (
                "tracing stayed off in the program, and a line above may say why. If a module is missing, install "
                "gputrace in the program's environment."
            )
        return (
            "the command started no Python that loaded gputrace. Python skips it under -E, -I and -S, and where "
            "PYTHONPATH is replaced: extend that variable instead. In a container, use gputrace run inside it."
        )
    if status < 0 and -status not in (signal.SIGINT, signal.SIGTERM):
        return (
            f"the program was killed by signal {-status} before it wrote a task. A shorter --flush-interval loses less."
        )
    ended = f"exited with status {status} having" if status > 0 else "ended having"
    hooks = "PyTorch module, concurrent.futures pool, target or decorated function"
    if not wanted.auto:
        hooks = "target or decorated function (--no-auto is on)"
    return (
        f"the program {ended} called no {hooks}, or sampling skipped every "
        "task. Name the function that does the work, as in --trace __main__:Model.predict, or decorate it with "
        "@gputrace.trace."
    )
