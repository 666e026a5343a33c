"""The NPU's memory. Freed blocks are used again: paging one in takes longer than the arithmetic on it."""

import math
import weakref
from array import array
from collections import deque
from contextlib import suppress

from tensorcheck.devices.runtime.buffers import address_of, zeros
from tensorcheck.dtypes import DType
from tensorcheck.storage.arrays import Array, dense_strides

REUSED_SIZES = range(1 << 18, (16 << 20) + 1)

_spare: "deque[array[int]]" = deque(maxlen=4)


def allocate(dtype: DType, shape: tuple[int, ...]) -> Array:
    """Gives room for a tensor. A small one holds zeros, and a large one may hold anything."""
    size = dtype.size(math.prod(shape))
    block = _block(size) if size in REUSED_SIZES else zeros("B", size)
    owner = memoryview(block)[:size]
    if size in REUSED_SIZES:
        weakref.finalize(owner, _spare.append, block)
    return Array(address_of(block), dtype, shape, dense_strides(shape, dtype), None, owner)


def _block(size: int) -> "array[int]":
    with suppress(IndexError):
        block = _spare.pop()
        if len(block) >= size:
            return block
    return zeros("B", size)
