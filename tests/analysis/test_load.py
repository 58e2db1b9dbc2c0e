"""`gputrace.load`."""

import pytest

import gputrace
from gputrace.errors import InputError
from gputrace.schema.record import Mark

from support.saving import save
from support.scenes import EPOCH_NS, MS, batch, span


def test_it_gives_the_tasks_by_start(tmp_path):
    save(tmp_path, [span(9 * MS, run=MS, model="late"), *batch([0, MS], 2 * MS, MS), span(0, kind="loss", dropped=4)])
    tasks = gputrace.load(tmp_path)
    assert [(task.model, task.queue_ns) for task in tasks] == [("embed", 2 * MS), ("embed", MS), ("late", None)]
    assert (tasks.dropped, tasks.skipped) == (4, 0)
    with pytest.raises(InputError, match="missing"):
        gputrace.load(tmp_path / "missing")


@pytest.mark.full
def test_the_data_frame_keeps_nanoseconds_exact_and_absent_values_absent(tmp_path):
    first = span(1, 5, MS, attributes={"tenant": "a", "model": 2**60 + 1}, marks=(Mark("token", EPOCH_NS + 8),))
    frame = gputrace.load(save(tmp_path, [first, span(MS, run=MS)])).to_pandas()
    columns = ["start_ns", "queue_ns", "total_ns", "model", "tenant", "user.model", "mark.token_ns", "process.pid"]
    assert list(frame.loc[0, columns]) == [EPOCH_NS + 1, 5, MS + 5, "embed", "a", 2**60 + 1, 7, 100]
    assert frame["start"][0].value == EPOCH_NS + 1
    assert list(frame["queue_ns"].isna()) == [False, True]
