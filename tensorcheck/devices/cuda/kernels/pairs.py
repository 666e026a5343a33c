"""The kernels that compare two arrays, and that count one array's values into bins."""

from typing import Any

import numpy as np
from numba import cuda

from tensorcheck.devices.cuda.geometry import PAIR_PIECE, WARP
from tensorcheck.devices.cuda.kernels import bounded
from tensorcheck.devices.cuda.kernels.intrinsics import count_one
from tensorcheck.devices.cuda.kernels.loops import across_warp, lane_number, store_once, warp_number
from tensorcheck.devices.cuda.kernels.packs import pack_loader
from tensorcheck.devices.jit import Function, codec, inline
from tensorcheck.devices.jit.intrinsics import load, store, tabulated, unrolled
from tensorcheck.devices.jit.pairs import Loops, comparer
from tensorcheck.devices.workspace import Pairing
from tensorcheck.dtypes import DType
from tensorcheck.formulas import Fold
from tensorcheck.formulas.histogram import Bins, bin_of
from tensorcheck.formulas.scalar import smaller

PACKS = 4  # of each array, which a lane holds in registers as one block


def compare(pairing: Pairing, size: int) -> Function:
    """A warp leaves the state of one piece of a row. What lies before and after its whole blocks goes one by one."""
    (load_x, _), (load_y, _) = pack_loader(pairing.x, size), pack_loader(pairing.y, size)
    held = register_loops(pairing, size)
    loops = Loops(held, memory_loops(pairing, size), whole_warp(held), searches_last=True)
    start, add_block, merge, _, search = comparer(pairing, loops)
    add_values = comparer(pairing, one_by_one(pairing)).step
    merge_lanes, load_all, span = across_warp(merge), tabulated(PACKS), PACKS * WARP * size

    @inline
    def load_packs(j: int, where: Any) -> Any:
        x, y, position = where
        return load_x((x, 0, 0), position + j * WARP * size), load_y((y, 0, 0), position + j * WARP * size)

    @bounded(blocks=4)
    def kernel(warps: int, x: int, y: int, length: int, pieces: int, states: int, a: float, b: float) -> None:
        warp, lane = warp_number(), lane_number()
        if warp < warps:
            row = warp // pieces
            first = row * length + (warp - row * pieces) * PAIR_PIECE
            stop = smaller(first + PAIR_PIECE, (row + 1) * length)
            state = start
            body = end = smaller(first + (-first & (size - 1)), stop)
            while end + span <= stop:
                block = x, y, end, end + span, load_all(load_packs, (x, y, end + lane * size))
                state, end = add_block(state, block, (a, b)), end + span
            state = search(state, x, y, span)
            for edge, edge_stop in ((first, body), (end, stop)):
                if edge < edge_stop:
                    state = merge(state, add_values(start, (x, y, edge, edge_stop), (a, b)))
            store_once(states, warp, merge_lanes(state))

    return kernel


def join(pairing: Pairing) -> Function:
    """A thread merges the states of one row's pieces, and leaves its record."""
    start, _, merge, finish, _ = comparer(pairing, one_by_one(pairing))

    def kernel(rows: int, pieces: int, states: int, out: int) -> None:
        row = cuda.grid(1)
        if row < rows:
            state = load(states, row * pieces, start)
            for piece in range(1, pieces):
                state = merge(state, load(states, row * pieces + piece, start))
            store(out, row, finish(state))

    return kernel


def one_by_one(pairing: Pairing) -> Loops:
    loops = memory_loops(pairing, 1)
    return Loops(loops, loops, loops)


def memory_loops(pairing: Pairing, size: int) -> Function:
    """Over a lane's packs of `size` values, from a block's position up to its stop."""
    read_x, read_y = codec.reader(pairing.x), codec.reader(pairing.y)

    def loop(fold: Fold) -> Function:
        start, lift, merge = fold

        @inline
        def run(block: Any, context: Any) -> Any:
            state, (x, y, position, stop), offset = start, block[:4], lane_number() * size
            while position + offset < stop:
                pair = lift(read_x(x, position + offset), read_y(y, position + offset), np.int32(offset), context)
                state = merge(state, pair)
                offset += 1 if (offset + 1) % size else (WARP - 1) * size + 1  # on to this lane's next pack
            return state

        return run

    return loop


def register_loops(pairing: Pairing, size: int) -> Function:
    """Over the packs that a block holds. Their values merge in their own precision, and join the start only then."""
    (_, pick_x), (_, pick_y) = pack_loader(pairing.x, size), pack_loader(pairing.y, size)
    each_value, each_pack = unrolled(size - 1), unrolled(PACKS - 1)

    def loop(fold: Fold) -> Function:
        start, lift, merge = fold

        @inline
        def value(k: int, where: Any) -> Any:
            (x, y), j, context = where
            return lift(pick_x(x, k), pick_y(y, k), np.int32((j * WARP + lane_number()) * size + k), context)

        add_value = inline(lambda state, k, where: merge(state, value(k + 1, where)))

        @inline
        def pack(j: int, held: Any) -> Any:
            packs, context = held
            where = packs[j], j, context
            return each_value(add_value, value(0, where), where)

        add_pack = inline(lambda state, j, held: merge(state, pack(j + 1, held)))

        @inline
        def run(block: Any, context: Any) -> Any:
            _, _, _, _, packs = block
            held = packs, context
            return merge(start, each_pack(add_pack, pack(0, held), held))

        return run

    return loop


def whole_warp(loops: Function) -> Function:
    """Lanes that share their peaks meet a new one in few blocks. With their own, some lane would in nearly all."""

    def loop(fold: Fold) -> Function:
        run, merge_lanes = loops(fold), across_warp(fold.merge)
        return inline(lambda block, context: merge_lanes(run(block, context)))

    return loop


def tally(dtype: DType) -> Function:
    read = codec.reader(dtype)

    def kernel(x: int, length: int, counts: int, low: float, unit: float, scale: float, count: int) -> None:
        i = cuda.grid(1)
        if i < length:
            count_one(counts + 8 * bin_of(np.float64(read(x, i)), Bins(low, unit, scale, count)))

    return kernel
