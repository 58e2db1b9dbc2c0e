"""`gputrace run`: run a command traced, then summarise what it recorded or say why it recorded nothing."""

import importlib.metadata
import json
import os
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from gputrace.errors import ConfigError, InputError
from gputrace.settings import Settings, run_plan, sources
from gputrace.settings.run_plan import Plan

from ..device_readings import WrapperSampler
from ..latest_run import new_run_directory, remember_run
from ..options import given_settings, setting_flags
from ..summary import FILES, Summary
from ..supervisor import end_as, supervise

_LAST_READING_S = 0.2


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
@click.option("--no-auto", is_flag=True, help="Trace no library by itself; the same as --instrument off.")
@click.option("--cupy-kernels", is_flag=True, help="Trace calls of CuPy's raw, elementwise and reduction kernels.")
@setting_flags()
@click.argument("words", nargs=-1, metavar="COMMAND...", type=click.UNPROCESSED)
@click.pass_obj
def command(
    umask: int,
    /,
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
    resolved = sources.resolve(sources.inherited(), settings)
    _check_destinations(resolved)
    wanted = Plan(tuple(dict.fromkeys(map(_parse_target, targets))), not no_auto, cupy_kernels)
    directory = new_run_directory() if output is None else _prepare(output, append)
    with tempfile.TemporaryDirectory(prefix="gputrace-notes-", ignore_cleanup_errors=True) as notes:
        environment = _environment(directory, settings, wanted, notes)
        sampler = WrapperSampler(notes, directory, resolved)
        sampler.start()
        try:
            ending = supervise(words, environment, umask, lambda: remember_run(directory))
        except InputError:
            if output is None:
                directory.rmdir()
            raise
        finally:
            sampler.stop(time.monotonic() + _LAST_READING_S)
        Summary(directory, notes, wanted, ending, resolved.exit_timeout).show()
    return end_as(ending.status)


def _check_destinations(resolved: Settings) -> None:
    """Refuse a wrong setting now, where the program would only log it and run untraced."""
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
    if not append and any(directory.glob(FILES)):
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
