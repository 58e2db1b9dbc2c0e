"""The columns that only generations and iterations have."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gputrace.schema import iteration_periods, token_gaps
from gputrace.schema.causes import Cause
from gputrace.schema.record import Record

# Each is a table of integers whose first column, which ascends, is a row of the recording or the number of a mix.
_WIDTHS = {"figures": 5, "prefills": 3, "periods": 4, "buckets": 4, "mixes": 3}
SHARE_UNIT = 1 << 40


class GenerationTables(NamedTuple):
    """What was not measured is -1."""

    figures: NDArray[np.int64]  # a generation's row, iterations, output tokens, first token and longest gap
    prefills: NDArray[np.int64]  # an iteration's row, its prefilling tasks and their time
    periods: NDArray[np.int64]  # a generation's row, and the fields of a `Period`
    buckets: NDArray[np.int64]  # a generation's row, a count of gaps, their sum, and the number of their mix of causes
    mixes: NDArray[np.int64]  # that number, a cause, and its share in `SHARE_UNIT`s
    causes: Sequence[Cause]


class GenerationColumns:
    def __init__(self) -> None:
        self._tables = {name: array("q") for name in _WIDTHS}
        self._causes: dict[Cause, int] = {}
        self._mixes = 0

    def add(self, row: int, record: Record) -> None:
        tables = self._tables
        if record.kind == "iteration":
            tables["prefills"].extend((row, _or_absent(record.prefill_tasks), _or_absent(record.prefill_ns)))
            return
        measured = record.iterations, record.output_tokens, record.first_token_ns, record.token_gap_max_ns
        tables["figures"].extend((row, *map(_or_absent, measured)))
        for period in iteration_periods.from_text(record.iteration_periods) if record.iteration_periods else ():
            tables["periods"].extend((row, *period))
        latest = None
        for gaps, sum_ns, shares in token_gaps.buckets_of(record.token_gaps) if record.token_gaps else ():
            if shares is not latest:  # the usual gaps have one mix between them
                latest, self._mixes = shares, self._mixes + 1
                for cause, share in shares.items():
                    tables["mixes"].extend((self._mixes, self._code(cause), round(share * SHARE_UNIT)))
            tables["buckets"].extend((row, gaps, sum_ns, self._mixes))

    def _code(self, cause: Cause) -> int:
        return self._causes.setdefault(cause, len(self._causes))

    def merge(self, other: "GenerationColumns", first_row: int) -> None:
        for name, table in zip(_WIDTHS, other.finish(), strict=False):
            moved = np.array(table)
            moved[:, 0] += self._mixes if name == "mixes" else first_row
            if name == "buckets":
                moved[:, 3] += self._mixes
            elif name == "mixes":
                moved[:, 1] = np.array([*map(self._code, other._causes)], int)[moved[:, 1]]
            self._tables[name].frombytes(moved.tobytes())
        self._mixes += other._mixes

    def finish(self) -> GenerationTables:
        tables = {name: np.asarray(self._tables[name]).reshape(-1, width) for name, width in _WIDTHS.items()}
        return GenerationTables(**tables, causes=list(self._causes))


def _or_absent(value: int | None) -> int:
    return -1 if value is None or value < 0 else value
