"""An outermost group is a unit."""

import asyncio

import gputrace
import gputrace.testing
from gputrace.core import unit_context, units


def test_only_an_outermost_group_is_a_unit_and_it_stays_open_for_its_tasks():
    with gputrace.testing.capture():
        with gputrace.group(action="outer"), gputrace.group(action="inner"):
            task = gputrace.enqueue(model="late")
        (unit,) = units.open_units
        assert (unit.action, [span.site.model for span in unit.tasks]) == ("outer", ["late"])
        assert unit.block_ended_ns is not None
        with task.exec():
            pass
        assert not units.open_units


def test_a_group_in_a_coroutine_knows_its_asyncio_task():
    async def main():
        with gputrace.group(action="outer"):
            assert [task() for task in unit_context.current_unit().asyncio_tasks] == [asyncio.current_task()]

    with gputrace.testing.capture():
        asyncio.run(main())
