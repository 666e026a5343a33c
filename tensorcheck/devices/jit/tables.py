"""Finds a unit of work in a table of arrays."""

from typing import Any

from tensorcheck.devices.batch import PIECE, Row
from tensorcheck.devices.jit import Function, inline
from tensorcheck.devices.jit.intrinsics import load
from tensorcheck.formulas.scalar import larger, smaller

ROW = Row(0, 0, 0, 0, 0)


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
def piece_of(piece: int, table: int, rows: int) -> Any:
    """Gives the number of its row in a batch, that array as an operand, and the positions that it lies between."""
    index = find_row(piece, table, rows)
    row = load(table, index, ROW)
    start = (piece - row.first_piece) * PIECE
    return index, (row.address, row.axes, row.rank), start, smaller(start + PIECE, row.length)


@inline
def pieces_of(index: int, table: int) -> Any:
    """Gives the first piece of a row, and the one after its last."""
    row = load(table, index, ROW)
    return row.first_piece, row.first_piece + larger((row.length + PIECE - 1) // PIECE, 1)
