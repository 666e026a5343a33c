"""What the engine hands to a device, and what comes back."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorcheck import dtypes
from tensorcheck.devices.runtime.layout import Layout
from tensorcheck.devices.workspace import Workspace
from tensorcheck.dtypes import DType
from tensorcheck.formulas.statistics import NO_MOMENTS, NO_RUNS, Summary, finite_census
from tensorcheck.records import NpuReport
from tensorcheck.storage import Array, Source

if TYPE_CHECKING:
    from tensorcheck.devices.npu.device import Npu

MAX_ROW = 1 << 16  # values in a row whose norm is asked for
READ_BYTES = 512 << 10  # stays in the L2 cache between the CPU's copy and its arithmetic

# By the `struct` code of the two extrema, which alone depends on the dtype.
_EXAMPLE = Summary(finite_census(0, 0.0, 0.0), NO_MOMENTS, NO_RUNS)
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

    source: Source
    dtype: DType
    segments: Sequence[Segment]
    names: Sequence[str]  # of each segment's tensor


class Partial(NamedTuple):
    """The result for one segment."""

    summary: Summary
    row_norms: "array[float]"


class Device(ABC):
    @property
    def npu(self) -> "Npu | None":
        """Itself, if it finds overflow by a status register."""
        return None

    def npu_report(self) -> NpuReport | None:
        return None

    def tile_workers(self, threads: int) -> int:
        """How many threads may hand it tiles. With 0, the caller does."""
        return threads

    @abstractmethod
    def task_bytes(self, source: Source) -> int:
        """The most that one task may hold."""

    @abstractmethod
    def workers(self, source: Source, threads: int) -> int:
        """How many threads should run tasks. With 0, the caller runs them itself."""

    @abstractmethod
    def adopt(self, array: Array) -> Array:
        """The array itself if this device can read it, or else a copy."""

    @abstractmethod
    def workspace(self, threads: int) -> Workspace: ...

    @abstractmethod
    def summarise(self, task: Task) -> list[Partial]: ...


def partials(task: Task, summaries: "array[int]", row_norms: "array[float]") -> list[Partial]:
    """Splits what a kernel stored among the task's segments."""
    extremum = "Q" if task.dtype is dtypes.U64 else "q" if task.dtype.is_integer else "d"
    results, rows_done = [], 0
    for segment, summary in zip(task.segments, SUMMARIES[extremum].unpack(summaries), strict=True):
        results.append(Partial(summary, row_norms[rows_done : rows_done + segment.rows]))
        rows_done += segment.rows
    return results
