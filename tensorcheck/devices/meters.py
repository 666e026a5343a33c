"""Summarises the arrays of a running model as they go by, and gives the summaries when they are asked for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple, Protocol

from tensorcheck.devices.base import Device, Segment, Task
from tensorcheck.dtypes import F32, DType
from tensorcheck.formulas.statistics import Summary, merge
from tensorcheck.statistics import layout_for
from tensorcheck.storage.arrays import Memory

LAYOUT = layout_for(F32)  # of the summary of any floats


class Floats(Protocol):
    """One or more floats that lie side by side."""

    name: str
    dtype: DType
    count: int


class Summaries(NamedTuple):
    """A `Summary` for each of the arrays, as kernels store it."""

    arrays: Sequence[Floats]
    data: bytes


class Meter(ABC):
    @abstractmethod
    def read(self, array: Floats, address: int) -> None:
        """Reads the values at once, or queues that on their stream. Later work may then change or free them."""

    @abstractmethod
    def finish(self) -> Callable[[], list[Summaries]]:
        """Ends its work. The function that it returns waits for the device."""


class HostMeter(Meter):
    """Has another device read arrays that lie on the host."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.found: list[Summaries] = []

    def read(self, array: Floats, address: int) -> None:
        dtype, most = array.dtype, self.device.task_bytes() // array.dtype.size(1)
        pieces: list[Summary] = []
        for first in range(0, array.count, most):
            segment = Segment(address + dtype.size(first), first, min(most, array.count - first), 0)
            task = Task(Memory(None, array), dtype, [segment], [array.name])
            pieces += LAYOUT.unpack(self.device.summarise(task).summaries)
        self.found.append(Summaries([array], LAYOUT.pack(reduce(merge, pieces))))

    def finish(self) -> Callable[[], list[Summaries]]:
        return lambda: self.found


def are_finite(summaries: bytes) -> bool:
    return not summaries or LAYOUT.column(summaries, "finite") == LAYOUT.column(summaries, "length")
