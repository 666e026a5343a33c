"""Many arrays of one dtype, which one launch covers."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from tensorcheck.devices.runtime.buffers import table
from tensorcheck.storage.arrays import Array

PIECE = 1 << 15  # values that one warp, or one thread, adds up


class Row(NamedTuple):
    """One array in a batch's table. It begins as an `Operand` does."""

    address: int
    axes: int
    rank: int
    length: int
    first_piece: int


WIDTH = len(Row._fields)


class Batch:
    """The arrays lie in one place, and are all dense or all not. It keeps their layout, and does not keep them."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.dtype, self.rows = arrays[0].dtype, len(arrays)
        self.axes = [] if arrays[0].is_dense else [x.axes for x in arrays]
        *firsts, self.pieces = accumulate((-(-x.count // PIECE) or 1 for x in arrays), initial=0)
        self.table = table((x.address, 0, 0, x.count, first) for x, first in zip(arrays, firsts, strict=True))
        if self.axes:
            self.table[Row._fields.index("rank") :: WIDTH] = array("q", map(len, self.axes))

    def move(self, addresses: Sequence[int]) -> None:
        """Takes other arrays of the same layouts in their place."""
        self.table[::WIDTH] = array("q", addresses)

    def axes_table(self) -> "array[int]":
        return table(axis for axes in self.axes for axis in axes)

    def point_at_axes(self, address: int) -> None:
        """Says where the kernel will find `axes_table`."""
        sizes = (16 * len(axes) for axes in self.axes[:-1])
        self.table[Row._fields.index("axes") :: WIDTH] = array("q", accumulate(sizes, initial=address))
