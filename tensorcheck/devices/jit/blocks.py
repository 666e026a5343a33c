"""The summary of one block of values. A device supplies only the loops."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorcheck import dtypes
from tensorcheck.devices.jit import Function, inline
from tensorcheck.devices.jit.codec import exact_type, reader
from tensorcheck.dtypes import DType
from tensorcheck.formulas import Fold, pnorm
from tensorcheck.formulas.elementary import add
from tensorcheck.formulas.statistics import (
    NO_MOMENTS,
    NO_RUNS,
    NO_SUMS,
    Census,
    Summary,
    Sums,
    ZeroRuns,
    centre_of,
    finite_census,
    is_accurate,
    lift_census,
    lift_sums,
    merge_census,
    merge_sums,
    moments_of,
    peak_between,
    unit_for,
)

# Turns a formula into `loop(address, first, count, context)`, where `first` is the position of the value at `address`.
Looper = Callable[[DType, Fold], Function]

UNKNOWN_SUMS = Sums(math.nan, math.nan, math.nan)


def empty_summary(dtype: DType) -> Summary:
    exact = exact_type(dtype)
    low, high = (np.iinfo(exact).max, np.iinfo(exact).min) if dtype.is_integer else (math.inf, -math.inf)
    return Summary(finite_census(0, exact(low), exact(high)), NO_MOMENTS, NO_RUNS, 0)


def summariser(dtype: DType, looper: Looper, survey: Function | None, finds_zero_runs: bool = True) -> Function:
    """`summarise(address, first, count)` for one block.

    `survey(address, first, count)` is the device's tuned loop. It returns whether it could take the census, the census,
    and rough sums. Whatever it leaves open is settled by the plain formulas, while the block is still in the cache.
    """
    read, nothing = reader(dtype), empty_summary(dtype).census
    take_census = looper(dtype, Fold(nothing, lift_census, merge_census))
    take_sums = looper(dtype, Fold(NO_SUMS, lift_sums, merge_sums))

    def no_survey(address: int, first: int, count: int) -> tuple[bool, Census, Sums]:
        return False, nothing, UNKNOWN_SUMS

    take_survey = survey or inline(no_survey)

    @inline
    def zero_runs(address: int, count: int, zeros: int) -> ZeroRuns:
        if not finds_zero_runs:
            return ZeroRuns(count, 0, 0, 0, 0)
        if zeros == count:
            return ZeroRuns(count, count, count, count, 0)
        leading = trailing = 0
        while leading < zeros and read(address, leading) == 0:
            leading += 1
        while leading + trailing < zeros and read(address, count - 1 - trailing) == 0:
            trailing += 1
        longest, start = (leading, 0) if leading >= trailing else (trailing, count - trailing)
        return ZeroRuns(count, leading, trailing, longest, start)

    @inline
    def summarise(address: int, first: int, count: int) -> Summary:
        counted, census, sums = take_survey(address, first, count)
        if not counted:
            census = take_census(address, first, count, nothing)
        finite = count - census.nan - census.posinf - census.neginf
        moments = NO_MOMENTS
        if finite:
            low, high = np.float64(census.low), np.float64(census.high)
            centre, unit = 0.0, unit_for(peak_between(low, high))
            if not is_accurate(sums, count, peak_between(low, high)):
                centre = centre_of(low, high) / unit
                sums = Sums(0.0, 0.0, abs(centre) * finite)
                if low < high:
                    sums = take_sums(address, first, count, (centre, 1.0 / unit))
            moments = moments_of(sums, finite, centre, unit)
        is_flat = (census.low == census.high) & (census.zeros == 0)
        return Summary(census, moments, zero_runs(address, count, census.zeros), count * is_flat)

    return summarise


def row_norm(dtype: DType, looper: Looper) -> Function:
    """`norm(address, count)`: the L2 norm of one row. The squares of float64 are taken relative to the row's peak."""
    take_peak = looper(dtype, Fold(0.0, inline(lambda x, _position, _context: abs(x)), pnorm.largest))
    take_squares = looper(dtype, Fold(0.0, inline(lambda x, _position, _context: pnorm.square(x)), add))
    take_scaled = looper(dtype, Fold(0.0, inline(lambda x, _position, factor: pnorm.square(x * factor)), add))

    def plain_norm(address: int, count: int) -> Any:
        return math.sqrt(take_squares(address, 0, count, 0.0))

    def relative_norm(address: int, count: int) -> Any:
        factor = pnorm.per_unit(take_peak(address, 0, count, 0.0))
        return math.sqrt(take_scaled(address, 0, count, factor)) / factor

    return inline(relative_norm if dtype.real is dtypes.F64 else plain_norm)
