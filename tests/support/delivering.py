"""What the tests of destinations share."""

import gputrace


def run_tasks(count, **labels):
    for _ in range(count):
        with gputrace.trace(**{"model": "embed", "action": "infer"} | labels):
            pass


def counts():
    """Exported, dropped and waiting, for the one destination."""
    (destination,) = gputrace.stats()["destinations"].values()
    return destination["exported"], destination["dropped"], destination["waiting"]


def dropped_in(spans):
    return sum(span.attributes.get("gputrace.dropped", 0) for span in spans)
