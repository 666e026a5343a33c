"""Arrays in the memory of the host or of a GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from tensorcheck.dtypes import F4, DType
from tensorcheck.records.tensors import Extent, Source, Tensor, have_one_order, row_major


@dataclass(slots=True)
class Array:
    """A view of memory that `owner` keeps alive. It is never changed; freezing it would slow every operator's call."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    gpu: int | None  # None for the host
    owner: Any = field(compare=False)
    name: str | None = None  # of the tensor in a file from which it was read

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether the values lie side by side in row-major order."""
        expected = dense_strides(self.shape, self.dtype)
        return self.strides == expected or not self.count or have_one_order(self.shape, self.strides, expected)

    @property
    def memory_order(self) -> list[int] | None:
        """The axes from the longest stride to the shortest, or None if there is nothing to gain by moving them."""
        if self.is_dense or 0 in self.strides:
            return None
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    def permuted(self, axes: Sequence[int]) -> "Array":
        return replace(self, shape=tuple(self.shape[i] for i in axes), strides=tuple(self.strides[i] for i in axes))

    def repeated(self, count: int) -> "Array":
        """Its one value, many times."""
        return replace(self, shape=(count,), strides=(0,))

    @property
    def is_aligned(self) -> bool:
        width = self.dtype.size(1) or 1
        return not (self.address % width or (not self.is_dense and any(stride % width for _, stride in self.axes)))

    @property
    def axes(self) -> list[tuple[int, int]]:
        """Lengths and strides, from the last axis to the first, of the fewest axes (at least one) that describe it."""
        axes: list[tuple[int, int]] = []
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if axes and stride == axes[-1][0] * axes[-1][1]:
                axes[-1] = axes[-1][0] * length, axes[-1][1]
            elif length != 1:
                axes.append((length, stride))
        return axes or [(1, 0)]

    @property
    def span(self) -> tuple[int, int]:
        """How many bytes the values reach back from `address`, and how many they stretch over."""
        if self.is_dense:
            return 0, self.dtype.size(self.count)
        reaches = [(length - 1) * stride for length, stride in self.axes]
        return -sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + self.dtype.size(1)


@dataclass(frozen=True, eq=False, repr=False)
class Memory(Source):
    """The address space of the host or of one GPU, in which arrays are read in place while `owner` keeps them alive."""

    path = None
    gpu: int | None
    owner: object

    @property
    def is_on_a_gpu(self) -> bool:
        return self.gpu is not None

    def tensor(self, name: str, array: Array) -> Tensor:
        extent = Extent(self, array.address, None if array.is_dense else array.strides)
        return Tensor(name, array.dtype, array.shape, (extent,))

    def array(self, tensor: Tensor) -> Array:
        _, address, strides, _ = tensor.extents[0]
        strides = strides or dense_strides(tensor.shape, tensor.dtype)
        return Array(address, tensor.dtype, tensor.shape, strides, self.gpu, self.owner)


@lru_cache(1024)
def dense_strides(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    return tuple(map(dtype.size, row_major(shape)))


def unpair(pairs: Array) -> Array:
    """Bytes that hold two F4 values each, as those values."""
    if not pairs.is_dense:
        raise TypeError("packed F4 values must be contiguous")
    *outer, last = pairs.shape or (1,)
    shape = (*outer, 2 * last)
    return replace(pairs, dtype=F4, shape=shape, strides=dense_strides(shape, F4))
