"""The tables that the host hands to kernels: the axes of a strided array, and the arrays of a batch."""

from typing import Any, NamedTuple

from tensorcheck.devices.batch import PIECE, BatchRow
from tensorcheck.devices.jit import Function, inline
from tensorcheck.devices.jit.intrinsics import load
from tensorcheck.formulas.scalar import larger, smaller


class StridedAxis(NamedTuple):
    length: int
    stride: int  # bytes


AXIS, ROW = StridedAxis(0, 0), BatchRow(0, 0, 0, 0, 0, 0)  # which tell `load` the types


@inline
def byte_offset(position: int, axes: int, rank: int) -> int:
    """Where the value at a row-major position lies. `axes` is the address of a table that begins with the last axis."""
    offset = 0
    for i in range(rank):
        axis = load(axes, i, AXIS)
        rest = position // axis.length
        offset += (position - rest * axis.length) * axis.stride
        position = rest
    return offset


def finder(record: Any) -> Function:
    """`find(unit, table, rows)` bisects a table of such records, whose last field is the first of their units."""
    last = len(record) - 1

    @inline
    def find(unit: int, table: int, rows: int) -> int:
        low, high = 0, rows
        while high - low > 1:
            middle = (low + high) >> 1
            low, high = (middle, high) if load(table, middle, record)[last] <= unit else (low, middle)
        return low

    return find


find_row = finder(ROW)


@inline
def piece_of(piece: int, piece_values: int, table: int, rows: int) -> Any:
    """Gives the number of a piece's row in a batch, that row, and the positions that the piece lies between."""
    index = find_row(piece, table, rows)
    row = load(table, index, ROW)
    start = (piece - row.first_piece) * piece_values
    return index, row, start, smaller(start + piece_values, row.length)


@inline
def pieces_of(index: int, table: int) -> Any:
    """Gives the first piece of a row that is reduced, and the one after its last."""
    row = load(table, index, ROW)
    return row.first_piece, row.first_piece + larger((row.length + PIECE - 1) // PIECE, 1)
