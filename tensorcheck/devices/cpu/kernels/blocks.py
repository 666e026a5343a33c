"""What a scan does with the values of one dtype. The scan kernel calls each of these by its address."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tensorcheck import dtypes
from tensorcheck.devices.cpu.compiler import target
from tensorcheck.devices.cpu.kernels.intrinsics import HAS_HALVES, LANES, in_lanes
from tensorcheck.devices.jit import Function, blocks, codec, inline
from tensorcheck.devices.jit.decoding import range_decoder
from tensorcheck.devices.jit.intrinsics import load, reinterpret, store, unrolled
from tensorcheck.devices.jit.lanes import Machine
from tensorcheck.dtypes import DType
from tensorcheck.encodings.quantised import Decoder
from tensorcheck.formulas import Fold
from tensorcheck.formulas.finiteness import is_finite, is_nan
from tensorcheck.formulas.scalar import larger, smaller
from tensorcheck.formulas.statistics import (
    LANE_VALUES,
    NO_SUMS,
    Census,
    Sums,
    finite_census,
    merge_sums,
    nan_census,
    rough_sums,
)

HIGH_HALF = 0xFFFF0000
NO_ROUGH_SUMS = Sums._make([np.float32(-0.0)] * 3)  # adding -0.0 changes nothing, so LLVM drops it


def summary(dtype: DType) -> Function:
    """Leaves the summary of a block that fits the L1 cache."""
    whole = codec.as_bytes(dtype)
    summarise = blocks.summariser(whole, loop, surveyor(whole) if whole.bits <= 32 else None)

    def kernel(address: int, first: int, count: int, out: int) -> int:
        store(out, 0, summarise(address, first, count))
        return 0

    return kernel


def row_norms(dtype: DType) -> Function:
    whole = codec.as_bytes(dtype)
    row_norm, width = blocks.row_norm(whole, loop), whole.size(1)

    def kernel(address: int, rows: int, length: int, out: int) -> int:
        for row in range(rows):
            store(out, row, row_norm(address + row * length * width, length))
        return 0

    return kernel


def unpack(dtype: DType) -> Function:
    """Spreads values of F4 or F6 into bytes, and returns their address."""
    bits, to_byte = dtype.bits, codec.byte_pattern(dtype)
    group = 8 // math.gcd(8, bits)  # the fewest values that fill whole bytes
    group_bytes, group_type = dtype.size(group), np.dtype(f"u{group}").type
    each_byte, each_value = unrolled(group_bytes), unrolled(group)

    @inline
    def add_byte(packed: int, k: int, where: tuple[int, int]) -> Any:
        address, i = where
        return group_type(packed | load(address, i * group_bytes + k, np.uint8) << 8 * k)

    @inline
    def add_value(patterns: int, k: int, packed: int) -> Any:
        return group_type(patterns | to_byte(packed >> bits * k) << 8 * k)

    @inline
    def spread_group(room: int, i: int, address: int) -> int:
        store(room, i, each_value(add_value, group_type(0), each_byte(add_byte, group_type(0), (address, i))))
        return room

    def kernel(address: int, count: int, room: int, _: int) -> Any:
        return in_lanes(spread_group, room, count // group, address)

    return kernel


def decode(decoder: Decoder) -> Function:
    """Decodes quantised values to F32."""
    features = target()[1].split(",")
    has_short_tables = "+avx2" in features and "+avx512f" not in features
    machine = Machine(is_gpu=False, has_halves=HAS_HALVES, has_short_tables=has_short_tables)
    decode_range = range_decoder(decoder, machine)

    def kernel(inputs: int, first: int, count: int, out: int) -> int:
        decode_range(inputs, first, count, out)
        return 0

    return kernel


def loop(dtype: DType, fold: Fold) -> Function:
    """The plain loop of a formula, in a form that LLVM vectorises."""
    read, (start, lift, merge) = codec.reader(dtype), fold

    @inline
    def add_value(state: Any, i: int, where: tuple[int, int, Any]) -> Any:
        address, first, context = where
        return merge(state, lift(read(address, i), first + i, context))

    @inline
    def run(address: int, first: int, count: int, context: Any) -> Any:
        return in_lanes(add_value, start, count, (address, first, context))

    return run


def surveyor(dtype: DType) -> Function:
    """The tuned path: the census from the integer patterns alone, then sums in float32."""
    unsigned, signed = codec.pattern_type(dtype), codec.signed_pattern_type(dtype)
    decode, exact, nothing = codec.decoder(dtype), codec.exact_type(dtype), blocks.empty_summary(dtype).census
    magnitude, has_zero = unsigned(codec.magnitude_mask(dtype)), dtype is not dtypes.F8_E8M0
    counter = np.uint32 if dtype.bits == 32 else np.uint16  # as narrow as the values, to fill the vector lanes
    take_sums = rough_summer(dtype)

    @inline
    def survey(address: int, first: int, count: int) -> tuple[bool, Census, Sums]:
        least = most = load(address, 0, unsigned)
        least_signed = most_signed = signed(least)
        zeros: Any = counter(0)
        for i in range(count):
            bits = load(address, i, unsigned)
            least, most = smaller(least, bits), larger(most, bits)
            least_signed, most_signed = smaller(least_signed, signed(bits)), larger(most_signed, signed(bits))
            zeros = counter(zeros + counter(unsigned(bits & magnitude) == 0))
        # These four are the smallest and largest magnitudes of each sign. So they hold the extrema, they hold a NaN or
        # an Inf if the block does, and they are all NaN only if the block is.
        a, b = exact(decode(least)), exact(decode(most))
        c, d = exact(decode(unsigned(least_signed))), exact(decode(unsigned(most_signed)))
        if is_finite(a + b + c + d):
            census = finite_census(
                zeros * has_zero, smaller(smaller(a, b), smaller(c, d)), larger(larger(a, b), larger(c, d))
            )
            return True, census, take_sums(address, count)
        all_nan = is_nan(a) & is_nan(b) & is_nan(c) & is_nan(d)
        return all_nan, nan_census(count, first, nothing), blocks.UNKNOWN_SUMS

    return survey


def rough_summer(dtype: DType) -> Function:
    """Sums finite values `LANE_VALUES` at a time in float32, and those sums in float64.

    The grouping is spelled out, so the accuracy does not depend on the width of the CPU's vectors.
    """
    # A decoder of E4M3 ends by multiplying with a power of two. Here that is done once, to the sums.
    unscaled = replace(dtype, bias=dtypes.F16.bias) if dtype.exponent == 4 else dtype
    decode, pattern, width = codec.finite_decoder(unscaled), codec.pattern_type(dtype), dtype.size(1)
    scale = 2.0 ** (unscaled.bias - dtype.bias)

    def add_value(sums: Sums, step: int, where: tuple[int, int, int]) -> Sums:
        address, lane, lanes = where
        x: Any = np.float32(decode(load(address, lane + step * lanes, pattern)))
        return merge_sums(sums, rough_sums(x))

    def add_bf16_pair(sums: Sums, step: int, where: tuple[int, int, int]) -> Sums:
        # BF16 is the top half of a float32, so a word gives two values for a shift and a mask.
        address, lane, lanes = where
        word = load(address, lane + step * lanes, np.uint32)
        x, y = reinterpret(np.uint32(word << 16), np.float32), reinterpret(np.uint32(word & HIGH_HALF), np.float32)
        return merge_sums(merge_sums(sums, rough_sums(x)), rough_sums(y))

    add, steps = (add_bf16_pair, LANE_VALUES // 2) if dtype is dtypes.BF16 else (add_value, LANE_VALUES)
    add, repeat = inline(add), unrolled(steps)

    @inline
    def add_lane(sums: Sums, lane: int, where: tuple[int, int]) -> Sums:
        address, lanes = where
        return merge_sums(sums, repeat(add, NO_ROUGH_SUMS, (address, lane, lanes)))

    @inline
    def add_one(sums: Sums, i: int, address: int) -> Sums:
        return merge_sums(sums, rough_sums(np.float64(decode(load(address, i, pattern)))))

    @inline
    def take_sums(address: int, count: int) -> Any:
        lanes = count // (LANES * LANE_VALUES) * LANES  # whole vectors of them
        sums, done = in_lanes(add_lane, NO_SUMS, lanes, (address, lanes)), lanes * LANE_VALUES
        total, squares, absolute = in_lanes(add_one, sums, count - done, address + done * width)
        return Sums(total * scale, squares * scale * scale, absolute * scale)

    return take_sums
