"""How far the values b are from the values a, and how the states of a tensor's parts join."""

import math
from typing import NamedTuple

from tensorcheck.formulas.finiteness import is_finite
from tensorcheck.formulas.scalar import bits_of, from_bits, larger
from tensorcheck.formulas.statistics import NEVER, TINY_UNIT

BOTH_NAN, BOTH_POSINF, BOTH_NEGINF, UNLIKE = 1, 2, 4, 8


class Counts(NamedTuple):
    """What is known exactly. `largest` is the bit pattern of the largest gap, so that NaN comes above Inf."""

    changed: int
    beyond: int  # the tolerance
    marks: int  # the kinds of pair that are not finite, as the bits above
    largest: int


class Products(NamedTuple):
    """Sums over the pairs that are finite."""

    aa: float
    bb: float
    ab: float
    gaps: float  # squared


class Units(NamedTuple):
    a: float
    b: float
    gap: float


class Gaps(NamedTuple):
    counts: Counts
    products: Products


class Drift(NamedTuple):
    counts: Counts
    place: int  # of the first of the largest gaps
    products: Products
    units: Units  # in which the products are counted


NO_GAPS = Gaps(Counts(0, 0, 0, 0), Products(0.0, 0.0, 0.0, 0.0))
NO_DRIFT = Drift(NO_GAPS.counts, NEVER, NO_GAPS.products, Units(TINY_UNIT, TINY_UNIT, TINY_UNIT))
PLAIN_UNITS = Units(1.0, 1.0, 1.0)


def lift_gap(a: float, b: float, gap: float, tolerance: tuple[float, float], per_unit: Units) -> Gaps:
    """The state of one finite pair. Any other makes the products not finite."""
    atol, rtol = tolerance
    counts = Counts(int(gap != 0), int(abs(gap) > atol + rtol * abs(a)), 0, bits_of(abs(gap)))
    x, y, step = a * per_unit.a, b * per_unit.b, gap * per_unit.gap
    return Gaps(counts, Products(x * x, y * y, x * y, step * step))


def lift_any_gap(a: float, b: float, gap: float, tolerance: tuple[float, float], per_unit: Units) -> Gaps:
    """The state of any pair. NaN for NaN, or Inf for the same Inf, is no change. No tolerance covers another."""
    if is_finite(a) & is_finite(b):
        # Where the gap overflows float64, that of the halves does not, and units of half the size make up for it.
        part, whole = (1.0, 1.0) if is_finite(gap) else (0.5, 2.0)
        step = gap if is_finite(gap) else b * part - a * part
        per_part = Units(per_unit.a * whole, per_unit.b * whole, per_unit.gap * whole)
        counts, products = lift_gap(a * part, b * part, step, (tolerance[0] * part, tolerance[1]), per_part)
        return Gaps(Counts(counts.changed, counts.beyond, 0, bits_of(abs(gap))), products)
    both_nan = (a != a) & (b != b)
    changed = (a != b) & (not both_nan)
    mark = UNLIKE if changed else BOTH_NAN if both_nan else BOTH_POSINF if a > 0 else BOTH_NEGINF
    size = 0.0 if not changed else math.inf if gap == gap else math.nan
    return Gaps(Counts(int(changed), int(changed), mark, bits_of(size)), NO_GAPS.products)


def add_counts(a: Counts, b: Counts) -> Counts:
    return Counts(a.changed + b.changed, a.beyond + b.beyond, a.marks | b.marks, larger(a.largest, b.largest))


def add_products(a: Products, b: Products) -> Products:
    return Products(a.aa + b.aa, a.bb + b.bb, a.ab + b.ab, a.gaps + b.gaps)


def add_gaps(a: Gaps, b: Gaps) -> Gaps:
    return Gaps(add_counts(a.counts, b.counts), add_products(a.products, b.products))


def larger_units(a: Units, b: Units) -> Units:
    return Units(larger(a.a, b.a), larger(a.b, b.b), larger(a.gap, b.gap))


def converted(drift: Drift, units: Units) -> Products:
    a, b, gap = drift.units.a / units.a, drift.units.b / units.b, drift.units.gap / units.gap
    aa, bb, ab, gaps = drift.products
    return Products(aa * a * a, bb * b * b, ab * a * b, gaps * gap * gap if gaps < math.inf else gaps)


def merge_drifts(a: Drift, b: Drift) -> Drift:
    leads = (a.counts.largest > b.counts.largest) | ((a.counts.largest == b.counts.largest) & (a.place < b.place))
    units, place = larger_units(a.units, b.units), a.place if leads else b.place
    return Drift(add_counts(a.counts, b.counts), place, add_products(converted(a, units), converted(b, units)), units)


def finish_drift(drift: Drift) -> tuple[float, float, float | None]:
    """The largest gap, |b - a| / |a|, and the cosine, which a vector of zeros does not have."""
    (aa, bb, ab, gaps), units, largest = drift.products, drift.units, from_bits(drift.counts.largest)
    if drift.counts.marks & UNLIKE:
        return largest, largest, math.nan
    relative = math.inf if gaps else 0.0
    if aa and gaps:
        relative = math.sqrt(gaps) * math.sqrt(units.gap) / math.sqrt(aa) / units.a * math.sqrt(units.gap)
    if not aa or not bb:
        return largest, relative, None
    return largest, relative, max(-1.0, min(ab / math.sqrt(aa) / math.sqrt(bb), 1.0)) if gaps else 1.0
