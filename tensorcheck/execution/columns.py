"""The statistics of a bundle's parts, as a device stored them."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

from tensorcheck.devices.base import Partials
from tensorcheck.execution.bundles import Bundle
from tensorcheck.formulas.statistics import Moments, finish_moments
from tensorcheck.records import TensorReport
from tensorcheck.records.columns import FIELDS, Columns

MOMENTS = "mean", "std", "l1", "l2"  # as `finish_moments` gives them


class FiniteColumns(Columns):
    """For a bundle all of whose values are finite. It keeps 64 bytes for each part."""

    def __init__(self, bundle: Bundle, partials: Partials) -> None:
        self.tensors = bundle.parts
        self.counts, self.zeros, self.low, self.high = map(partials.column, ("length", "zeros", "low", "high"))
        self.moments = [self.counts, *map(partials.column, Moments._fields[1:])]

    def column(self, field: str) -> Iterable[Any]:
        return self._columns(slice(None), [field])[0]

    def columns(self) -> Iterable[Iterable[Any]]:
        return self._columns(slice(None), FIELDS)

    def __len__(self) -> int:
        return len(self.tensors)

    def __getitem__(self, row: Any) -> Any:
        row = range(len(self))[row]
        columns = self._columns(slice(row, row + 1), FIELDS)
        return TensorReport(**{field: value for field, (value,) in zip(FIELDS, columns, strict=True)})

    def _columns(self, rows: slice, fields: Sequence[str]) -> list[Iterable[Any]]:
        tensors, finished = self.tensors[rows], {}
        if not set(fields).isdisjoint(MOMENTS):
            moments: Iterable[Any] = zip(*(column[rows] for column in self.moments), strict=True)
            finished = dict(zip(MOMENTS, zip(*map(finish_moments, moments), strict=True), strict=True))

        def column(field: str) -> Iterable[Any]:
            match field:
                case "name" | "shape":
                    return map(attrgetter(field), tensors)
                case "dtype":
                    return repeat(tensors[0].dtype.name, len(tensors))
                case "count" | "zeros":
                    return (self.counts if field == "count" else self.zeros)[rows]
                case "min" | "max":
                    return _without_negative_zeros((self.low if field == "min" else self.high)[rows])
                case "nan" | "posinf" | "neginf":
                    return repeat(0, len(tensors))
            return finished[field]

        return list(map(column, fields))


def _without_negative_zeros(extrema: "array[Any]") -> Iterable[Any]:
    """Which zero a device meets first is chance."""
    return extrema if all(extrema) else [extremum + 0 for extremum in extrema]
