"""The tests by which the values that tripped a rule are found."""

import math

from tensorcheck.formulas import Formula


def in_bands(x: float, low: float, high: float, other_low: float, other_high: float) -> bool:
    return ((low <= x) & (x <= high)) | ((other_low <= x) & (x <= other_high))


IN_BANDS = Formula("in bands", in_bands)


def grade(x: float, limit: float) -> int:
    """From 0 up: zero, ordinary, beyond the limit, Inf, NaN."""
    return 4 if x != x else int(x != 0) + int(abs(x) > limit) + int(abs(x) == math.inf)


GRADE = Formula("grade", grade)
