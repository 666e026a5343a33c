"""The test by which a rule finds the values that tripped it."""

from tensorcheck.formulas import Formula


def in_bands(x: float, low: float, high: float, other_low: float, other_high: float) -> bool:
    return ((low <= x) & (x <= high)) | ((other_low <= x) & (x <= other_high))


IN_BANDS = Formula("in bands", in_bands)
