"""Scalar operations that devices replace with forms that vectorise. These definitions say what they mean."""

import ctypes
import struct
from typing import Any, TypeVar

Number = TypeVar("Number", bound=Any)


def smaller(a: Number, b: Number) -> Number:
    """The minimum. Neither may be NaN."""
    return a if a < b else b


def larger(a: Number, b: Number) -> Number:
    """The maximum. Neither may be NaN."""
    return a if a > b else b


def smaller_or_nan(a: float, b: float) -> float:
    return a if a < b or a != a else b


def larger_or_nan(a: float, b: float) -> float:
    return a if a > b or a != a else b


def bits_of(x: float) -> int:
    """The pattern of a float64, as a signed integer."""
    return int.from_bytes(struct.pack("<d", x), "little", signed=True)


def from_bits(bits: int) -> float:
    return float(*struct.unpack("<d", bits.to_bytes(8, "little", signed=True)))


def quotient(a: float, b: float) -> float:
    """a / b, within two units in the last place. `b` is between 1 and 8."""
    return a / b


def larger_known(x: Number, least: Number) -> Number:
    """x, for a running maximum that starts at `least` and is to pass over NaN."""
    return x if x > least else least


def unfused_product(a: Any, b: Any) -> Any:
    """The product of two float32. It is rounded, and never fused with a sum that follows."""
    return a * b


def rough_exp2(x: Any) -> Any:
    """2^x of a float32 that is at most 0. It is within two units in the last place, or within 2^-100."""
    return 2.0**x


def entry_of(table: float, index: float) -> float:
    """An entry of the array of float64 at an address. Both are whole numbers, and only the CPU has this."""
    return ctypes.c_double.from_address(int(table) + 8 * int(index)).value
