"""Many spans as columns, for a caller that needs no `Record` for each."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gputrace.schema.record import Record

NO_SPAN = "0" * 16


@dataclass(frozen=True, slots=True)
class Template:
    """A record that stands for every span which differs from it only in its slots.

    A slot is a place in a span's text for an id or an integer. The record's values there are made up.
    """

    record: Record
    slots: Mapping[str, int] = field(default_factory=dict)  # the number of the slot that holds each of these fields
    attribute_slots: Collection[str] = ()  # the keys of the user's attributes that differ; their values are not kept


class ColumnsWanted(NamedTuple):
    """The terms on which a caller takes spans as columns."""

    accepts: Callable[[Template], bool]  # each span of a template that it refuses has a record of its own
    exact_keys: Collection[str]  # attributes that must not be slots, as it needs them in the record


def id_words(hex_ids: Sequence[str]) -> NDArray[np.uint64]:
    """A number for every 16 digits."""
    return np.frombuffer(bytes.fromhex("".join(hex_ids)), ">u8").astype(np.uint64)


@dataclass(frozen=True, slots=True)
class SpanColumns:
    """Spans in the order read. One that is like no other has a template of its own, with no slots."""

    templates: Sequence[Template]  # in the order of their first use
    template: NDArray[np.intp]  # of each span
    first_slot: NDArray[np.intp]  # of each span, in `values`
    values: NDArray[np.uint64]  # a trace id has two slots, and that of a text holds its place in `texts`
    texts: Sequence[str]

    @classmethod
    def of(
        cls,
        templates: Sequence[Template | None],
        template: NDArray[np.intp],
        first_slot: NDArray[np.intp],
        values: NDArray[np.uint64],
        texts: Sequence[str],
    ) -> Self:
        """Make one from templates that are in any order, and not all used."""
        used = list(dict.fromkeys(template.tolist()))
        numbers = np.zeros(len(templates), np.intp)
        numbers[used] = np.arange(len(used))
        return cls([each for at in used if (each := templates[at])], numbers[template], first_slot, values, texts)

    def __len__(self) -> int:
        return len(self.template)

    @property
    def records(self) -> list[Record]:
        """Those of the templates."""
        return [template.record for template in self.templates]

    def where(self, keep: NDArray[np.bool_]) -> Self:
        """These spans alone, and the templates that they use."""
        if keep.all():
            return self
        return self.of(self.templates, self.template[keep], self.first_slot[keep], self.values, self.texts)

    def integers(self, name: str, absent: int) -> NDArray[np.int64]:
        stated = [absent if (value := getattr(each.record, name)) is None else value for each in self.templates]
        return self._filled(name, np.array(stated, np.int64).view(np.uint64)).view(np.int64)

    def ids(self, name: str) -> NDArray[np.uint64]:
        """Span ids as numbers, with 0 for none."""
        return self._filled(name, id_words([getattr(each.record, name) or NO_SPAN for each in self.templates]))

    def trace_ids(self) -> NDArray[np.uint64]:
        """In two columns."""
        halves = id_words([each.record.trace_id for each in self.templates]).reshape(-1, 2)
        return np.column_stack([self._filled("trace_id", halves[:, half], half) for half in (0, 1)])

    def action_ids(self) -> list[str | None]:
        texts = [*self.texts, *(each.record.action_id for each in self.templates)]
        stated = np.arange(len(self.texts), len(texts), dtype=np.uint64)
        return list(map(texts.__getitem__, self._filled("action_id", stated).tolist()))

    def _filled(self, name: str, stated: NDArray[np.uint64], offset: int = 0) -> NDArray[np.uint64]:
        """For each span, what is in the field's slot, or else what `stated` has for its template."""
        slots = [each.slots.get(name, -1) for each in self.templates]
        if max(slots, default=-1) < 0:
            return stated[self.template]
        slot = np.array(slots)[self.template]
        own = self.values.take(self.first_slot + slot + offset, mode="clip")
        return own if min(slots) >= 0 else np.where(slot < 0, stated[self.template], own)


Chunk: TypeAlias = list[Record] | SpanColumns
