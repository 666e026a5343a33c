"""The table of what a scan measures, with a row for each tensor.

A model may have a million tensors, most of which are never looked at singly. So the rows stay as the kernels stored
them, the rules and the reports read whole columns, and a record is made only when it is asked for.
"""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, count, groupby, repeat
from operator import attrgetter, ge, le
from typing import Any, Literal, NamedTuple, Protocol

from tensorcheck.dtypes import F64, I64, U64, DType
from tensorcheck.formulas.layout import Layout
from tensorcheck.formulas.statistics import (
    MAX_BLOCK_BYTES,
    NO_MOMENTS,
    NO_RUNS,
    Moments,
    Summary,
    finish_moments,
    finite_census,
    peak_between,
)
from tensorcheck.records import TensorReport
from tensorcheck.records.columns import FIELDS, Columns
from tensorcheck.records.tensors import Tensor
from tensorcheck.words import containing

# By the `struct` code of the two extrema, which alone depends on the dtype.
_EXAMPLE = Summary(finite_census(0, 0.0, 0.0), NO_MOMENTS, NO_RUNS, 0)
_LAYOUTS = {wide: Layout(_EXAMPLE, low=code, high=code) for wide, code in ((U64, "Q"), (I64, "q"), (F64, "d"))}
LEAST_HOLE_BYTES = MAX_BLOCK_BYTES  # a shorter run of zeros could go unseen, and is never one
SUMMARY_BYTES = _LAYOUTS[F64].size
FINISHED = "mean", "std", "l1", "l2"  # as `finish_moments` gives them
BATCH_ROWS = 1024
FEW_ROWS = 16  # up to which records are quicker than columns
OF_NO_VALUES = None, None, 0.0, 0.0

Rows = Iterable[int]
# "typical": the RMS of a typical block. "fill": the offset, the length and the byte of the longest run of one byte
# other than 0. "fractions": how many values are not whole, and the position of the first.
Question = Literal["typical", "fill", "fractions"]
LEAST_FILL_BYTES = 64 << 10  # "fill" may miss a shorter run


class Matches(NamedTuple):
    """How many values, and the position of the first."""

    number: int
    first: int


@dataclass(slots=True)
class Measurement:
    """All that one pass learns about a tensor.

    The first NaN and Inf are row-major positions. In a file, runs of zeros are those of `as_stored()`, as holes are.
    In memory they are row-major, if there are zeros enough for a hole.
    """

    statistics: TensorReport
    first_nan: int | None
    first_posinf: int | None
    first_neginf: int | None
    leading_zeros: int
    trailing_zeros: int
    longest_zeros: range  # empty unless the run takes up LEAST_HOLE_BYTES or more
    row_norms: Sequence[float]  # empty unless they were asked for
    flat: int  # values in blocks that hold one number other than 0


class ValueReader(Protocol):
    """Reads a tensor again. A rule asks only once the table has shown it something."""

    def find(self, tensor: Tensor, low: float, high: float, either_sign: bool) -> Matches: ...

    def measure(self, tensor: Tensor, spans: Iterable[range]) -> Iterable[Measurement]:
        """Measures each span of positions by itself. They come in rising order, and start on whole bytes."""

    def ask(self, tensor: Tensor, question: Question) -> Sequence[float]: ...


def layout_for(dtype: DType) -> Layout[Summary]:
    return _LAYOUTS[dtype.widened]


def rows_where(flags: Iterable[Any]) -> Rows:
    return compress(count(), flags)


def measurement_of(tensor: Tensor, summary: Summary, row_norms: Sequence[float] = ()) -> Measurement:
    """Gives one row. `StatisticsTable.column` spells the same fields for speed, and a test holds the two equal."""
    census, moments, runs, flat = summary
    mean, std, l1, l2 = _finished(moments)
    report = TensorReport(
        name=tensor.name,
        dtype=tensor.type_name,
        shape=tensor.shape,
        count=runs.length,
        nan=census.nan,
        posinf=census.posinf,
        neginf=census.neginf,
        zeros=census.zeros,
        min=_extremum(census.low, moments.finite),
        max=_extremum(census.high, moments.finite),
        mean=mean,
        std=std,
        l1=l1,
        l2=l2,
    )
    is_exact = tensor.dtype.size(runs.longest) >= LEAST_HOLE_BYTES
    return Measurement(
        report,
        census.first_nan if census.nan else None,
        census.first_posinf if census.posinf else None,
        census.first_neginf if census.neginf else None,
        runs.leading,
        runs.trailing,
        range(runs.start, runs.start + runs.longest) if is_exact else range(0),
        row_norms,
        flat,
    )


class StatisticsTable(Columns):
    """A row of `summaries` for each tensor. Some have `row_norms`, and `flushed` counts what a cast makes zero."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        summaries: bytes | bytearray,
        row_norms: Mapping[int, Sequence[float]],
        flushed: Sequence[int] = (),
    ) -> None:
        self.tensors, self.summaries, self.row_norms, self.flushed = tensors, summaries, row_norms, flushed
        self._records: dict[int, Measurement] = {}  # which only a small table keeps

    def __len__(self) -> int:
        return len(self.tensors)

    def __getitem__(self, row: Any) -> Any:
        return self.measurement(range(len(self))[row]).statistics

    def __iter__(self) -> Iterator[TensorReport]:
        return (self.measurement(row).statistics for row in self.all) if self.is_small else super().__iter__()

    @property
    def is_small(self) -> bool:
        return len(self.tensors) <= FEW_ROWS

    def measurement(self, row: int) -> Measurement:
        if row in self._records:
            return self._records[row]
        (summary,) = layout_for(self.tensors[row].dtype).unpack(self._bytes(row, row + 1))
        record = measurement_of(self.tensors[row], summary, self.row_norms.get(row, ()))
        if self.is_small:
            self._records[row] = record
        return record

    def take(self, rows: Sequence[int], tensors: Sequence[Tensor]) -> "StatisticsTable":
        """Gives a table of some rows, for tensors that may be the same ones under other paths."""
        return StatisticsTable(
            tensors,
            b"".join(self._bytes(row, row + 1) for row in rows),
            {new: self.row_norms[old] for new, old in enumerate(rows) if old in self.row_norms},
            [self.flushed[row] for row in rows] if self.flushed else (),
        )

    def column(self, field: str) -> Iterable[Any]:
        """Gives a field of `TensorReport`, or one of `Summary`, for each row."""
        if field in FINISHED:
            return self._finished_columns()[field]
        if field in ("min", "max"):
            extrema, finite = self._extrema("low" if field == "min" else "high"), self._stored("finite")
            return extrema if all(extrema) and all(finite) else map(_extremum, extrema, finite)
        if field in ("name", "dtype", "shape"):
            return map(attrgetter("type_name" if field == "dtype" else field), self.tensors)
        return self._stored("length" if field == "count" else field)

    def batches(self) -> Iterator[Sequence[Iterable[Any]]]:
        for start in range(0, len(self), BATCH_ROWS):
            stop = start + BATCH_ROWS
            batch = StatisticsTable(self.tensors[start:stop], bytes(self._bytes(start, stop)), {})
            finished = batch._finished_columns()
            yield [finished[field] if field in FINISHED else batch.column(field) for field in FIELDS]

    # The rules pick by these the rows in which they could find anything.

    @property
    def all(self) -> Rows:
        return range(len(self))

    def where(self, *fields: str) -> Rows:
        """Gives the rows in which any of the fields is not 0."""
        return chain.from_iterable(rows_where(self._stored(field)) for field in fields)

    def named(self, *words: str, any_case: bool = False) -> Rows:
        return containing(self.names, *words, any_case=any_case)

    def reaching(self, magnitude: float) -> Rows:
        """Gives the rows of floats that have a finite value of this magnitude or more."""
        for start, lows, highs, peak in self._float_sections:
            if peak >= magnitude:
                yield from compress(count(start), map(le, lows, repeat(-magnitude)))
                yield from compress(count(start), map(ge, highs, repeat(magnitude)))

    @cached_property
    def names(self) -> list[str]:
        return list(self.column("name"))

    @cached_property
    def _float_sections(self) -> list[tuple[int, Sequence[float], Sequence[float], float]]:
        """Gives the first row of each, its extrema, and its largest magnitude."""
        sections: list[tuple[int, Sequence[float], Sequence[float], float]] = []
        for layout, start, stop in self._sections:
            if layout is _LAYOUTS[F64]:
                lows, highs = (layout.column(self._bytes(start, stop), field) for field in ("low", "high"))
                sections.append((start, lows, highs, peak_between(min(lows), max(highs))))
        return sections

    @cached_property
    def _sections(self) -> list[tuple[Layout[Summary], int, int]]:
        """Gives the layout, the start and the stop of each run of rows that have one dtype."""
        sections, start = [], 0
        for dtype, run in groupby(map(attrgetter("dtype"), self.tensors)):
            stop = start + len(list(run))
            sections.append((layout_for(dtype), start, stop))
            start = stop
        return sections

    def _bytes(self, start: int, stop: int) -> memoryview:
        return memoryview(self.summaries)[start * SUMMARY_BYTES : stop * SUMMARY_BYTES]

    def _stored(self, field: str) -> "array[Any]":
        return _LAYOUTS[F64].column(self.summaries, field) if self.summaries else array("q")

    def _extrema(self, field: str) -> list[float]:
        parts = (layout.column(self._bytes(start, stop), field) for layout, start, stop in self._sections)
        return list(chain.from_iterable(parts))

    def _finished_columns(self) -> dict[str, Sequence[Any]]:
        moments: Iterable[Any] = zip(*map(self._stored, Moments._fields), strict=True)
        finish = finish_moments if all(self._stored("finite")) else _finished
        columns = list(zip(*map(finish, moments), strict=True)) or [()] * len(FINISHED)
        return dict(zip(FINISHED, columns, strict=True))


def _finished(moments: Moments) -> tuple[float | None, float | None, float, float]:
    return finish_moments(moments) if moments[0] else OF_NO_VALUES


def _extremum(value: float, finite: int) -> float | None:
    """Gives an extremum as it is reported. -0.0 becomes 0.0, since it is chance which zero a device meets first."""
    return value + 0 if finite else None
