"""Stream records into a `Table`, a chunk at a time, so that few `Record` objects are alive at once."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter
from typing import Any, Self

import msgspec
import numpy as np

from gputrace.analysis.table.coded_columns import place_columns, place_of, state_columns, state_of
from gputrace.analysis.table.columns import CauseColumns, Codes, Column, SparseColumns
from gputrace.analysis.table.generation_columns import GenerationColumns
from gputrace.analysis.table.memory_columns import OutOfMemory, count_in, out_of_memory_in
from gputrace.analysis.table.open_reports import PROCESS_KEYS, OpenReports
from gputrace.analysis.table.readings import ReadingColumns
from gputrace.analysis.table.relations import has_duplicates, relation_columns
from gputrace.analysis.table.short_names import distinct_labels, distinct_values
from gputrace.analysis.table.table import (
    ABSENT,
    KINDS,
    PHASES,
    REQUEST,
    STEP,
    TASK,
    Kernel,
    Table,
)
from gputrace.errors import InputError
from gputrace.readers.recording import Recording
from gputrace.readers.span_columns import NO_SPAN, ColumnsWanted, SpanColumns, Template, id_words
from gputrace.schema.attributes import BY_FIELD, BY_KEY, RANK_KEY
from gputrace.schema.kernels import NAME_KEY, OPERATOR_KEY, ROLE_KEY
from gputrace.schema.memory import ALLOCATOR_KEY, PEAK_KEY, RETRIES_KEY
from gputrace.schema.record import AttributeValue, Record

_INTEGERS = (*(f"{phase}_ns" for phase in PHASES), "gpu_share_ns", "size", "batch_size", "blocker_ns", "step_number")
# Each column, with the name of its codes.
_CODED = {"blocker": "label"} | {name: name for name in ("label", "state", "place", "kernel", "by")}
_CHUNK_ROWS = 1024
_MOST_BY_VALUES = 10_000
_HEAVIEST = 2.0**56  # the smallest share that a sampling threshold can express
# The fields that `_add_columns` takes from each span, and not from its template.
_FROM_SLOTS = frozenset(("trace_id", "span_id", "parent_span_id", "action_id", "start_ns", "end_ns", *_INTEGERS))

_ALLOCATOR_KEYS = frozenset((RETRIES_KEY, PEAK_KEY))
_KERNEL_KEYS = (ROLE_KEY, NAME_KEY, OPERATOR_KEY)
_WATCHDOG = "gputrace.watchdog"


def _getter(attribute: str) -> Callable[[Record], AttributeValue | None]:
    """A function that finds an attribute in a record: among the user's, then ours, then the resource's."""
    ours = BY_KEY.get(attribute) or BY_FIELD.get(attribute)

    def get(record: Record) -> AttributeValue | None:
        value = record.attributes.get(attribute)
        if value is None and ours:
            value = getattr(record, ours.field)
        return record.resource.get(attribute) if value is None else value

    return get


def _rank(value: AttributeValue | None) -> int:
    return value if type(value) is int and 0 <= value < 2**31 else ABSENT


def _kernel(record: Record) -> Kernel:
    name, operator = (record.attributes.get(key) for key in (NAME_KEY, OPERATOR_KEY))
    return Kernel(str(record.attributes[ROLE_KEY]), str(name) if name else None, str(operator) if operator else None)


def _has_sparse(record: Record) -> bool:
    """Whether `_add_sparse` may find something in it."""
    generates = record.iterations or record.output_tokens is not None or record.kind == "iteration"
    return bool(generates or record.causes or record.attributes or record.marks or _follows_another(record))


def _follows_another(record: Record) -> bool:
    return any(link.relation == "after" for link in record.links)


class TableBuilder:
    """The growing columns of a `Table`. A worker process can send one back, to be merged with the others."""

    def __init__(self, by: str | None) -> None:
        self.by = by
        self.rows = 0
        self.integers = {name: Column(np.int64) for name in ("start_ns", "end_ns", "rank", *_INTEGERS)}
        self.ids = {name: Column(np.uint64, 0) for name in ("trace", "span", "parent")}
        self.weight, self.has_weight = Column(np.float64, 1), Column(np.int8, 1)
        self.causes, self.generations = CauseColumns(), GenerationColumns()
        self.no_watchdog: set[str] = set()
        self.coded: dict[str, Column] = {name: Column(np.int32) for name in _CODED}
        self.codes: dict[str, Codes] = defaultdict(Codes)
        self.marks, self.timings = SparseColumns(), SparseColumns()
        self.allocator = SparseColumns()
        self.out_of_memory: dict[int, OutOfMemory] = {}
        self.after_rows, self.after_spans = array("i"), array("Q")
        self.action_ids: list[tuple[int, bytes]] = []
        self.losses: dict[str, tuple[str, int]] = {}
        self.hidden: dict[str, int] = {}
        self.readings = ReadingColumns()
        self.open_reports = OpenReports()
        self.written_at_ns: int | None = None

    def _spans(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            if record.kind in KINDS:
                yield record
            elif record.kind == "loss" and record.dropped:
                self.losses[record.trace_id + record.span_id] = record.action or "unknown", record.dropped
            elif record.kind == "device":
                self.readings.add(record)
            elif record.kind == "open":
                self.open_reports.add(record)
            elif record.kind == "hidden":
                self.hidden[record.trace_id + record.span_id] = record.size or 0

    def read(self, records: Iterable[Record]) -> Self:
        # A recording's own chunks are shorter where its records are large.
        chunks = records.chunks_or_columns(self._columns_wanted()) if isinstance(records, Recording) else [records]
        try:
            for some in chunks:
                if isinstance(some, SpanColumns):
                    self._add_columns(some)
                    continue
                spans = self._spans(some)
                while chunk := list(islice(spans, _CHUNK_ROWS)):
                    self._add(chunk)
        except OverflowError:
            raise InputError("The recording has a time or a size that does not fit 64 bits.") from None
        self.written_at_ns = records.written_at_ns if isinstance(records, Recording) else None
        return self

    def merge(self, other: Self) -> None:
        """Append what another builder has read."""
        for name, column in (self.integers | self.ids).items():
            column.extend_array((other.integers | other.ids)[name].finish())
        self.weight.extend_array(other.weight.finish())
        self.has_weight.extend_array(other.has_weight.finish())
        self.causes.merge(other.causes, self.rows)
        self.generations.merge(other.generations, self.rows)
        self.no_watchdog |= other.no_watchdog
        for name, codes in _CODED.items():
            self.coded[name].extend_array(self.codes[codes].translate(other.codes[codes], other.coded[name].finish()))
        self._check_by()
        self.marks.merge(other.marks, self.rows)
        self.timings.merge(other.timings, self.rows)
        self.allocator.merge(other.allocator, self.rows)
        self.out_of_memory |= {row + self.rows: noted for row, noted in other.out_of_memory.items()}
        self.after_rows.extend(row + self.rows for row in other.after_rows)
        self.after_spans.extend(other.after_spans)
        self.action_ids += [(row + self.rows, chunk) for row, chunk in other.action_ids]
        self.losses |= other.losses
        self.hidden |= other.hidden
        self.readings.merge(other.readings)
        self.open_reports.merge(other.open_reports)
        self.rows += other.rows

    def has_duplicates(self) -> bool:
        return has_duplicates(self.ids["trace"].finish().reshape(-1, 2), self.ids["span"].finish())

    def _add(self, chunk: list[Record]) -> None:
        for name in ("start_ns", "end_ns", *_INTEGERS):
            self.integers[name].extend(list(map(attrgetter(name), chunk)))
        self.ids["trace"].extend_array(id_words([r.trace_id for r in chunk]))
        self.ids["span"].extend_array(id_words([r.span_id for r in chunk]))
        self.ids["parent"].extend_array(id_words([r.parent_span_id or NO_SPAN for r in chunk]))
        self._add_action_ids([r.action_id for r in chunk])
        self._add_labels(chunk, Column.extend)
        self._add_sparse(enumerate(chunk, self.rows))
        self.rows += len(chunk)

    def _columns_wanted(self) -> ColumnsWanted:
        ours = BY_KEY.get(self.by or "") or BY_FIELD.get(self.by or "")
        by_field = ours.field if ours else self.by
        fields, exact = _FROM_SLOTS - {by_field}, {*_ALLOCATOR_KEYS, *_KERNEL_KEYS, self.by}

        def accepts(template: Template) -> bool:
            """Whether nothing that differs between its spans is read from a record."""
            record = template.record
            return (
                record.kind in KINDS
                and fields.issuperset(template.slots)
                and not any(key in exact or key.endswith("_ns") for key in template.attribute_slots)
                and not (record.marks or _follows_another(record) or ALLOCATOR_KEY in record.attributes)
            )

        return ColumnsWanted(accepts, [BY_FIELD["thread_id"].key, *filter(None, [by_field])])

    def _add_columns(self, spans: SpanColumns) -> None:
        is_row = {id(record) for record in self._spans(spans.records)}
        spans = spans.where(np.array([id(record) in is_row for record in spans.records], bool)[spans.template])
        if not (records := spans.records):
            return
        for name in ("start_ns", "end_ns", *_INTEGERS):
            self.integers[name].extend_array(spans.integers(name, ABSENT))
        self.ids["trace"].extend_array(spans.trace_ids().ravel())
        self.ids["span"].extend_array(spans.ids("span_id"))
        self.ids["parent"].extend_array(spans.ids("parent_span_id"))
        self._add_action_ids(spans.action_ids())
        self._add_labels(records, lambda column, values: column.extend_array(np.array(values)[spans.template]))
        rows = np.flatnonzero(np.array(list(map(_has_sparse, records)))[spans.template])
        self._add_sparse(
            zip((rows + self.rows).tolist(), map(records.__getitem__, spans.template[rows].tolist()), strict=True)
        )
        self.rows += len(spans)

    def _add_action_ids(self, action_ids: list[str | None]) -> None:
        for at in range(0, len(action_ids), _CHUNK_ROWS):  # looking one up decodes its whole list
            some = action_ids[at : at + _CHUNK_ROWS]
            self.action_ids.append((self.rows + at, msgspec.json.encode(some) if any(some) else b""))

    def _add_labels(self, chunk: list[Record], extend: Callable[[Column, Sequence[Any]], None]) -> None:
        """Add what the spans of a template share. `extend` is given a value for each record."""
        extend(self.weight, [1.0 if r.weight is None else r.weight for r in chunk])
        extend(self.has_weight, [r.weight is not None for r in chunk])
        labels, states, places = self.codes["label"], self.codes["state"], self.codes["place"]
        extend(self.coded["label"], [labels[r.model, r.action] for r in chunk])
        extend(
            self.coded["blocker"], [labels[r.blocker_model, r.blocker_action] if r.blocker_ns else -1 for r in chunk]
        )
        extend(self.coded["state"], [states[state] for state in map(state_of, chunk)])
        resources = {id(r.resource): r.resource for r in chunk}
        self.no_watchdog.update(str(each[_WATCHDOG]) for each in resources.values() if each.get(_WATCHDOG))
        processes = {key: tuple(map(resource.get, PROCESS_KEYS)) for key, resource in resources.items()}
        extend(self.coded["place"], [places[processes[id(r.resource)], place_of(r)] for r in chunk])
        ranks = {key: _rank(resource.get(RANK_KEY)) for key, resource in resources.items()}
        extend(self.integers["rank"], [ranks[id(r.resource)] for r in chunk])
        kernels = self.codes["kernel"]
        extend(self.coded["kernel"], [kernels[_kernel(r)] if ROLE_KEY in r.attributes else ABSENT for r in chunk])
        if self.by is not None:
            values = self.codes["by"]  # the type keeps True apart from 1
            extend(self.coded["by"], [values.optional((v, type(v)), v) for v in map(_getter(self.by), chunk)])
            self._check_by()

    def _check_by(self) -> None:
        if len(self.codes["by"]) > _MOST_BY_VALUES:
            raise InputError(f"{self.by} has over {_MOST_BY_VALUES:,} values, too many to split a report by.")

    def _add_sparse(self, chunk: Iterable[tuple[int, Record]]) -> None:
        for row, record in chunk:
            if record.causes:
                self.causes.add(row, record.causes)
            if record.iterations or record.output_tokens is not None or record.kind == "iteration":
                self.generations.add(row, record)
            if record.attributes:
                for key, value in record.attributes.items():
                    if type(value) is int and key.endswith("_ns"):
                        self.timings.add(key, row, value)
                    elif key in _ALLOCATOR_KEYS and (count := count_in(record.attributes, key)):
                        self.allocator.add(key, row, count)
                if record.result == "failed" and ALLOCATOR_KEY in record.attributes:
                    self.out_of_memory[row] = out_of_memory_in(record.attributes)
            for name, time_ns in record.marks:
                self.marks.add(name, row, time_ns - record.start_ns)
            for link in record.links:
                if link.relation == "after":
                    self.after_rows.append(row)
                    self.after_spans.append(int(link.span_id, 16))

    def finish(self) -> Table:
        """Make the table. This empties the builder, so that each column is freed as soon as it can be."""
        integers: dict[str, Any] = {name: self.integers.pop(name).finish() for name in list(self.integers)}
        span_ids, trace_ids = self.ids["span"].finish(), self.ids["trace"].finish().reshape(-1, 2)
        states, weight = state_columns(self.codes["state"], self.coded.pop("state").finish()), self.weight.finish()
        after = np.asarray(self.after_rows), np.asarray(self.after_spans)
        if self.rows and not 0 <= weight.min() <= weight.max() <= _HEAVIEST:
            weight = weight.clip(0, _HEAVIEST)
        dropped: Counter[str] = Counter()
        for reason, count in self.losses.values():
            dropped[reason] += count
        integers["total_ns"] = integers.pop("end_ns") - integers["start_ns"]
        counted = np.isin(states["kind"], (TASK, REQUEST, STEP))
        return Table(
            phase_ns={phase: integers.pop(f"{phase}_ns") for phase in PHASES},
            **integers,
            **states,
            **place_columns(self.codes.pop("place", Codes()), self.coded.pop("place").finish()),
            **relation_columns(trace_ids, span_ids, self.ids.pop("parent").finish(), *after),
            weight=weight,
            has_weight=self.has_weight.finish().view(bool),
            stored=self.causes.finish(),
            generations=self.generations.finish(),
            readings=self.readings.finish(),
            no_watchdog=sorted(self.no_watchdog),
            label=self.coded["label"].finish(),
            labels=distinct_labels(self.codes["label"]),
            kernel=self.coded["kernel"].finish(),
            kernels=list(self.codes["kernel"]),
            blocker=self.coded["blocker"].finish(),
            by=self.by,
            by_value=np.broadcast_to(np.int32(ABSENT), self.rows) if self.by is None else self.coded["by"].finish(),
            by_values=distinct_values([value for value, _ in self.codes["by"]]),
            trace_ids=trace_ids,
            span_ids=span_ids,
            action_ids=self.action_ids,
            marks=self.marks.finish(),
            timings=self.timings.finish(),
            allocator=self.allocator.finish(),
            out_of_memory=self.out_of_memory,
            dropped=dict(dropped),
            open_reports=self.open_reports,
            written_at_ns=self.written_at_ns,
            hidden=max(0, sum(self.hidden.values())),
            weighted=bool((((weight != 1) | (states["kept"] != ABSENT)) & counted).any()),
        )


def build_table(records: Iterable[Record], by: str | None = None) -> Table:
    """Make a table in one pass over `records`. `by` names an attribute that will split the groups of a report."""
    return TableBuilder(by).read(records).finish()
