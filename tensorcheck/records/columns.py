"""The statistics of many tensors, kept as columns. A model may have a million, and most are never looked at singly."""

from abc import abstractmethod
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from itertools import accumulate, chain, repeat
from operator import attrgetter
from typing import Any

from tensorcheck.records import CheckpointReport, TensorReport

FIELDS = tuple(field.name for field in fields(TensorReport))


class Columns(Sequence[TensorReport]):
    """It makes a record when it is asked for one, and does not keep it."""

    @abstractmethod
    def column(self, field: str) -> Iterable[Any]:
        """Gives one of the records' fields for each of them."""

    def columns(self) -> Iterable[Iterable[Any]]:
        return map(self.column, FIELDS)

    def __iter__(self) -> Iterator[TensorReport]:
        """Filling one field of all records at a time takes a quarter as long as calling their class."""
        records = list(map(object.__new__, repeat(TensorReport, len(self))))
        for field, column in zip(FIELDS, self.columns(), strict=True):
            deque(map(getattr(TensorReport, field).__set__, records, column), 0)
        return iter(records)


def column_of(records: Sequence[TensorReport], field: str) -> Iterable[Any]:
    return records.column(field) if isinstance(records, Columns) else map(attrgetter(field), records)


class Joined(Columns):
    """Columns and records, one after another."""

    def __init__(self, parts: Sequence[Sequence[TensorReport]]) -> None:
        self.parts = parts
        self.starts = list(accumulate(map(len, parts), initial=0))

    def column(self, field: str) -> Iterable[Any]:
        return chain.from_iterable(column_of(part, field) for part in self.parts)

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, place: Any) -> Any:
        place = range(len(self))[place]
        part = bisect_right(self.starts, place) - 1
        return self.parts[part][place - self.starts[part]]

    def __iter__(self) -> Iterator[TensorReport]:
        return chain.from_iterable(self.parts)


class ByName(Mapping[str, TensorReport]):
    """Add to `records` and `columns` before anything is looked up."""

    def __init__(self) -> None:
        self.records: dict[str, TensorReport] = {}
        self.columns: list[Columns] = []

    @cached_property
    def _homes(self) -> dict[str, tuple[Columns, int]]:
        return {name: (columns, row) for columns in self.columns for row, name in enumerate(columns.column("name"))}

    def __len__(self) -> int:
        return len(self.records) + sum(map(len, self.columns))

    def __iter__(self) -> Iterator[str]:
        return chain(self.records, *(columns.column("name") for columns in self.columns))

    def __contains__(self, name: object) -> bool:
        return name in self.records or name in self._homes

    def __getitem__(self, name: str) -> TensorReport:
        if name in self.records:
            return self.records[name]
        columns, row = self._homes[name]
        return columns[row]


def with_records(report: CheckpointReport) -> CheckpointReport:
    """Gives it as the API promises it, with a tuple of records for each file."""
    return replace(report, files=tuple(replace(file, tensors=tuple(file.tensors)) for file in report.files))
