"""A tensor of 16-bit floats has few distinct values. One read counts each, which gives its range and its bins."""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorcheck.devices.base import Device
from tensorcheck.devices.cpu.device import Cpu
from tensorcheck.devices.cpu.workspace import WORDS, CpuWorkspace
from tensorcheck.devices.runtime.buffers import as_array, zeros
from tensorcheck.devices.workspace import Box, Given
from tensorcheck.dtypes import BF16, F16, F64, DType
from tensorcheck.execution import plan
from tensorcheck.execution.run import Reader
from tensorcheck.formulas import COPY, Formula
from tensorcheck.formulas.histogram import BIN, Bins
from tensorcheck.records.tensors import Tensor
from tensorcheck.storage.arrays import Array

MIN_VALUES = 1 << 20  # that outweigh the work on a table of all patterns


class Patterns(NamedTuple):
    """The bit patterns that a tensor holds, and how often it holds each."""

    dtype: DType
    words: NDArray[np.uint16]
    times: NDArray[np.int64]

    def ends(self) -> set[float]:
        """Gives the least and the greatest value. One of them is not finite if any value is not."""
        values = self._mapped(COPY)
        return {float(values.min()), float(values.max())}

    def histogram(self, bins: Bins) -> list[int]:
        counts = np.bincount(self._mapped(BIN, bins).astype(np.int64), self.times, bins.number + 1)
        return list(map(int, counts))

    def _mapped(self, formula: Formula, given: Given = ()) -> NDArray[np.float64]:
        x, out = as_array(array("H", self.words.tobytes()), self.dtype), zeros("d", len(self.words))
        CpuWorkspace(1).apply(formula, [x], Box.whole(x), as_array(out, F64), given)
        return np.frombuffer(out)


def are_worth_counting(tensors: Sequence[Tensor], device: Device) -> bool:
    return isinstance(device, Cpu) and all(x.dtype in (BF16, F16) and x.count >= MIN_VALUES for x in tensors)


def count_patterns(reader: Reader, tensors: Sequence[Tensor]) -> Iterator[Patterns]:
    tiles = (tile for tensor in tensors for tile in plan.flat(tensor.as_stored()))
    times = np.zeros(WORDS, np.int64)
    for tile, counts in reader.map(_count, tiles):
        times += np.frombuffer(counts, np.uint32)
        if tile.is_last:
            words = np.flatnonzero(times)
            yield Patterns(tile.tensors[0].dtype, words.astype(np.uint16), times[words])
            times[words] = 0


def _count(device: Device, tile: plan.Tile, x: Array) -> "array[int]":
    return CpuWorkspace(1).count_words(x)
