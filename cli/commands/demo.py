"""`gputrace demo`: record a small server, and explain its tail."""

import json
import os
import subprocess
import sys
from pathlib import Path

import click

from gputrace.errors import ConfigError, InputError
from gputrace.settings import sources

from ..latest_run import new_run_directory, remember_run

# Threads of the linear-algebra library would only fight the clients for a small machine's cores.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def _unused(directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    if any(directory.glob("*.jsonl*")):
        raise InputError(f"{directory} already holds a recording. Give another directory, or leave out -o.")
    if not os.access(directory, os.W_OK | os.X_OK):
        raise InputError(f"{directory} cannot be written. Give another directory, or leave out -o.")
    return directory


@click.command("demo")
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where to record. [a new directory in .gputrace]",
)
def command(output: Path | None) -> int:
    """Run a small two-model server for a few seconds, and explain its tail.

    It uses CuPy if that finds a GPU, and NumPy otherwise.
    """
    if sources.disabled():
        raise ConfigError("GPUTRACE_DISABLED is set, so the demo would record nothing. Unset it.")
    sources.resolve({"sample_rate": {"*": 1.0}})  # a wrong variable stops us here, in one line
    directory = new_run_directory() if output is None else _unused(output.expanduser())
    recording = {sources.RUN_DIRECTORIES: json.dumps([str(directory.absolute())]), "GPUTRACE_SAMPLE_RATE": "1"}
    recording["GPUTRACE_INSTRUMENT"] = "gc"  # its tasks are marked by hand
    server = [sys.executable, "-P", "-m", "gputrace.cli.programs.demo_server"]
    if status := subprocess.run(server, env=os.environ | _ONE_THREAD | recording).returncode:
        click.echo(f"gputrace: the demo's server ended with status {status}.", err=True)
        return 1
    remember_run(directory)

    from ..views.report import print_summary

    print_summary(directory, stderr=False)
    return 0
