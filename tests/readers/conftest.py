import pytest

from gputrace.readers.recording import Recording


class Read(list):
    """The records, with the rest of what reading gave."""

    def __init__(self, recording):
        super().__init__(recording)
        self.skipped, self.notes = recording.skipped, " ".join(recording.notes)
        self.tasks = sorted(self.of_kind("task"), key=lambda task: task.start_ns)

    def of_kind(self, kind):
        return [record for record in self if record.kind == kind]


@pytest.fixture
def read(tmp_path):
    """Read a path, or content that is first saved to a file. Triton's clock is left as it is, unless options say."""

    def read(source, **options):
        if isinstance(source, str | bytes):
            (tmp_path / "input").write_bytes(source.encode() if isinstance(source, str) else source)
            source = tmp_path / "input"
        return Read(Recording([source], options or {"triton_boot_ns": 0}))

    return read
