"""Many arrays of one dtype, which one launch covers."""

import math
from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate, repeat
from typing import NamedTuple

from tensorcheck.devices.runtime.buffers import table
from tensorcheck.storage.arrays import Array

PIECE, MAP_PIECE = 1 << 15, 1 << 13  # values that one warp or thread takes: of a reduction, and of a map
AXIS_BYTES = 16


class BatchRow(NamedTuple):
    """One array in a batch's table. It begins as an `Operand` does."""

    address: int
    axes: int
    rank: int
    out: int  # to which a map writes
    length: int
    first_piece: int


WIDTH = len(BatchRow._fields)


class Batch:
    """The layouts of arrays that lie in one place, and are all dense or all not. It does not keep them alive.

    With `outs`, which are the addresses of their results, it is for a map, and else for a reduction.
    """

    def __init__(self, arrays: Sequence[Array], outs: Sequence[int] = ()) -> None:
        self.dtype, self.rows = arrays[0].dtype, len(arrays)
        self.axes = [] if arrays[0].is_dense else [x.axes for x in arrays]
        lengths, piece = [math.prod(x.shape) for x in arrays], MAP_PIECE if outs else PIECE
        *first_pieces, self.pieces = accumulate([-(-length // piece) or 1 for length in lengths], initial=0)
        addresses, ranks = [x.address for x in arrays], map(len, self.axes) if self.axes else repeat(0)
        self._table = table(zip(addresses, repeat(0), ranks, outs or repeat(0), lengths, first_pieces))

    def move(self, addresses: Sequence[int]) -> None:
        """Takes other arrays of the same layouts in their place."""
        self._table[::WIDTH] = array("q", addresses)

    def table(self, place: Callable[["array[int]"], int]) -> "array[int]":
        """Gives its rows. They point at a table of axes, which `place` puts where kernels can read it."""
        if self.axes:
            first = place(table(axis for axes in self.axes for axis in axes))
            sizes = (AXIS_BYTES * len(axes) for axes in self.axes[:-1])
            self._table[BatchRow._fields.index("axes") :: WIDTH] = array("q", accumulate(sizes, initial=first))
        return self._table
