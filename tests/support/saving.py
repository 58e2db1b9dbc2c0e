"""Write records to disk as a traced program would."""

from itertools import islice

from gputrace.exporters.file import FileExporter
from gputrace.settings import Settings


def save(directory, records):
    exporter = FileExporter(str(directory), Settings(max_disk=None))
    records = iter(records)
    while chunk := list(islice(records, 2000)):
        assert not exporter.send(exporter.encode(chunk)).rejected
    exporter.close()
    return directory
