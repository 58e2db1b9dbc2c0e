"""What is released is kept for good. Run this file as a script to pin an addition."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import click

import gputrace
from gputrace.analysis.diff import DEFAULT_GATES, UNIT_GATES, compare, profile
from gputrace.analysis.live import Observed, overview
from gputrace.analysis.recorded_states import RecordedSeconds
from gputrace.analysis.table.builder import build_table
from gputrace.cli.main import gputrace as cli
from gputrace.cli.views.diff import diff_json
from gputrace.cli.views.top_json import top_json
from gputrace.schema.attributes import ATTRIBUTES
from gputrace.schema.live import ThreadState
from gputrace.schema.metrics import INSTRUMENTS
from gputrace.settings import TABLE

from support.every_field import ADDITIONS
from support.unit_scenes import WORK, request, task

PINNED = Path(__file__).parent / "fixtures/public-surface.txt"
MODULES = ("gputrace", "gputrace.testing", "gputrace.flow", "gputrace.exporting")


def parameters(name, function):
    for at, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {at}"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if not parameter.name.startswith("_") and parameter.name != "self":
            yield f"{name}({parameter.name}{default}) by {place}"


def members(name, thing):
    yield name
    if inspect.isfunction(thing):
        yield from parameters(name, thing)
    elif dataclasses.is_dataclass(thing):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(thing))
    elif inspect.isclass(thing) and "__init__" in vars(thing):
        yield from parameters(name, thing.__init__)
    for kind in thing.__mro__ if inspect.isclass(thing) else ():
        for member, value in vars(kind).items():
            if kind.__module__.startswith("gputrace") and not member.startswith("_"):
                yield from members(f"{name}.{member}", value)


def keys(path, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from keys(f"{path}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from keys(f"{path}[]", inner)


def live_view():
    """What `top` makes of the stored recording, in which each list has a row once a thread is added."""
    [state] = RecordedSeconds(ADDITIONS).states(ADDITIONS[0].end_ns)
    state.threads.append(ThreadState("worker", None, None, None, True))
    return overview([Observed(state.pid, None, "recorded", state)], state.time_ns)


def comparison():
    """What `diff --by` makes of two runs in which a task and a request grew, and one of each came and went."""

    def run(took, name):
        records = [task(0, run=1, model=name), request(0, 1, action=name)]
        for at in range(0, 2000, 100):
            records += [task(at, run=took), request(at, took, {WORK: took})]
        return profile(build_table(records, "host.name"), unit_gates=UNIT_GATES)

    return diff_json(compare(run(10, "old"), run(50, "new"), DEFAULT_GATES, 0.1, UNIT_GATES), "host.name", [])


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    yield from (
        f"gputrace.integrations.dask.{n}" for n in importlib.import_module("gputrace.integrations.dask").__all__
    )
    yield from (f"gputrace.phases().{name}" for name in vars(gputrace.phases()) if not name.startswith("_"))
    yield from (f"gputrace.stats()[{key}]" for key in gputrace.stats())
    yield from (f"setting {row.name}={row.default}" for row in TABLE.values())
    yield from (f"attribute {row.key}: {row.type.__name__}" for row in ATTRIBUTES)
    for row in INSTRUMENTS.values():
        yield f"metric {row.name}: {row.kind} in {row.unit}"
        yield from (f"metric {row.name} by {label}" for label in row.labels)
    yield from keys(
        "report --json ", gputrace.report(PINNED.with_name("format-1-additions") / "recording.jsonl").to_dict()
    )
    yield from keys("diff --json ", comparison())
    yield from keys("top --json ", top_json(live_view()))
    context = click.Context(cli)
    for name in cli.list_commands(context):
        options = [p for p in cli.get_command(context, name).params if isinstance(p, click.Option)]
        yield from (f"command {name} {flag}" for option in options for flag in option.opts)


def test_the_public_surface_is_the_pinned_one():
    pinned, found = set(PINNED.read_text().splitlines()), set(surface())
    assert sorted(pinned - found) == [], "released names cannot be removed or changed"
    assert sorted(found - pinned) == [], "pin these, if they are to be kept for good"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(set(surface()))))
