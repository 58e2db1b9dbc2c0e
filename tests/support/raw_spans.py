"""A `file:` recording as it is on disk. The product's reader would hide a span that was written twice."""

import json
from pathlib import Path


def _flat(attributes):
    values = {item["key"].removeprefix("gputrace."): item["value"] for item in attributes}
    return {key: int(v["intValue"]) if "intValue" in v else next(iter(v.values())) for key, v in values.items()}


def raw_spans(directory, kind="task"):
    """Each span as one dict: its own keys, its resource's attributes, and its attributes without `gputrace.`."""
    spans = []
    for path in sorted(Path(directory).glob("*.jsonl")):
        for line in path.read_bytes().split(b"\n")[:-1]:  # what follows the last newline is still being written
            for process in json.loads(line)["resourceSpans"]:
                resource = _flat(process["resource"]["attributes"])
                for scope in process["scopeSpans"]:
                    spans += [span | resource | _flat(span["attributes"]) for span in scope["spans"]]
    return [span for span in spans if kind in (None, span["kind"])]


def each_once(directory):
    """The recording's tasks, having checked that no id repeats."""
    tasks = raw_spans(directory)
    assert len({task["spanId"] for task in tasks}) == len(tasks)
    return tasks
