"""The spans of a recording that `gputrace.load` leaves out."""

from gputrace.readers.recording import Recording


def spans_of_kind(path, *kinds):
    return [record for record in Recording([str(path)], bounded=False) if record.kind in kinds]
