"""What a scan learns about a run of values, and how the summaries of neighbouring runs join."""

import math
from typing import NamedTuple

from tensorcheck.formulas.finiteness import is_finite, is_nan
from tensorcheck.formulas.scalar import larger, smaller

NEVER = 1 << 62  # the position of something that was not found
MAX_BLOCK_BYTES = 32 << 10  # no device summarises more at once, so zero runs of this size and up are exact
LANE_VALUES = 16  # more additions in one float32 would miss the stated accuracy on constant data

# Squares of float64 values beyond these bounds could overflow or underflow; such values are counted in another unit.
HUGE, HUGE_UNIT = 2.0**400, 2.0**600
TINY, TINY_UNIT = 2.0**-400, 2.0**-600


class Census(NamedTuple):
    """What is known exactly. `low` and `high` bound the finite values, and are integers for integer dtypes."""

    nan: int
    posinf: int
    neginf: int
    zeros: int
    first_nan: int
    first_posinf: int
    first_neginf: int
    low: float
    high: float


def peak_between(low: float, high: float) -> float:
    """The largest magnitude of the values that have these extrema."""
    return larger(-low, high)


def finite_census(zeros: int, low: float, high: float) -> Census:
    return Census(0, 0, 0, zeros, NEVER, NEVER, NEVER, low, high)


def nan_census(count: int, first: int, nothing: Census) -> Census:
    return Census(count, 0, 0, 0, first, NEVER, NEVER, nothing.low, nothing.high)


def lift_census(x: float, position: int, nothing: Census) -> Census:
    nan, posinf, neginf, finite = is_nan(x), x == math.inf, x == -math.inf, is_finite(x)
    low, high = x if finite else nothing.low, x if finite else nothing.high
    return Census(
        int(nan),
        int(posinf),
        int(neginf),
        int(x == 0),
        position if nan else NEVER,
        position if posinf else NEVER,
        position if neginf else NEVER,
        low,
        high,
    )


def merge_census(a: Census, b: Census) -> Census:
    return Census(
        a.nan + b.nan,
        a.posinf + b.posinf,
        a.neginf + b.neginf,
        a.zeros + b.zeros,
        smaller(a.first_nan, b.first_nan),
        smaller(a.first_posinf, b.first_posinf),
        smaller(a.first_neginf, b.first_neginf),
        smaller(a.low, b.low),
        larger(a.high, b.high),
    )


class Sums(NamedTuple):
    """Sums over one block: of the distances from some centre, of their squares, and of the magnitudes."""

    total: float
    squares: float
    absolute: float


NO_SUMS = Sums(0.0, 0.0, 0.0)


def rough_sums(x: float) -> Sums:
    """The sums of one finite value about zero, in that value's own precision."""
    return Sums(x, x * x, abs(x))


def lift_sums(x: float, _position: int, frame: tuple[float, float]) -> Sums:
    centre, per_unit = frame
    scaled = x * per_unit
    distance = scaled - centre
    return Sums(distance, distance * distance, abs(scaled)) if is_finite(scaled) else NO_SUMS


def merge_sums(a: Sums, b: Sums) -> Sums:
    return Sums(a.total + b.total, a.squares + b.squares, a.absolute + b.absolute)


def is_accurate(rough: Sums, count: int, peak: float) -> bool:
    """Whether sums about zero, taken `LANE_VALUES` at a time in float32, are good enough. Only finite ones can be.

    They carry a relative error under 1e-6 while the squares stay in float32's range. Subtracting the mean's share
    from the squares multiplies that error, by 5 at the most here, which leaves the standard deviation within 1e-5.
    """
    return 2.0**-40 <= peak <= 2.0**50 and rough.total * rough.total <= 0.8 * count * rough.squares < math.inf


class Moments(NamedTuple):
    """The finite values, counted in `unit`s. `scatter` is the sum of squared distances from the mean."""

    finite: int
    unit: float
    mean: float
    scatter: float
    absolute: float


NO_MOMENTS = Moments(0, TINY_UNIT, 0.0, 0.0, 0.0)


def unit_for(peak: float) -> float:
    return HUGE_UNIT if peak > HUGE else TINY_UNIT if peak < TINY else 1.0


def centre_of(low: float, high: float) -> float:
    """The point of the range that is nearest to zero.

    It is near enough to the mean for the deviation, and no farther from any value than zero is, for the norm.
    """
    return smaller(larger(low, 0.0), high)


def moments_of(sums: Sums, finite: int, centre: float, unit: float) -> Moments:
    shift = sums.total / finite
    return Moments(finite, unit, centre + shift, larger(sums.squares - shift * sums.total, 0.0), sums.absolute)


def merge_moments(a: Moments, b: Moments) -> Moments:
    """The pairwise update of Chan, Golub and LeVeque, in the larger of the two units."""
    finite, unit = a.finite + b.finite, larger(a.unit, b.unit)
    scale_a, scale_b = a.unit / unit, b.unit / unit
    share_b = b.finite / larger(finite, 1)
    gap = b.mean * scale_b - a.mean * scale_a
    scatter = a.scatter * scale_a * scale_a + b.scatter * scale_b * scale_b + gap * gap * a.finite * share_b
    return Moments(finite, unit, a.mean * scale_a + gap * share_b, scatter, a.absolute * scale_a + b.absolute * scale_b)


def finish_moments(moments: Moments) -> tuple[float, float, float, float]:
    """The mean, standard deviation, L1 norm and L2 norm of one or more values."""
    finite, unit, mean, scatter, absolute = moments
    squares = scatter + finite * mean * mean
    return mean * unit, math.sqrt(scatter / finite) * unit, absolute * unit, math.sqrt(squares) * unit


class ZeroRuns(NamedTuple):
    """Runs of zeros among `length` values. `longest`, which begins at `start`, misses runs inside one block."""

    length: int
    leading: int
    trailing: int
    longest: int
    start: int


NO_RUNS = ZeroRuns(0, 0, 0, 0, 0)


def merge_runs(a: ZeroRuns, b: ZeroRuns) -> ZeroRuns:
    longest, start = a.longest, a.start
    if a.trailing + b.leading > longest:
        longest, start = a.trailing + b.leading, a.length - a.trailing
    if b.longest > longest:
        longest, start = b.longest, a.length + b.start
    leading = a.leading + (b.leading if a.leading == a.length else 0)
    trailing = b.trailing + (a.trailing if b.trailing == b.length else 0)
    return ZeroRuns(a.length + b.length, leading, trailing, longest, start)


class Summary(NamedTuple):
    census: Census
    moments: Moments
    runs: ZeroRuns
    flat: int  # values in blocks that hold one number other than 0

    @property
    def is_finite(self) -> bool:
        return self.moments.finite == self.runs.length


def merge(a: Summary, b: Summary) -> Summary:
    """Joins blocks, threads and chunks alike. `b`'s values directly follow `a`'s."""
    census, moments = merge_census(a.census, b.census), merge_moments(a.moments, b.moments)
    return Summary(census, moments, merge_runs(a.runs, b.runs), a.flat + b.flat)
