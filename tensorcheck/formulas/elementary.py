"""Logarithms and exponentials in float64, without branches or library calls, so that loops over them vectorise."""

import math

from tensorcheck.formulas.scalar import bits_of, from_bits, quotient

MANTISSA_BITS, BIAS = 52, 1023
MANTISSA_MASK, ONE = (1 << MANTISSA_BITS) - 1, BIAS << MANTISSA_BITS
SQRT2, LN2 = math.sqrt(2), math.log(2)
LN2_HIGH, LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # the first has 21 zero bits, so its multiples are exact
NEAR_SQRT_HALF = 0x3FE6A09E << 32  # with a low word of 0, which spares a GPU half of each integer step
ROUNDER = 1.5 * 2.0**MANTISSA_BITS  # adding it rounds to an integer, and leaves that in the low bits


def add(a: float, b: float) -> float:
    return a + b


def wide(x: float) -> float:
    """As float64, where Numba's `float` would leave a float32 as it is."""
    return x * 1.0


def power_of_two(exponent: int) -> float:
    return from_bits((exponent + BIAS) << MANTISSA_BITS)


def exponent_of(x: float) -> int:
    """The binary exponent of a magnitude. It is -1023 for zero and the subnormals, and 1024 for Inf."""
    return (bits_of(x) >> MANTISSA_BITS) - BIAS


def split(x: float) -> tuple[float, int]:
    """A finite, positive x as a mantissa from 1 to 2, and an exponent."""
    boost = MANTISSA_BITS if x < 2.0**-1022 else 0
    normal = x * power_of_two(boost)
    return from_bits(bits_of(normal) & MANTISSA_MASK | ONE), exponent_of(normal) - boost


def log_ratio(a: float, b: float) -> float:
    """ln(a / b) of two magnitudes, even where the ratio itself would overflow or underflow."""
    (top, top_exponent), (bottom, bottom_exponent) = split(a), split(b)
    over, under = top > bottom * SQRT2, bottom > top * SQRT2
    top, bottom = top * (2.0 if under else 1.0), bottom * (2.0 if over else 1.0)
    twos = top_exponent - bottom_exponent + int(over) - int(under)
    result = twos * LN2 + double_atanh(quotient(top - bottom, top + bottom))
    return result if (a > 0) & (a < math.inf) & (b > 0) & (b < math.inf) else (a - b) * math.inf


def log(x: float) -> float:
    """The natural logarithm of a magnitude."""
    is_subnormal = x < 2.0**-1022
    normal = x * (2.0**MANTISSA_BITS if is_subnormal else 1.0)
    result = normal_log(normal) - (MANTISSA_BITS * LN2 if is_subnormal else 0)
    return -math.inf if x == 0 else result if x < math.inf else x


def log1p(x: float) -> float:
    """ln(1 + x). The quotient makes up for what the sum rounded away."""
    near = 1.0 + x
    result = log(abs(near)) * (x / (near - 1))
    return math.nan if near < 0 else wide(x) if (near == 1) | (x == math.inf) else result


def normal_log(x: float) -> float:
    """ln(x) of a positive float64 that is finite and not subnormal. Integer steps bring its mantissa near 1."""
    bits = bits_of(x)
    twos = (bits - NEAR_SQRT_HALF) >> MANTISSA_BITS
    mantissa = from_bits(bits - (twos << MANTISSA_BITS))
    power = from_bits(bits_of(ROUNDER) + twos) - ROUNDER  # quicker than a conversion
    return power * LN2 + double_atanh(quotient(mantissa - 1, mantissa + 1))


def double_atanh(s: float) -> float:
    """ln((1 + s) / (1 - s)), for ratios between the square roots of 1/2 and of 2.

    The coefficients are a Chebyshev fit to the series 2/3 + 2z/5 + 2z^2/7 + ..., whose error in the result is 5e-18.
    """
    z = s * s
    tail = 0.22222211134341624 + z * (0.18182889158299903 + z * (0.15331720502376558 + z * 0.1461646325895801))
    return s * (2 + z * (0.666666666666667 + z * (0.399999999998995 + z * (0.2857142862597826 + z * tail))))


def exp(x: float) -> float:
    """2^k times the series of what is left. The power comes in two halves, so that it can overflow or be subnormal."""
    bounded = -800.0 if x < -800 else 800.0 if x > 800 else wide(x)
    shifted = bounded * (1 / LN2) + ROUNDER
    k, twos = shifted - ROUNDER, bits_of(shifted) - bits_of(ROUNDER)
    r = bounded - k * LN2_HIGH - k * LN2_LOW
    tail = 1 / 40320 + r * (1 / 362880 + r * (1 / 3628800 + r * (1 / 39916800 + r * (1 / 479001600))))
    middle = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040 + r * tail)))
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * middle)))
    return series * power_of_two(twos >> 1) * power_of_two(twos - (twos >> 1))
