"""Summarises the arrays of a running model as they go by, and gives the summaries when they are asked for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import islice
from typing import NamedTuple, Protocol

from tensorcheck.devices.base import Device, Segment, Task
from tensorcheck.devices.cpu.threads import share
from tensorcheck.dtypes import F32, DType
from tensorcheck.formulas.statistics import merge
from tensorcheck.statistics import layout_for
from tensorcheck.storage.arrays import Memory

LAYOUT = layout_for(F32)  # of the summary of any floats


class Floats(Protocol):
    """One or more floats that lie side by side. A meter reads them at once, or queues that on their stream."""

    name: str
    dtype: DType
    address: int
    count: int


Groups = Mapping[tuple[DType, bool], Sequence[Floats]]  # by dtype, and by whether they are read only if the flag is set


class Summaries(NamedTuple):
    """A `Summary` for each of the arrays, as kernels store it. That of an array which was passed over has no values."""

    arrays: Sequence[Floats]
    data: bytes


class Meter(ABC):
    """It has a flag that sticks once a NaN or an Inf was read, as an NPU's status register does."""

    room: int  # how many bytes of arrays may wait, so that they are read together
    few_bytes: int  # which it reads in about the time that it takes to be called

    def read(self, arrays: Sequence[Floats], inner: Sequence[Floats] = ()) -> None:
        """A NaN or an Inf in `inner` would have spread to `arrays`, so `inner` need be read only if the flag is set."""
        groups: dict[tuple[DType, bool], list[Floats]] = {}
        for if_set, some in ((False, arrays), (True, inner)):
            for x in some:
                groups.setdefault((x.dtype, if_set), []).append(x)
        if groups:
            self._read(groups)

    @abstractmethod
    def finish(self) -> Callable[[], list[Summaries]]:
        """Ends its work. The function that it returns waits for the device."""

    @abstractmethod
    def _read(self, groups: Groups) -> None: ...


class HostMeter(Meter):
    """Has a device read arrays that lie on the host."""

    room, few_bytes = 256 << 20, 16 << 20

    def __init__(self, device: Device, threads: int) -> None:
        self.device, self.threads = device, device.workers(threads)
        self.found: list[Summaries] = []
        self.is_set = False

    def finish(self) -> Callable[[], list[Summaries]]:
        return lambda: self.found

    def _read(self, groups: Groups) -> None:
        for (dtype, if_set), arrays in groups.items():
            if self.is_set or not if_set:
                data = b"".join(self._summaries(dtype, arrays))
                self.is_set |= not are_finite(data)
                self.found.append(Summaries(arrays, data))

    def _summaries(self, dtype: DType, arrays: Sequence[Floats]) -> list[bytes]:
        """Cuts large arrays into pieces, which threads share out and whose summaries merge in order."""
        most = self.device.task_bytes() // dtype.size(1)
        pieces = [
            (x, Segment(x.address + dtype.size(first), first, min(most, x.count - first), 0))
            for x in arrays
            for first in range(0, x.count, most)
        ]
        found = [b""] * len(pieces)

        def summarise(place: int, _stop: int) -> None:
            x, segment = pieces[place]
            found[place] = bytes(self.device.summarise(Task(Memory(None, x), dtype, [segment], [x.name])).summaries)

        # torch's own threads spin for a while after their work, so others pay off only on much of it.
        share(summarise, len(pieces), 1, min(self.threads, sum([x.count for x in arrays]) // (2 * most)))
        if len(pieces) == len(arrays):
            return found
        summaries = LAYOUT.unpack(b"".join(found))
        return [LAYOUT.pack(reduce(merge, islice(summaries, -(-x.count // most)))) for x in arrays]


def are_finite(summaries: bytes) -> bool:
    return not summaries or LAYOUT.column(summaries, "finite") == LAYOUT.column(summaries, "length")
