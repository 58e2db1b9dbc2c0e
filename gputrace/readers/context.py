"""What the readers of one pass share: the user's options, and the account of what was assumed or skipped."""

from dataclasses import dataclass, field

from gputrace.schema.record import Attributes


@dataclass(frozen=True)
class ReadOptions:
    """What a Triton trace file does not record."""

    triton_rate: int | None = None  # one request in this many was traced
    triton_boot_ns: int | None = None  # the wall time at which the server's monotonic clock read 0
    triton_start_ns: int | None = None  # or the wall time at which its first request was queued


@dataclass
class Context:
    options: ReadOptions = field(default_factory=ReadOptions)
    found: int = 0  # records, or parts of them
    skipped: int = 0
    notes: list[str] = field(default_factory=list)
    explained: set[str] = field(default_factory=set)  # formats whose limits are in the notes
    problem: str | None = None  # why the file being read may give no records, to follow "NAME: "
    resources: dict[object, Attributes] = field(default_factory=dict)

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def skip(self, problem: str = "", count: int = 1) -> None:
        self.skipped += count
        self.problem = problem or self.problem or "every record in it is torn or corrupt"

    def resource(self, attributes: Attributes) -> Attributes:
        """The one object that stands for this resource."""
        return self.resources.setdefault(frozenset(attributes.items()), attributes)
