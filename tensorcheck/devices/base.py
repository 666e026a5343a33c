"""What every device does, what it is handed, and what comes back."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorcheck import dtypes
from tensorcheck.devices.runtime.layout import Layout
from tensorcheck.devices.workspace import Coded, Workspace
from tensorcheck.dtypes import DType
from tensorcheck.formulas.statistics import NO_MOMENTS, NO_RUNS, Summary, finite_census
from tensorcheck.storage.arrays import Array, Memory
from tensorcheck.storage.files import LocalFile

# What a device reads. An offset counts bytes into a file, is an address in `Memory`, or counts bytes into a dense copy
# of an `Array`.
Origin = LocalFile | Memory | Array

Onlooker = Callable[[int, memoryview], None]  # of the bytes at an offset of a file

MAX_ROW = 1 << 16  # values in a row whose norm is asked for
READ_BYTES = 512 << 10  # stays in the L2 cache between the CPU's copy and its arithmetic

# By the `struct` code of the two extrema, which alone depends on the dtype.
_EXAMPLE = Summary(finite_census(0, 0.0, 0.0), NO_MOMENTS, NO_RUNS, 0)
SUMMARIES = {code: Layout(_EXAMPLE, low=code, high=code) for code in "Qqd"}
SUMMARY_BYTES = SUMMARIES["d"].size


class Segment(NamedTuple):
    """`length` values of one tensor, from position `first`, which lie at byte `offset` of the source.

    If `row` is not 0, they are whole rows of that length, and each row's norm is wanted.
    """

    offset: int
    first: int
    length: int
    row: int

    @property
    def rows(self) -> int:
        return self.length // self.row if self.row else 0


class Task(NamedTuple):
    """Part of one tensor, or many small tensors."""

    source: Origin | Coded  # the latter with one segment, of F32
    dtype: DType
    segments: Sequence[Segment]
    names: Sequence[str]  # of each segment's tensor
    wants_crcs: bool = False  # of the segments' bytes in a file, from a device that `gives_crcs`
    onlooker: Onlooker | None = None  # of each read of the file, for a device that `shows_reads`


class Partial(NamedTuple):
    """The result for one segment."""

    summary: Summary
    row_norms: "array[float]"
    crc: int = 0
    codes: Summary | None = None  # of the stored tensor from which the values were decoded


class Device(ABC):
    name: str

    @abstractmethod
    def task_bytes(self, array: Array | None = None) -> int:
        """The most that one task may hold: of files, or of an array in memory. Its buffers are made to fit."""

    def workers(self, threads: int) -> int:
        """How many of the threads that are offered should hand it work. With 0, the caller does."""
        return threads

    def gives_crcs(self) -> bool:
        """Whether it can take the CRC-32 of what it reads from a file."""
        return False

    def shows_reads(self) -> bool:
        """Whether it can, on this thread, show an onlooker what it reads from a file."""
        return False

    @abstractmethod
    def adopt(self, array: Array) -> Array:
        """The array itself if this device can read it, or else a copy."""

    @abstractmethod
    def workspace(self, threads: int) -> Workspace: ...

    @abstractmethod
    def summarise(self, task: Task) -> list[Partial]: ...


def partials(task: Task, summaries: "array[int]", row_norms: "array[float]", crcs: Sequence[int]) -> list[Partial]:
    """Splits what a kernel stored among the task's segments."""
    extremum = "Q" if task.dtype is dtypes.U64 else "q" if task.dtype.is_integer else "d"
    results, rows_done = [], 0
    for segment, summary, crc in zip(task.segments, SUMMARIES[extremum].unpack(summaries), crcs, strict=True):
        start, rows_done = rows_done, rows_done + segment.rows
        results.append(Partial(summary, row_norms[start:rows_done], crc))
    return results
