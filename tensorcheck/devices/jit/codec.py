"""Between bit patterns and numbers. Numba has no arrays of the small float types, so all are read as integers."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tensorcheck import dtypes
from tensorcheck.devices.jit import Function, inline
from tensorcheck.devices.jit.intrinsics import load, reinterpret
from tensorcheck.dtypes import DType, Kind, Specials
from tensorcheck.formulas.scalar import bits_of, from_bits, larger

NAN, INF = np.float32(np.nan), np.float32(np.inf)


def widen_half(bits: np.uint16) -> np.float32:
    """An F16 pattern as float32. Each device overloads this with its own instruction."""
    return np.float32(bits.view(np.float16))


def narrow_to_half(x: np.float32) -> np.uint16:
    """The pattern of the nearest F16. Each device overloads this with its own instruction."""
    return np.float16(x).view(np.uint16)


def pattern_type(dtype: DType) -> Any:
    """The unsigned integer that holds one value's bits."""
    return np.dtype(f"u{max(dtype.bits // 8, 1)}").type


def signed_pattern_type(dtype: DType) -> Any:
    return np.dtype(f"i{max(dtype.bits // 8, 1)}").type


def exact_type(dtype: DType) -> Any:
    """The 64-bit type that holds each value exactly."""
    return np.uint64 if dtype is dtypes.U64 else np.int64 if dtype.is_integer else np.float64


def magnitude_mask(dtype: DType) -> int:
    """All of a value's bits but a float's sign."""
    return (1 << (dtype.exponent + dtype.mantissa or dtype.bits)) - 1


@cache
def as_bytes(dtype: DType) -> DType:
    """F4 and F6 as a format with E4M3's layout and their own bias, which holds them exactly. Others as they are."""
    return replace(dtype, bits=8, exponent=4, mantissa=3) if dtype.is_sub_byte else dtype


@cache
def finite_decoder(dtype: DType) -> Function:
    """Right for finite values, and for IEEE's NaN and Inf. Floats of up to 32 bits become float32."""
    width, signed, exact = dtype.bits, signed_pattern_type(dtype), exact_type(dtype)
    half_scale = np.float32(2.0 ** (15 - dtype.bias))

    def boolean(bits: int) -> Any:
        return np.int64(bits != 0)

    def unsigned_integer(bits: int) -> Any:
        return exact(bits)

    def signed_integer(bits: int) -> Any:
        return np.int64(signed(bits))

    def double(bits: int) -> Any:
        return reinterpret(bits, np.float64)

    def top_of_single(bits: int) -> Any:
        return reinterpret(np.uint32(bits << (32 - width)), np.float32)

    def top_of_half(bits: int) -> Any:
        return widen_half(np.uint16(bits << (16 - width)))

    def four_bit_exponent(bits: int) -> Any:
        # Shifting the signed byte copies the sign into F16's top exponent bit, which the mask clears.
        return widen_half(np.uint16(np.int8(bits) << 7 & 0xBFFF)) * half_scale

    def half_of_half(bits: int) -> Any:
        # F16 would take the top exponent for Inf, so halve the pattern: lower the exponent, or shift a subnormal.
        magnitude = np.int16((bits & 0x7F) << 8)
        return widen_half(np.uint16((bits & 0x80) << 8 | larger(np.int16(magnitude - 0x400), np.int16(magnitude >> 1))))

    def power_of_two(bits: int) -> Any:
        return reinterpret(np.uint32(bits << 23 if bits else 1 << 22), np.float32)

    def complex_magnitude(bits: int) -> Any:
        real = np.float64(reinterpret(np.uint32(bits), np.float32))
        imaginary = np.float64(reinterpret(np.uint32(bits >> 32), np.float32))
        magnitude = math.sqrt(real * real + imaginary * imaginary)
        return -magnitude if real + imaginary == -math.inf else magnitude

    match dtype:
        case dtypes.BOOL:
            return inline(boolean)
        case DType(kind=Kind.UNSIGNED):
            return inline(unsigned_integer)
        case DType(kind=Kind.SIGNED):
            return inline(signed_integer)
        case dtypes.F64:
            return inline(double)
        case dtypes.F32 | dtypes.BF16:
            return inline(top_of_single)
        case dtypes.F16 | dtypes.F8_E5M2:
            return inline(top_of_half)
        case dtypes.F8_E5M2FNUZ:
            return inline(half_of_half)
        case DType(exponent=4, mantissa=3):
            return inline(four_bit_exponent)
        case dtypes.F8_E8M0:
            return inline(power_of_two)
        case dtypes.C64:
            return inline(complex_magnitude)
    raise NotImplementedError(dtype)


@cache
def decoder(dtype: DType) -> Function:
    """`decode(bits)`: any pattern's value. A complex value is its magnitude, or -Inf if its parts add up to that."""
    decode_finite, magnitude = finite_decoder(dtype), magnitude_mask(dtype)
    if dtype.specials in (Specials.NONE, Specials.IEEE):
        return decode_finite
    mask, nan = (magnitude, magnitude) if dtype.specials is Specials.ALL_ONES_NAN else (0xFF, 0x80)

    @inline
    def decode(bits: int) -> Any:
        return NAN if bits & mask == nan else decode_finite(bits)

    return decode


def byte_pattern(dtype: DType) -> Function:
    """`to_byte(bits)`: the F4 or F6 value in the lowest bits, as a pattern of `as_bytes(dtype)`."""
    sign_position, mask, shift = dtype.exponent + dtype.mantissa, magnitude_mask(dtype), 3 - dtype.mantissa

    @inline
    def to_byte(bits: int) -> Any:
        return np.uint8((bits >> sign_position & 1) << 7 | (bits & mask) << shift)

    return to_byte


@cache
def pattern_reader(dtype: DType) -> Function:
    """`read(address, index)`: one value of an array, as a pattern of `as_bytes(dtype)`."""
    pattern, width, to_byte = pattern_type(dtype), dtype.bits, byte_pattern(dtype)

    def read_whole(address: int, index: int) -> Any:
        return load(address, index, pattern)

    def read_packed(address: int, index: int) -> Any:
        # Values fill a byte from its least significant bit, and may straddle two.
        first_bit = index * width
        pair = load(address, first_bit >> 3, np.uint8) | load(address, (first_bit + width - 1) >> 3, np.uint8) << 8
        return to_byte(pair >> (first_bit & 7))

    return inline(read_whole if as_bytes(dtype) is dtype else read_packed)


@cache
def reader(dtype: DType) -> Function:
    """`read(address, index)`: one value of an array."""
    decode, read_pattern = decoder(as_bytes(dtype)), pattern_reader(dtype)

    @inline
    def read(address: int, index: int) -> Any:
        return decode(read_pattern(address, index))

    return read


@inline
def round_to_odd(x: float) -> Any:
    """A float32 of 13 significant bits, the last of which is set if any were dropped.

    It lies on the same side of every F16 and BF16 tie as x does, so rounding it again is like rounding x once.
    """
    dropped, bits = (1 << 40) - 1, bits_of(x)
    return np.float32(from_bits((bits | (bits & dropped) + dropped) & ~dropped))


@cache
def encoder(dtype: DType) -> Function:
    """`encode(x)`: the pattern of the nearest value, with ties to even."""

    def byte(x: int) -> Any:
        return np.uint8(x)

    def double(x: float) -> Any:
        return reinterpret(np.float64(x), np.uint64)

    def single(x: float) -> Any:
        return reinterpret(np.float32(x), np.uint32)

    def half(x: float) -> Any:
        return narrow_to_half(round_to_odd(x))

    def top_of_single(x: float) -> Any:
        near = round_to_odd(x)
        bits = reinterpret(near, np.uint32)
        rounded = np.uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return np.uint16(rounded) if near == near else np.uint16(0x7FC0)

    encoders: dict[DType, Function] = {
        dtypes.BOOL: byte,
        dtypes.U8: byte,
        dtypes.F64: double,
        dtypes.F32: single,
        dtypes.F16: half,
        dtypes.BF16: top_of_single,
    }
    return inline(encoders[dtype])
