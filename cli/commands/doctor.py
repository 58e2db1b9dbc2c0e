"""`gputrace doctor`: check the GPU timing and each destination on this machine, adding nothing to a destination."""

import contextlib
import json
import os
import subprocess
import sys
import time
from typing import Any

import click

from gputrace import native
from gputrace.delivery.registry import open_live_exporter
from gputrace.delivery.spool import try_writing
from gputrace.errors import ConfigError, printable
from gputrace.probes import stacks
from gputrace.settings import otel, sources
from gputrace.settings.table import Settings

from ..options import given_settings, setting_flags

_PATIENCE_S = 180
_TOLERANCE_NS, _TOLERANCE_SHARE = 200_000, 0.02
_TIMEOUT_S = 5.0
_READINGS = {
    "utilization_percent": "utilisation",
    "memory_used_bytes": "memory",
    "power_mw": "power",
    "energy_mj": "energy",
    "clock_mhz": "clock",
    "throttled_power_ns": "throttling",
    "device_processes": "processes",
}


@click.command()
@setting_flags()
def command(**flags: object) -> int:
    """Check the GPU timing and each destination on this machine.

    It also tries spool_dir, if that is set. On each visible GPU it takes a context and 64 MiB, and runs about a second
    of work. The status is 1 if a check fails; having no GPU is not a failure.
    """
    settings = sources.resolve({}, given_settings(flags))
    if (reason := native.why_unused()) is None:
        click.echo("Native extension: in use")
    else:
        click.echo(f"Native extension: not in use, as {reason}. Device timing is as safe without it, and slower.")
    if (reason := stacks.why_unavailable()) is not None:
        click.echo(f"Watchdog: none, as {reason}. Waits for a lock, the event loop or the GIL have no known cause.")
    gpus_pass = _check_gpus()
    return 0 if _check_destinations(settings) and gpus_pass else 1


def _check_gpus() -> bool:
    lines, trouble = _run_probe()
    passed = []
    for facts in lines:
        if "absent" in facts:
            click.echo(f"No GPU: {facts['absent']}. Device timing was not checked; host phases work without it.")
        elif "version" in facts:
            click.echo(f"CUDA {facts['version']} driver, {facts['count']} GPU{'s' * (facts['count'] != 1)}")
        elif "error" in facts:
            passed.append(_verdict(False, f"{facts['name']}: {facts['error']}"))
        else:
            passed += _judge(facts)
            click.echo(printable(f"Health of {facts['name']}: {_health(facts)}."))
    if trouble:
        passed.append(_verdict(False, f"the GPU check {trouble}"))
    return all(passed)


def _run_probe() -> tuple[list[dict[str, Any]], str]:
    """What the probe printed, and what went wrong with its process, if anything."""
    probe = [sys.executable, "-P", "-m", "gputrace.cli.programs.gpu_probe"]
    try:
        done = subprocess.run(
            probe, capture_output=True, timeout=_PATIENCE_S, env=os.environ | {"GPUTRACE_DISABLED": "1"}
        )
    except subprocess.TimeoutExpired as late:
        output, trouble = late.stdout or b"", f"did not finish in {_PATIENCE_S} s"
    else:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        output, trouble = done.stdout, f"ended with status {done.returncode} {last_line}" if done.returncode else ""
    # A sitecustomize, or the driver, may print too.
    ours = (b'{"absent"', b'{"version"', b'{"name"')
    return [json.loads(line) for line in output.splitlines() if line.startswith(ours)], trouble.strip()


def _judge(facts: dict[str, Any]) -> list[bool]:
    # A busy host only ever makes a synchronise return late, so the closest round is the fair one.
    name = facts["name"]
    closest = min(facts["idle"], key=lambda one: abs(one["synchronised_ns"] - one["gpu_ns"]))
    gpu_ns, synchronised_ns = closest["gpu_ns"], closest["synchronised_ns"]
    tolerance_ns = max(_TOLERANCE_NS, _TOLERANCE_SHARE * synchronised_ns)
    figures = f"gpu is {gpu_ns / 1e6:.2f} ms, against {synchronised_ns / 1e6:.2f} ms by synchronising"
    passed = [_verdict(abs(gpu_ns - synchronised_ns) <= tolerance_ns, f"{name}: {figures}")]
    for state in ("idle", "backlogged"):
        early_ns = min(one["end_early_ns"] for one in facts[state])
        side = "before" if early_ns >= 0 else "after"
        figures = f"{state}, the task ends {abs(early_ns) / 1e3:.0f} µs {side} a synchronise returns"
        passed.append(_verdict(-_TOLERANCE_NS / 4 <= early_ns <= tolerance_ns, f"{name}: {figures}"))
    return passed


def _health(facts: dict[str, Any]) -> str:
    """What NVML gives. Tracing works without it, so nothing here is a failure."""
    if "no_readings" in facts:
        return f"no readings, as NVML cannot be used: {facts['no_readings'].rstrip('.')}"
    given = [word for field, word in _READINGS.items() if field in facts["readings"]]
    lacking = [word for word in _READINGS.values() if word not in given]
    return f"NVML gives {', '.join(given) or 'nothing'}" + f"; not {', '.join(lacking)}" * bool(given and lacking)


def _check_destinations(settings: Settings) -> bool:
    """Print a line for each destination and for the spool, and return whether all of them work."""
    if switch := otel.disabled_by("traces"):
        click.echo(f"{switch} turns off an otlp destination that has no URL.")
    if switch := otel.disabled_by("metrics"):
        click.echo(f"{switch} turns off metrics=otlp.")
    if not settings.export:
        click.echo("No destination to check. Name one with --export or GPUTRACE_EXPORT.")
    passed = [_check_destination(target, settings) for target in settings.export]
    if settings.spool_dir:
        passed.append(_check_spool(settings.spool_dir))
    return all(passed)


def _check_spool(directory: str) -> bool:
    try:
        try_writing(directory)
    except ConfigError as error:
        return _verdict(False, str(error))
    return _verdict(True, f"spool_dir {directory} can be written")


def _check_destination(target: object, settings: Settings) -> bool:
    try:
        exporter = open_live_exporter(target, settings)
    except ConfigError as error:
        return _verdict(False, str(error))
    with contextlib.closing(exporter):
        exporter.deadline = time.monotonic() + _TIMEOUT_S
        outcome = exporter.check()
    if outcome.reason:
        return _verdict(False, f"{exporter.name}: {outcome.reason}")
    return _verdict(True, f"{exporter.name} {'answers' if exporter.remote else 'can be written'}")


def _verdict(passed: bool, text: str) -> bool:
    """Print the line for one check, and return `passed`."""
    word = click.style("ok    ", fg="green") if passed else click.style("FAILED", fg="red")
    click.echo(f"{word}  {printable(text)}")
    return passed
