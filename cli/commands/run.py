"""`gputrace run`: run a command traced, then summarise what it recorded or say why it recorded nothing."""

import contextlib
import importlib.metadata
import json
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from gputrace.errors import ConfigError, InputError, printable
from gputrace.process.descriptors import is_held
from gputrace.settings import run_plan, sources
from gputrace.settings.run_plan import Plan, note_on, read_note

from ..latest_run import new_run_directory, remember_run
from ..options import given_settings, setting_flags
from ..supervisor import end_as, supervise

_FILES = "gputrace-*.jsonl"
_PATIENCE_S = 1.0


@click.command("run", context_settings={"allow_interspersed_args": False}, options_metavar="[OPTIONS] --")
@click.option("-o", "--output", metavar="DIR", help="Record here. [a new directory under .gputrace]")
@click.option("--append", is_flag=True, help="Add to a recording that is already in DIR.")
@click.option(
    "--trace",
    "targets",
    multiple=True,
    metavar="TARGET",
    help="Also trace package.module:function or __main__:Class.method. May be repeated.",
)
@click.option("--no-auto", is_flag=True, help="Do not trace PyTorch modules, pools, queues or Dask by themselves.")
@click.option("--cupy-kernels", is_flag=True, help="Trace calls of CuPy's raw, elementwise and reduction kernels.")
@setting_flags()
@click.argument("words", nargs=-1, metavar="COMMAND...", type=click.UNPROCESSED)
def command(
    output: str | None,
    append: bool,
    targets: tuple[str, ...],
    no_auto: bool,
    cupy_kernels: bool,
    words: tuple[str, ...],
    **flags: object,
) -> int:
    """Run a command traced, its child processes too, and print a summary on stderr."""
    if not words:
        raise click.UsageError("Give a command to run, as in: gputrace run -- python serve.py")
    settings = given_settings(flags)
    _check_destinations(settings)
    wanted = Plan(tuple(dict.fromkeys(map(_parse_target, targets))), not no_auto, cupy_kernels)
    directory = new_run_directory() if output is None else _prepare(output, append)
    with tempfile.TemporaryDirectory(prefix="gputrace-notes-", ignore_cleanup_errors=True) as notes:
        try:
            status = supervise(words, _environment(directory, settings, wanted, notes), lambda: remember_run(directory))
        except InputError:
            if output is None:
                directory.rmdir()
            raise
        with contextlib.suppress(KeyboardInterrupt, OSError):  # the status stays the command's, whatever stderr is
            _summarise(directory, notes, wanted, status)
    return end_as(status)


def _check_destinations(settings: Mapping[str, Any]) -> None:
    """Refuse a wrong setting now, where the program would only log it and run untraced."""
    resolved = sources.resolve(sources.inherited(), settings)
    if others := [target for target in resolved.export if not str(target).startswith("perfetto:")]:
        from gputrace.delivery.registry import open_exporter

        for target in others:
            open_exporter(target, resolved).close()


def _parse_target(text: str) -> str:
    module, colon, name = (part.strip() for part in text.replace("::", ":").partition(":"))
    module = os.path.normpath(module).removesuffix(".py").replace("/", ".") if module.endswith(".py") else module
    name = name.removesuffix("()")
    # A script's name need not be an identifier.
    if not (colon and all(module.split(".")) and all(part.isidentifier() for part in name.split("."))):
        raise ConfigError(f"--trace {text}: write package.module:function, or __main__:Class.method.")
    return f"{module}:{name}"


def _prepare(output: str, append: bool) -> Path:
    if not output:
        raise ConfigError("-o needs the name of a directory.")
    directory = Path(os.path.expanduser(output))
    if directory.exists() and not directory.is_dir():
        raise ConfigError(f"-o {output}: it is not a directory.")
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK | os.X_OK):
        raise ConfigError(f"-o {output}: it cannot be written to.")
    if not append and any(directory.glob(_FILES)):
        raise ConfigError(f"-o {output}: it already holds a recording. Choose another directory, or add --append.")
    return directory


def _environment(directory: Path, settings: Mapping[str, Any], wanted: Plan, notes: str) -> dict[str, str]:
    """The command's environment: ours, with the plan and settings added to those of any `run` around this one."""
    outer = Plan.from_environment()
    targets = tuple(dict.fromkeys(outer.targets + wanted.targets))
    path = [entry for entry in _entries("PYTHONPATH") if entry != run_plan.BOOTSTRAP]
    directories = list(dict.fromkeys([*sources.run_directories(), os.path.abspath(directory)]))
    return os.environ | {
        sources.RUN_DIRECTORIES: json.dumps(directories),
        sources.RUN_FLAGS: sources.to_json(sources.run_flags() | dict(settings)),
        run_plan.PLAN: Plan(targets, outer.auto and wanted.auto, outer.cupy_kernels or wanted.cupy_kernels).to_json(),
        run_plan.NOTES: os.pathsep.join([*_entries(run_plan.NOTES), notes]),
        run_plan.METADATA: str(importlib.metadata.distribution("gputrace").locate_file("")),
        "PYTHONPATH": os.pathsep.join([run_plan.BOOTSTRAP, *path]),
    }


def _entries(variable: str) -> list[str]:
    return os.environ[variable].split(os.pathsep) if os.environ.get(variable) else []


def _summarise(directory: Path, notes: str, wanted: Plan, status: int) -> None:
    for problem in _problems(notes, wanted):
        _say(problem)
    if not _writers_have_finished(directory):
        _say("Some processes are still recording, so this summary is of what they have written so far.")
    if not any(directory.glob(_FILES)):
        _say(f"Nothing was recorded: {_why_nothing(notes, wanted, status)}")
        return
    # Only now: NumPy starts threads, which would take signals that are meant for the command.
    from ..views.report import print_summary

    try:
        print_summary(directory, stderr=True)
    except InputError as error:
        _say(str(error))


def _writers_have_finished(directory: Path) -> bool:
    """Wait briefly for the files to close: a shell that a signal ends does not wait for its children."""
    deadline = time.monotonic() + _PATIENCE_S
    while any(is_held(str(path)) for path in directory.glob(_FILES)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _say(text: str) -> None:
    click.echo(f"gputrace: {printable(text)}", err=True)


def _problems(notes: str, wanted: Plan) -> Iterator[str]:
    if untraced := read_note(notes, run_plan.UNTRACED):
        yield untraced
    for target in wanted.targets:
        if read_note(notes, note_on(target, "found")) is None:
            why = read_note(notes, note_on(target, "missing")) or f"{target.partition(':')[0]} was never imported"
            yield f"--trace {target} was never found: {why}."


def _why_nothing(notes: str, wanted: Plan, status: int) -> str:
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
