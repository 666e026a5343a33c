"""The statistics of many tensors, kept as columns. A model may have a million, and most are never looked at singly."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from itertools import repeat
from operator import attrgetter
from typing import Any

from tensorcheck.records import CheckpointReport, TensorReport

FIELDS = tuple(field.name for field in fields(TensorReport))


class Columns(Sequence[TensorReport]):
    """A sequence of records that holds their columns, and makes a record only when it is asked for one."""

    @abstractmethod
    def column(self, field: str) -> Iterable[Any]:
        """Gives one of the records' fields for each of them."""

    @abstractmethod
    def batches(self) -> Iterator[Sequence[Iterable[Any]]]:
        """Gives all the columns, for a few rows at a time."""

    def __iter__(self) -> Iterator[TensorReport]:
        """Makes the records a field at a time, which takes a quarter as long as calling their class."""
        for first, *others in self.batches():
            names = list(first)
            records = list(map(object.__new__, repeat(TensorReport, len(names))))
            for field, column in zip(FIELDS, (names, *others), strict=True):
                deque(map(getattr(TensorReport, field).__set__, records, column), 0)
            yield from records


def column_of(records: Sequence[TensorReport], field: str) -> Iterable[Any]:
    return records.column(field) if isinstance(records, Columns) else map(attrgetter(field), records)


def with_records(report: CheckpointReport) -> CheckpointReport:
    """Gives it as the API promises it, with a tuple of records for each file."""
    return replace(report, files=tuple(replace(file, tensors=tuple(file.tensors)) for file in report.files))
