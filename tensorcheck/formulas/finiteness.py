"""Tests for NaN and Inf, and the scaling that they guard."""

import math

from tensorcheck.formulas import Formula


def is_nan(x: float) -> bool:
    return x != x


def is_inf(x: float) -> bool:
    return abs(x) == math.inf


def is_finite(x: float) -> bool:
    return abs(x) < math.inf


def is_not_finite(x: float) -> bool:
    return not is_finite(x)


def either(a: bool, b: bool) -> bool:
    return a | b


def checked_scale(scale: float) -> float:
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be finite and positive, not {scale}")
    if 1 / scale == math.inf:
        raise ValueError(f"scale is too small to have a finite reciprocal: {scale}")
    return scale


def times(x: float, factor: float) -> float:
    return x * factor


IS_NAN, IS_INF, IS_FINITE = Formula("is NaN", is_nan), Formula("is Inf", is_inf), Formula("is finite", is_finite)
ANY_NAN = Formula("any NaN", is_nan, either, False)
ANY_INF = Formula("any Inf", is_inf, either, False)
ANY_NOT_FINITE = Formula("any not finite", is_not_finite, either, False)
SCALE = Formula("scale", times)
