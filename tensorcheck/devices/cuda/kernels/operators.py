"""The operator kernels. A thread takes `size` neighbouring values at a time, as a pack that one instruction loads."""

from typing import Any

import numpy as np
from numba import cuda

from tensorcheck.devices.cuda.geometry import SEARCH_VALUES, WARP
from tensorcheck.devices.cuda.kernels.intrinsics import load_fresh
from tensorcheck.devices.cuda.kernels.loops import across_warp, lane_number, store_once, warp_number
from tensorcheck.devices.cuda.kernels.packs import pack_loader, pack_storer
from tensorcheck.devices.jit import Function, inline
from tensorcheck.devices.jit.intrinsics import store, tabulated, unrolled
from tensorcheck.devices.jit.tables import piece_of, pieces_of
from tensorcheck.devices.jit.terms import NOTHING_GIVEN, given_at, one_given_at, terms
from tensorcheck.devices.workspace import Variant
from tensorcheck.dtypes import BF16, F16, F32
from tensorcheck.formulas.pnorm import largest, smallest
from tensorcheck.formulas.scalar import smaller

LINE_VALUES = 64  # of 16 bits in a cache line
IN_FLIGHT = 4  # packs that a thread loads before it looks at the first


def rows(variant: Variant, size: int) -> Function:
    """For an `inner` of 1. A warp takes one piece of a row."""
    run, reduces = warp_runner(variant, size), variant.reduces
    finish, merge_lanes = terms(variant).finish, across_warp(terms(variant).merge)

    def kernel(units, x, x_axes, x_rank, y, y_axes, y_rank, out, length, inner, pieces, a, b, c, d):  # type: ignore[no-untyped-def]
        unit = warp_number()
        if unit < units:
            operands, row = ((x, x_axes, x_rank), (y, y_axes, y_rank)), unit // pieces
            share = ((length + pieces - 1) // pieces + LINE_VALUES - 1) & -LINE_VALUES  # rounded up
            end = (row + 1) * length
            start, given = smaller(row * length + (unit - row * pieces) * share, end), given_at((a, b, c, d), row)
            state = run(operands, out, start, smaller(start + share, end), given)
            if reduces:
                total = merge_lanes(state)
                if lane_number() == 0:
                    store(out, unit, finish(total, given) if pieces == 1 else total)

    return kernel


def columns(variant: Variant, size: int) -> Function:
    """A thread takes a pack of columns, in every `pieces`th row. So neighbouring threads read neighbouring bytes."""
    reduces, each_column, tabulate = variant.reduces, unrolled(size), tabulated(size)
    # A reduction has few threads, since each leaves totals behind, so each must keep more loads going.
    walk, finish = walker(variant, size, IN_FLIGHT * (2 if reduces else 1)), terms(variant).finish

    @inline
    def given_for(k: int, context: Any) -> Any:
        given, first_slot = context
        return given_at(given, first_slot + k)

    @inline
    def store_total(address: int, k: int, context: Any) -> int:
        totals, givens, is_last = context
        store(address, k, finish(totals[k], givens[k]) if is_last else totals[k])
        return address

    def kernel(units, x, x_axes, x_rank, y, y_axes, y_rank, out, length, inner, pieces, a, b, c, d):  # type: ignore[no-untyped-def]
        unit = cuda.grid(1)
        if unit < units:
            operands, line = ((x, x_axes, x_rank), (y, y_axes, y_rank)), unit * size // inner
            outer, column = line // pieces, unit * size - line * inner
            start = (outer * length + line - outer * pieces) * inner + column
            givens = tabulate(given_for, ((a, b, c, d), outer * inner + column))
            totals = walk(operands, out, start, (outer + 1) * length * inner, pieces * inner, givens)
            if reduces:
                each_column(store_total, out + 8 * size * unit, (totals, givens, pieces == 1))

    return kernel


def search(variant: Variant, size: int) -> Function:
    """A warp tests one piece, unless another has set the flag."""
    run = warp_runner(variant, size)

    def kernel(address: int, axes: int, rank: int, count: int, flag: int, host_flag: int, use: int) -> None:
        x, start = (address, axes, rank), warp_number() * SEARCH_VALUES
        if start >= count or load_fresh(flag) == use:
            return
        if run((x, x), 0, start, smaller(start + SEARCH_VALUES, count), NOTHING_GIVEN):
            store(flag, 0, use)
            store(host_flag, 0, use)

    return kernel


def pieces(variant: Variant, size: int) -> Function:
    """A warp takes a piece of an array in a batch. A reduction leaves its total, and a map may set its array's flag."""
    run, merge_lanes = warp_runner(variant, size), across_warp(terms(variant).merge)
    reduces, piece_values, width = variant.reduces, variant.piece_values, variant.operands[0].size(1) or 1

    def kernel(warps: int, table: int, rows: int, out: int, number: Any) -> None:
        piece = warp_number()
        if piece < warps:
            index, row, start, stop = piece_of(piece, piece_values, table, rows)
            # Positions count from the start of a pack, which is aligned. The arrays of a map are aligned themselves.
            lead = (row.address // width) & (size - 1) if reduces else 0
            x = row.address - lead * width, row.axes, row.rank
            state = run((x, x), row.out, lead + start, lead + stop, one_given_at(number, index))
            if reduces:
                store_once(out, piece, merge_lanes(state))
            elif state:
                store(out, index, np.int64(1))

    return kernel


def join(variant: Variant) -> Function:
    """A warp reduces the totals of one array in a batch."""
    run, merge_lanes, finish = warp_runner(variant, 1), across_warp(terms(variant).merge), terms(variant).finish

    def kernel(table: int, rows: int, totals: int, out: int, number: Any) -> None:
        index = warp_number()
        if index < rows:
            x, (start, stop), given = (totals, 0, 0), pieces_of(index, table), one_given_at(number, index)
            store_once(out, index, finish(merge_lanes(run((x, x), 0, start, stop, given)), given))

    return kernel


def warp_runner(variant: Variant, size: int) -> Function:
    """`run(operands, out, start, stop, given)`: this lane's total of consecutive values. A map also writes them."""
    merge, walk, tabulate, repeat = terms(variant).merge, walker(variant, size), tabulated(size), unrolled(size - 1)
    walk_edge, has_edges = walker(variant, 1, in_flight=1), size > 1

    @inline
    def same(_k: int, given: Any) -> Any:
        return given

    @inline
    def add_total(state: Any, k: int, totals: Any) -> Any:
        return merge(state, totals[k + 1])

    @inline
    def run(operands: Any, out: int, start: int, stop: int, given: Any) -> Any:
        lane, head = lane_number(), smaller(-start & (size - 1), stop - start)
        end = stop - ((stop - start - head) & (size - 1))
        totals = walk(operands, out, start + head + lane * size, end, WARP * size, tabulate(same, given))
        state = repeat(add_total, totals[0], totals)
        if has_edges:  # fewer values lie before and after the whole packs than the warp has lanes
            edge = start + lane if lane < head else end + lane - head
            state = merge(state, walk_edge(operands, out, edge, smaller(edge + 1, stop), 1, (given,))[0])
        return state

    return run


def walker(variant: Variant, size: int, in_flight: int = IN_FLIGHT) -> Function:
    """`walk(operands, out, position, stop, stride, givens)`: the total of each place in packs `stride` apart."""
    evaluate, term, merge, start, _ = terms(variant)
    (load_x, pick_x), (load_y, pick_y) = (pack_loader(variant.operands[i], size) for i in (0, -1))
    is_binary, writes, store_pack = len(variant.operands) == 2, not variant.reduces, pack_storer(variant, size)
    tabulate, load_batch, each_pack = tabulated(size), tabulated(in_flight), unrolled(in_flight)

    @inline
    def load_packs(j: int, where: Any) -> Any:
        (x, y), _, position, stride, _ = where
        pack = load_x(x, position + j * stride)
        if is_binary:
            return pack, load_y(y, position + j * stride)
        return pack, pack

    @inline
    def value(k: int, context: Any) -> Any:
        (x, y), givens = context
        return evaluate(pick_x(x, k), pick_y(y, k), givens[k])

    @inline
    def add_value(k: int, context: Any) -> Any:
        totals, values = context
        return merge(totals[k], term(values[k]))

    @inline
    def add_pack(totals: Any, j: int, context: Any) -> Any:
        batch, (_, out, position, stride, givens) = context
        values = tabulate(value, (batch[j], givens))
        if writes:
            store_pack(out, position + j * stride, values)
        return tabulate(add_value, (totals, values))

    # An extremum is exact in float32, which is far quicker. It takes the type of `start` only at the end.
    is_narrow = variant.formula.merge in (largest, smallest) and variant.operands[0] in (BF16, F16, F32)
    starts, is_batched = (np.float32(start) if is_narrow else start,) * size, in_flight > 1
    widened = inline(lambda k, totals: merge(start, totals[k]))

    @inline
    def walk(operands: Any, out: int, position: int, stop: int, stride: int, givens: Any) -> Any:
        totals = starts
        if is_batched:
            while position + (in_flight - 1) * stride < stop:
                where = operands, out, position, stride, givens
                totals = each_pack(add_pack, totals, (load_batch(load_packs, where), where))
                position += in_flight * stride
        while position < stop:
            where = operands, out, position, stride, givens
            totals = add_pack(totals, 0, ((load_packs(0, where),), where))
            position += stride
        return tabulate(widened, totals)

    return walk
