"""The p-norms and their gradients, free of overflow and underflow.

float64 holds any sum of small whole powers of every dtype but F64 and C128. Otherwise, powers are taken relative to
the `peak`: the magnitude that outweighs the others, which is the largest for p > 0 and the smallest for p < 0.
"""

import math
from functools import cache

from tensorcheck.formulas import Formula
from tensorcheck.formulas.elementary import add, exp, exponent_of, log, log_ratio, power_of_two, wide
from tensorcheck.formulas.scalar import entry_of, larger, larger_or_nan, smaller, smaller_or_nan

WHOLE = (1, 2, 3, 4)  # the powers that are taken by multiplying


def checked_p(p: float) -> float:
    if p != p:
        raise ValueError("p must be a number, inf or -inf, not NaN")
    return p


def magnitude(x: float) -> float:
    return abs(x)


def non_zero(x: float) -> float:
    return 1.0 if x != 0 else 0.0


def square(x: float) -> float:
    return wide(x) * x


def largest(a: float, b: float) -> float:
    return larger_or_nan(a, b)


def smallest(a: float, b: float) -> float:
    return smaller_or_nan(a, b)


NON_ZEROS = Formula("non-zeros", non_zero, add)
SQUARES = Formula("squares", square, add)
LARGEST = Formula("largest", magnitude, largest)
SMALLEST = Formula("smallest", magnitude, smallest, math.inf)


def whole_power(x: float, p: int) -> float:
    size, squared = abs(wide(x)), square(x)
    return size if p == 1 else squared if p == 2 else squared * size if p == 3 else squared * squared


def cube_root(x: float) -> float:
    rough = exp(log(x) / 3)
    return rough + (x / (rough * rough) - rough) / 3 if 0 < x < math.inf else x  # Newton's step


def whole_root(x: float, p: int) -> float:
    return x if p == 1 else math.sqrt(x) if p == 2 else cube_root(x) if p == 3 else math.sqrt(math.sqrt(x))


@cache
def whole_norm(p: int) -> Formula:
    return Formula(f"{p}-norm", lambda x: whole_power(x, p), add, finish=lambda total: whole_root(total, p))


def per_unit(peak: float) -> float:
    """A power of two, by which scaling is exact, that brings the peak near 1."""
    return power_of_two(-larger(smaller(exponent_of(peak), 1022), -1022))


@cache
def relative_whole_norm(p: int) -> Formula:
    def lift(x: float, peak: float) -> float:
        return whole_power(x * per_unit(peak), p)

    def finish(total: float, peak: float) -> float:
        return whole_root(total, p) / per_unit(peak)

    return Formula(f"relative {p}-norm", lift, add, finish=finish)


def relative_power(x: float, peak: float, p: float) -> float:
    power = exp(p * log_ratio(abs(x), peak))
    return 1.0 if abs(x) == peak else power


def relative_root(total: float, peak: float, p: float) -> float:
    half = exp(log(total) / (2 * p))  # the whole root may be out of range where the norm is not
    return peak * half * half if 0 < peak < math.inf else peak


RELATIVE_POWERS = Formula("relative powers", relative_power, add)
RELATIVE_NORM = Formula("relative norm", relative_power, add, finish=relative_root)
# Maps that finish the sums of relative powers, for a device that lacks float64.
SCALED_ROOT = Formula("scaled root", relative_root)
SCALED_SQUARES = Formula("scaled squares", lambda total, peak: square(peak) * total if peak < math.inf else peak)


def listed_power(pattern: float, table: float) -> float:
    return entry_of(table, pattern)


def listed_root(total: float, _table: float, p: float) -> float:
    return math.pow(total, 1 / p)


# A narrow dtype has few bit patterns, so a table can hold the power of each.
POWER = Formula("power", lambda x, p: math.pow(abs(wide(x)), p))
LISTED_NORM = Formula("listed norm", listed_power, add, finish=listed_root)


def signed(x: float, size: float) -> float:
    """`size * sign(x)`, which is 0 at x = 0 whatever the size is."""
    return size if x > 0 else 0.0 - size if x < 0 else 0.0 if x == 0 else math.nan


def flat(_x: float) -> float:
    return 0.0


def squares_slope(x: float, dout: float) -> float:
    twice = dout * 2  # exact, so the product is the only rounding
    return x * twice if abs(twice) < math.inf else x * dout * 2


def extreme_slope(x: float, dout: float, peak: float) -> float:
    return signed(x, dout if abs(x) == peak else 0.0 if peak == peak else math.nan)


def relative_slope(x: float, dout: float, peak: float, p: float, powers: float) -> float:
    half = exp((p - 1) / 2 * (log_ratio(abs(x), peak) - log(powers) / p))  # the whole may be out of range by itself
    slope = signed(x, dout * half * half)
    return 0.0 if peak == 0 else slope


@cache
def whole_gradient(p: int) -> Formula:
    return Formula(f"{p}-norm gradient", lambda x, dout, norm: signed(x, dout * whole_power(x / norm, p - 1)))


FLAT_GRADIENT = Formula("flat gradient", flat)
SIGN_GRADIENT = Formula("sign gradient", signed)
SQUARES_GRADIENT = Formula("squares gradient", squares_slope)
EXTREME_GRADIENT = Formula("extreme gradient", extreme_slope)
RELATIVE_GRADIENT = Formula("relative gradient", relative_slope)
