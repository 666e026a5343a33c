"""A warp's loops over a run of values. Lanes always merge in the same order, so results repeat exactly."""

from typing import Any

from numba import cuda

from tensorcheck.devices.cuda.geometry import WARP, WARP_BITS
from tensorcheck.devices.cuda.kernels.intrinsics import exchange, word_loader
from tensorcheck.devices.cuda.kernels.packs import pack_loader
from tensorcheck.devices.jit import Function, codec, inline
from tensorcheck.devices.jit.intrinsics import store, unrolled
from tensorcheck.devices.workspace import VECTOR_BYTES
from tensorcheck.dtypes import DType
from tensorcheck.formulas import Fold
from tensorcheck.formulas.scalar import smaller


@inline
def lane_number() -> Any:
    return cuda.threadIdx.x & (WARP - 1)


@inline
def warp_number() -> Any:
    return cuda.grid(1) >> WARP_BITS


@inline
def store_once(address: int, index: int, value: Any) -> None:
    """Stores what lane 0 holds."""
    if lane_number() == 0:
        store(address, index, value)


def across_warp(merge: Function) -> Function:
    """Merges the states of all lanes. Lane 0 gets them in lane order; if order does not matter, all get the same."""

    @inline
    def merge_lanes(state: Any) -> Any:
        for level in range(WARP_BITS):
            state = merge(state, exchange(state, 1 << level))
        return state

    return merge_lanes


def lane_loop(dtype: DType, fold: Fold) -> Function:
    """Adds this lane's share of the values from `start` to `stop` to a state."""
    read, lift, merge = codec.reader(dtype), fold.lift, fold.merge

    @inline
    def run(state: Any, address: int, first: int, start: int, stop: int, context: Any) -> Any:
        i = start + lane_number()
        while i < stop:
            state = merge(state, lift(read(address, i), first + i, context))
            i += WARP
        return state

    return run


def loop(dtype: DType, fold: Fold) -> Function:
    """One value at a time: little code, for the rare blocks that need it."""
    start, add_values, merge_lanes = fold.start, lane_loop(dtype, fold), across_warp(fold.merge)

    @inline
    def run(address: int, first: int, count: int, context: Any) -> Any:
        return merge_lanes(add_values(start, address, first, 0, count, context))

    return run


def wide_loop(dtype: DType, fold: Fold) -> Function:
    """Four 16-byte loads in flight for each lane. Their values merge with each other before they join the state."""
    if codec.as_bytes(dtype) is not dtype or dtype.bits > 32:
        return loop(dtype, fold)
    start, lift, merge = fold
    width = dtype.size(1)
    per_vector, stride = VECTOR_BYTES // width, WARP * VECTOR_BYTES // width
    (_, pick), load16 = pack_loader(dtype, per_vector), word_loader(VECTOR_BYTES // 4)
    add_values, merge_lanes, repeat = lane_loop(dtype, fold), across_warp(merge), unrolled(per_vector - 1)

    @inline
    def lift_part(k: int, vector: Any) -> Any:
        words, position, context = vector
        return lift(pick(words, k), position + k, context)

    @inline
    def add_part(state: Any, k: int, vector: Any) -> Any:
        return merge(state, lift_part(k + 1, vector))

    @inline
    def lift_vector(words: Any, position: int, context: Any) -> Any:
        return repeat(add_part, lift_part(0, (words, position, context)), (words, position, context))

    @inline
    def run(address: int, first: int, count: int, context: Any) -> Any:
        head = smaller((-address & (VECTOR_BYTES - 1)) // width, count)
        tail = count - ((count - head) & (per_vector - 1))
        state, i = add_values(start, address, first, 0, head, context), head + lane_number() * per_vector
        while i + 3 * stride < tail:
            at, step = address + i * width, WARP * VECTOR_BYTES
            a, b, c, d = load16(at), load16(at + step), load16(at + 2 * step), load16(at + 3 * step)
            front = merge(lift_vector(a, first + i, context), lift_vector(b, first + i + stride, context))
            back = merge(
                lift_vector(c, first + i + 2 * stride, context), lift_vector(d, first + i + 3 * stride, context)
            )
            state, i = merge(state, merge(front, back)), i + 4 * stride
        while i < tail:
            state, i = merge(state, lift_vector(load16(address + i * width), first + i, context)), i + stride
        return merge_lanes(add_values(state, address, first, tail, count, context))

    return run
