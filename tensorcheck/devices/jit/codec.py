"""Between bit patterns and numbers. Numba has no arrays of the small float types, so all are read as integers."""

import math
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tensorcheck import dtypes
from tensorcheck.devices.jit import Function, inline
from tensorcheck.devices.jit.intrinsics import load, reinterpret
from tensorcheck.dtypes import DType, Kind, Specials
from tensorcheck.formulas.finiteness import is_finite
from tensorcheck.formulas.scalar import bits_of, from_bits, larger
from tensorcheck.formulas.statistics import unit_for

NAN, LARGEST = np.float32(np.nan), dtypes.F64.largest


class Masks(NamedTuple):
    """The fields of a float format, and the patterns of IEEE's Inf and quiet NaN."""

    sign: int
    magnitude: int
    infinity: int
    nan: int
    mantissa_bits: int


def masks(dtype: DType) -> Masks:
    sign, infinity = 1 << (dtype.exponent + dtype.mantissa), ((1 << dtype.exponent) - 1) << dtype.mantissa
    return Masks(sign, sign - 1, infinity, infinity | (1 << dtype.mantissa) // 2, dtype.mantissa)


BYTE, HALF, BFLOAT, SINGLE = map(masks, (dtypes.F8_E5M2, dtypes.F16, dtypes.BF16, dtypes.F32))
WIDENING = dtypes.F32.mantissa - dtypes.F16.mantissa  # the shift that takes F16's fields to their places in F32
HALF_TO_SINGLE = 2.0 ** (dtypes.F32.bias - dtypes.F16.bias)  # the factor that then makes up for the other bias
# E4M3, shifted as a signed byte until its mantissa meets F16's, has a copy of its sign in F16's top exponent bit.
E4M3_SHIFT, E4M3_MASK = dtypes.F16.mantissa - 3, 0xBFFF
E8M0_LEAST = 1 << (dtypes.F32.mantissa - 1)  # 2^-127, which is subnormal in F32
UNDER_HALF_A_STEP = 0x7FFF  # of BF16, in F32; adding it and the last bit that is kept rounds to even


def widen_half(bits: np.uint16) -> np.float32:
    """An F16 pattern as float32. Each device overloads this with its own instruction."""
    return np.float32(bits.view(np.float16))


def narrow_to_half(x: np.float32) -> np.uint16:
    """The pattern of the nearest F16. Each device overloads this with its own instruction."""
    return np.float16(x).view(np.uint16)


def pattern_of_width(width: int) -> Any:
    """What `load` takes for a value's bits: an unsigned integer, or a pair of them for 16 bytes."""
    return (np.uint64(0), np.uint64(0)) if width == 16 else np.dtype(f"u{width}").type


def pattern_type(dtype: DType) -> Any:
    return pattern_of_width(max(dtype.size(1), 1))


def signed_pattern_type(dtype: DType) -> Any:
    return np.dtype(f"i{max(dtype.real.size(1), 1)}").type


def exact_type(dtype: DType) -> Any:
    """The 64-bit type that holds each value exactly."""
    return np.dtype(dtype.widened.numpy_name).type


def magnitude_mask(dtype: DType) -> int:
    """All of a value's bits but a float's sign."""
    return (1 << (dtype.exponent + dtype.mantissa or dtype.bits)) - 1


@cache
def as_bytes(dtype: DType) -> DType:
    """F4 and F6 as a format with E4M3's layout and their own bias, which holds them exactly. Others as they are."""
    return replace(dtype, bits=8, exponent=4, mantissa=3) if dtype.is_sub_byte else dtype


@inline
def complex_magnitude(real: float, imaginary: float) -> float:
    """What a complex value counts as: its magnitude, or -Inf if its parts add up to that."""
    magnitude = math.sqrt(real * real + imaginary * imaginary)
    return -magnitude if real + imaginary == -math.inf else magnitude


@cache
def finite_decoder(dtype: DType) -> Function:
    """Right for finite values, and for IEEE's NaN and Inf. Floats of up to 32 bits become float32."""
    width, signed, exact = dtype.bits, signed_pattern_type(dtype), exact_type(dtype)
    half_scale = np.float32(2.0 ** (dtypes.F16.bias - dtype.bias))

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
        return widen_half(np.uint16(np.int8(bits) << E4M3_SHIFT & E4M3_MASK)) * half_scale

    def half_of_half(bits: int) -> Any:
        # F16 would take the top exponent for Inf, so halve the pattern: lower the exponent, or shift a subnormal.
        sign, magnitude = (bits & BYTE.sign) << 8, np.int16((bits & BYTE.magnitude) << 8)
        lowered, shifted = np.int16(magnitude - (1 << HALF.mantissa_bits)), np.int16(magnitude >> 1)
        return widen_half(np.uint16(sign | larger(lowered, shifted)))

    def power_of_two(bits: int) -> Any:
        return reinterpret(np.uint32(bits << SINGLE.mantissa_bits if bits else E8M0_LEAST), np.float32)

    def two_singles(bits: int) -> Any:
        real, imaginary = reinterpret(np.uint32(bits), np.float32), reinterpret(np.uint32(bits >> 32), np.float32)
        return complex_magnitude(np.float64(real), np.float64(imaginary))

    def two_doubles(bits: tuple[int, int]) -> Any:
        real, imaginary = reinterpret(bits[0], np.float64), reinterpret(bits[1], np.float64)
        unit = unit_for(abs(real) + abs(imaginary))  # in which the squares stay in range
        in_units = complex_magnitude(real * (1 / unit), imaginary * (1 / unit))
        # Finite parts must give a finite value, although their magnitude may be beyond float64.
        return LARGEST if is_finite(in_units) & (in_units * unit > LARGEST) else in_units * unit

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
            return inline(two_singles)
        case dtypes.C128:
            return inline(two_doubles)
    raise NotImplementedError(dtype)


def lone_nan(dtype: DType) -> tuple[int, int]:
    """The mask under which a format of 8 bits that has no Inf shows a NaN, and what it then shows."""
    magnitude = magnitude_mask(dtype)
    return (magnitude, magnitude) if dtype.specials is Specials.ALL_ONES_NAN else (0xFF, BYTE.sign)


@cache
def decoder(dtype: DType) -> Function:
    """`decode(bits)`: any pattern's value."""
    decode_finite = finite_decoder(dtype)
    if dtype.specials in (Specials.NONE, Specials.IEEE):
        return decode_finite
    mask, nan = lone_nan(dtype)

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
    dropped, bits = (1 << (53 - 13)) - 1, bits_of(x)
    carry = (bits & dropped) + dropped  # reaches the last bit that is kept, unless all below it are 0
    return np.float32(from_bits((bits | carry) & ~dropped))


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
        rounded = np.uint32(bits + UNDER_HALF_A_STEP + (bits >> 16 & 1)) >> 16
        return np.uint16(rounded) if near == near else np.uint16(BFLOAT.nan)

    encoders: dict[DType, Function] = {
        dtypes.BOOL: byte,
        dtypes.U8: byte,
        dtypes.F64: double,
        dtypes.F32: single,
        dtypes.F16: half,
        dtypes.BF16: top_of_single,
    }
    return inline(encoders[dtype])
