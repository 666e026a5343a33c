"""What every device does, what it is handed, and what comes back."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tensorcheck.devices.runtime.buffers import thread_buffer
from tensorcheck.devices.workspace import Coded, Workspace
from tensorcheck.dtypes import DType
from tensorcheck.encodings.quantised import Decoder
from tensorcheck.formulas.statistics import Summary
from tensorcheck.statistics import layout_for
from tensorcheck.storage.arrays import Array, Memory
from tensorcheck.storage.files import LocalFile

# What a device reads. An offset counts bytes into a file, is an address in `Memory`, or counts bytes into a dense copy
# of an `Array`.
Origin = LocalFile | Memory | Array

OnRead = Callable[[int, memoryview], None]  # of the bytes at an offset of a file

MAX_ROW = 1 << 16  # values in a row whose norm is asked for
MAX_SEGMENTS = 1024  # in a task
READ_BYTES = 512 << 10  # stays in the L2 cache between the CPU's copy and its arithmetic


def fits_a_task(size: int, segments: int, most_bytes: int) -> bool:
    return size <= most_bytes and segments <= MAX_SEGMENTS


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
    on_read: OnRead | None = None  # of each read of the file, for a device that `shows_reads`


class KernelSpec(NamedTuple):
    """What decides which kernels a task takes."""

    dtype: DType
    decoder: Decoder | None = None
    has_rows: bool = False


class Partial(NamedTuple):
    """The result for one segment."""

    summary: Summary
    row_norms: "array[float]"
    crc: int = 0
    codes: Summary | None = None  # of the stored tensor from which the values were decoded


class Partials:
    """What a kernel stored for the segments of a task."""

    def __init__(self, task: Task, summaries: "array[int]", row_norms: "array[float]", crcs: Sequence[int]) -> None:
        self.dtype, self.summaries, self.row_norms, self.crcs = task.dtype, summaries, row_norms, crcs
        self.rows = [segment.rows for segment in task.segments] if row_norms else [0] * len(task.segments)

    def __iter__(self) -> Iterator[Partial]:
        summaries, done = layout_for(self.dtype).unpack(self.summaries), 0
        for summary, rows, crc in zip(summaries, self.rows, self.crcs, strict=True):
            yield Partial(summary, self.row_norms[done : done + rows], crc)
            done += rows


class Device(ABC):
    name: str
    tiles_at_once = 1  # how many times the usual size a comparison's tiles should have, to pay for a call
    tasks_at_once = 1  # the most that a scan of local files should give a thread in one job

    @abstractmethod
    def task_bytes(self, array: Array | None = None) -> int:
        """The most that one task may hold: of files, or of an array in memory. Its buffers are made to fit."""

    @contextmanager
    def room_for_files(self, size: int) -> Iterator[int]:
        """Gives the address of a buffer for what this thread reads, and then hands to a workspace."""
        yield thread_buffer(size)

    def workers(self, threads: int) -> int:
        """How many of the threads that are offered should hand it work. With 0, the caller does."""
        return threads

    def prepare(self, specs: Iterable[KernelSpec], threads: int) -> None:  # noqa: B027
        """Hears of tasks before they come, which lets it compile their kernels side by side."""

    def gives_crcs(self) -> bool:
        """Whether it can take the CRC-32 of what it reads from a file."""
        return False

    def shows_reads(self) -> bool:
        """Whether it can, on this thread, show `on_read` what it reads from a file."""
        return False

    @abstractmethod
    def adopt(self, array: Array) -> Array:
        """The array itself if this device can read it, or else a copy."""

    @abstractmethod
    def workspace(self, threads: int) -> Workspace: ...

    @abstractmethod
    def summarise(self, task: Task) -> Partials: ...
