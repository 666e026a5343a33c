"""Reduces each array of a batch: a warp for each piece, and then a warp for each array."""

from typing import Any

from tensorcheck.devices.cuda.kernels import cuda_jit
from tensorcheck.devices.cuda.kernels.loops import across_warp, lane_number, warp_number
from tensorcheck.devices.cuda.kernels.operators import warp_runner
from tensorcheck.devices.jit import Function
from tensorcheck.devices.jit.intrinsics import store
from tensorcheck.devices.jit.tables import piece_of, pieces_of
from tensorcheck.devices.jit.terms import given_at, terms
from tensorcheck.devices.workspace import Variant


def pieces(variant: Variant, size: int) -> Function:
    run, merge_lanes = warp_runner(variant, size), across_warp(terms(variant).merge)
    width = variant.operands[0].size(1) or 1

    @cuda_jit
    def kernel(warps: int, table: int, rows: int, totals: int, number: Any) -> None:
        piece = warp_number()
        if piece < warps:
            index, (address, axes, rank), start, stop = piece_of(piece, table, rows)
            lead = (address // width) & (size - 1)  # positions count from the start of a pack, which is aligned
            x, given = (address - lead * width, axes, rank), given_at((number, 0.0, 0.0, 0.0), index)
            total = merge_lanes(run((x, x), 0, lead + start, lead + stop, given))
            if lane_number() == 0:
                store(totals, piece, total)

    return kernel


def join(variant: Variant) -> Function:
    run, merge_lanes, finish = warp_runner(variant, 1), across_warp(terms(variant).merge), terms(variant).finish

    @cuda_jit
    def kernel(table: int, rows: int, totals: int, out: int, number: Any) -> None:
        index = warp_number()
        if index < rows:
            x, (start, stop), given = (totals, 0, 0), pieces_of(index, table), given_at((number, 0.0, 0.0, 0.0), index)
            total = merge_lanes(run((x, x), 0, start, stop, given))
            if lane_number() == 0:
                store(out, index, finish(total, given))

    return kernel
