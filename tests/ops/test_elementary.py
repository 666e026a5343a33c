"""The logarithm that the kernels share, run as plain Python beside the C library's."""

import math

import numpy as np
import pytest

from tensorcheck.formulas.elementary import log


@pytest.mark.parametrize(("low", "high"), [(0.7, 1.42), (1 - 1e-9, 1 + 1e-9), (5e-324, 1e308)])
def test_the_logarithm_is_within_three_units_in_the_last_place(low, high):
    for x in np.geomspace(low, high, 10_001).tolist():
        assert abs(log(x) - math.log(x)) <= 3 * math.ulp(math.log(x)), x
