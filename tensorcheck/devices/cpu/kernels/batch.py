"""Reduces each array of a batch: first its pieces, which threads share out, and then their totals."""

from typing import Any

from tensorcheck.devices.cpu.kernels.operators import runner
from tensorcheck.devices.jit import Function
from tensorcheck.devices.jit.intrinsics import store
from tensorcheck.devices.jit.tables import piece_of, pieces_of
from tensorcheck.devices.jit.terms import given_at, terms
from tensorcheck.devices.workspace import Variant


def pieces(variant: Variant) -> Function:
    run = runner(variant)

    def kernel(first: int, stop: int, scratch: int, table: int, rows: int, totals: int, number: Any) -> int:
        for piece in range(first, stop):
            index, x, start, end = piece_of(piece, table, rows)
            store(totals, piece, run((x, x), 0, start, end, given_at((number, 0.0, 0.0, 0.0), index), scratch))
        return 0

    return kernel


def join(variant: Variant) -> Function:
    run, finish = runner(variant), terms(variant).finish

    def kernel(scratch: int, table: int, rows: int, totals: int, out: int, number: Any) -> int:
        for index in range(rows):
            x, (start, stop), given = (totals, 0, 0), pieces_of(index, table), given_at((number, 0.0, 0.0, 0.0), index)
            store(out, index, finish(run((x, x), 0, start, stop, given, scratch), given))
        return 0

    return kernel
