"""Arrays in the memory of the host or of a GPU."""

import math
from dataclasses import dataclass, field

from tensorcheck.dtypes import DType


@dataclass(frozen=True, slots=True)
class Array:
    """A view of memory that `owner` keeps alive."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    gpu: int | None  # None for the host
    owner: object = field(compare=False)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether the values lie side by side in row-major order."""
        expected = dense_strides(self.shape, self.dtype)
        if self.strides == expected or not self.count:
            return True
        return all(a == b for a, b, length in zip(self.strides, expected, self.shape, strict=True) if length > 1)

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The length and stride of each axis that matters, from the last to the first. There is at least one."""
        return [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1][::-1] or [(1, 0)]


@dataclass(frozen=True, eq=False)
class Memory:
    """The address space of the host or of one GPU, in which many dense arrays are read in place."""

    gpu: int | None
    owner: object


def dense_strides(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    strides, count = [], 1
    for length in reversed(shape):
        strides.append(dtype.size(count))
        count *= length
    return tuple(reversed(strides))
