"""The scan kernel: reads each segment through a small buffer, and summarises it in blocks that fit the L1 cache."""

import math
from typing import Any

import numpy as np

from tensorcheck import dtypes
from tensorcheck.devices.base import READ_BYTES, Segment
from tensorcheck.devices.cpu.kernels.intrinsics import call_at, pread
from tensorcheck.devices.cpu.kernels.loops import LANES, in_lanes, loop
from tensorcheck.devices.jit import Function, blocks, codec, inline
from tensorcheck.devices.jit.intrinsics import load, reinterpret, store, unrolled
from tensorcheck.dtypes import DType
from tensorcheck.formulas.scalar import larger, smaller
from tensorcheck.formulas.statistics import (
    NEVER,
    NO_SUMS,
    Census,
    Sums,
    finite_census,
    merge,
    merge_sums,
    rough_sums,
)

BLOCK_BYTES = 16 << 10
LANE_VALUES = 16  # more additions in one float32 would miss the stated accuracy on constant data
SEGMENT = Segment(0, 0, 0, 0)
NO_ROUGH_SUMS = Sums._make([np.float32(-0.0)] * 3)  # adding -0.0 changes nothing, so LLVM drops it


def kernel(dtype: DType) -> Function:
    """Returns 0, or what a read or the onlooker failed with. Without a descriptor, the segments' offsets are addresses.

    Unless they are 0, each read passes through `crc_function` and `onlooker` while it is still in the cache. Unless
    `decode_function` is 0, an offset is the address of its inputs, and it makes the values, a block at a time.
    """
    whole = codec.as_bytes(dtype)
    bits, width, empty, unpack = dtype.bits, whole.size(1), blocks.empty_summary(dtype), unpacker(dtype)
    block, read_values = BLOCK_BYTES // width, READ_BYTES // width
    summarise = blocks.summariser(whole, loop, surveyor(whole) if width <= 4 else None)
    row_norm = blocks.row_norm(whole, loop)

    def scan(
        descriptor: int,
        buffer: int,
        segments: int,
        segment_count: int,
        crc_function: int,
        onlooker: int,
        decode_function: int,
        summaries: int,
        row_norms: int,
        crcs: int,
    ) -> int:
        rows_done = 0
        for i in range(segment_count):
            segment = load(segments, i, SEGMENT)
            most = block if decode_function else read_values
            step = larger(most // segment.row, 1) * segment.row if segment.row else most
            summary, done, crc = empty, 0, 0
            while done < segment.length:  # a range with a variable step can raise, which needs Numba's runtime
                count, address = smaller(step, segment.length - done), segment.offset + (done * bits >> 3)
                if descriptor >= 0:
                    status = read_fully(descriptor, buffer, count * bits >> 3, address)
                    if onlooker and not status:
                        status = call_at(onlooker, address, count * bits >> 3, 0, 0)
                    if status:
                        return status
                    address = buffer
                if crc_function:
                    crc = call_at(crc_function, crc, address, count * bits >> 3, 0) & 0xFFFFFFFF
                if decode_function:
                    call_at(decode_function, segment.offset, segment.first + done, count, buffer)
                    address = buffer
                address = unpack(address, count, buffer + READ_BYTES)
                for start in range(0, count, block):
                    first, length = segment.first + done + start, smaller(block, count - start)
                    summary = merge(summary, summarise(address + start * width, first, length))
                for row in range(count // segment.row if segment.row else 0):
                    store(row_norms, rows_done, row_norm(address + row * segment.row * width, segment.row))
                    rows_done += 1
                done += count
            store(summaries, i, summary)
            store(crcs, i, crc)
        return 0

    return scan


@inline
def read_fully(descriptor: int, buffer: int, size: int, offset: int) -> int:
    """0 on success, 1 if the file ended, and -1 if `errno` tells what went wrong."""
    done = 0
    while done < size:
        got = pread(descriptor, buffer + done, size - done, offset + done)
        if got <= 0:
            return 1 if got == 0 else -1
        done += got
    return 0


def unpacker(dtype: DType) -> Function:
    """`unpack(address, count, room)` is the address of the values, which for F4 and F6 it first spreads into bytes."""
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

    def spread(address: int, count: int, room: int) -> Any:
        return in_lanes(spread_group, room, count // group, address)

    def keep(address: int, count: int, room: int) -> int:
        return address

    return inline(keep if codec.as_bytes(dtype) is dtype else spread)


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
        if abs(a + b + c + d) < np.inf:
            census = finite_census(
                zeros * has_zero, smaller(smaller(a, b), smaller(c, d)), larger(larger(a, b), larger(c, d))
            )
            return True, census, take_sums(address, count)
        all_nan = (a != a) & (b != b) & (c != c) & (d != d)
        return all_nan, Census(count, 0, 0, 0, first, NEVER, NEVER, nothing.low, nothing.high), blocks.UNKNOWN_SUMS

    return survey


def rough_summer(dtype: DType) -> Function:
    """Sums finite values `LANE_VALUES` at a time in float32, and those sums in float64.

    The grouping is spelled out, so the accuracy does not depend on the width of the CPU's vectors.
    """
    decode, pattern, width = codec.finite_decoder(dtype), codec.pattern_type(dtype), dtype.size(1)

    def add_value(sums: Sums, step: int, where: tuple[int, int, int]) -> Sums:
        address, lane, lanes = where
        x: Any = np.float32(decode(load(address, lane + step * lanes, pattern)))
        return merge_sums(sums, rough_sums(x))

    def add_bf16_pair(sums: Sums, step: int, where: tuple[int, int, int]) -> Sums:
        # BF16 is the top half of a float32, so a word gives two values for a shift and a mask.
        address, lane, lanes = where
        word = load(address, lane + step * lanes, np.uint32)
        x, y = reinterpret(np.uint32(word << 16), np.float32), reinterpret(np.uint32(word & 0xFFFF0000), np.float32)
        return merge_sums(merge_sums(sums, rough_sums(x)), rough_sums(y))

    add, steps = (add_bf16_pair, LANE_VALUES // 2) if dtype is dtypes.BF16 else (add_value, LANE_VALUES)
    add, repeat = inline(add), unrolled(steps)

    @inline
    def add_lane(sums: Sums, lane: int, where: tuple[int, int]) -> Sums:
        return merge_sums(sums, repeat(add, NO_ROUGH_SUMS, (where[0], lane, where[1])))

    @inline
    def add_one(sums: Sums, i: int, address: int) -> Sums:
        return merge_sums(sums, rough_sums(np.float64(decode(load(address, i, pattern)))))

    @inline
    def take_sums(address: int, count: int) -> Any:
        lanes = count // (LANES * LANE_VALUES) * LANES  # whole vectors of them
        sums, done = in_lanes(add_lane, NO_SUMS, lanes, (address, lanes)), lanes * LANE_VALUES
        return in_lanes(add_one, sums, count - done, address + done * width)

    return take_sums
