"""Comparisons of two arrays, block by block. A device supplies only the loops."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.devices.jit import Function, codec, inline
from tensorcheck.devices.jit.terms import unchanged
from tensorcheck.devices.workspace import Pairing
from tensorcheck.dtypes import F64, DType
from tensorcheck.formulas import Fold, drift, softmax
from tensorcheck.formulas.drift import NO_DRIFT, NO_GAPS, PLAIN_UNITS, Drift, Units
from tensorcheck.formulas.elementary import LN2
from tensorcheck.formulas.finiteness import is_finite
from tensorcheck.formulas.scalar import larger, larger_known, rough_exp2, smaller, unfused_product
from tensorcheck.formulas.softmax import NO_MASSES, NO_SOFTMAXES, Masses, Peaks, Softmaxes, add_masses, base_for
from tensorcheck.formulas.statistics import NEVER, unit_for

FAR = np.int32(1 << 20)  # past any offset in a block
ZERO, LOG2E = np.float32(0), np.float32(1 / LN2)
NEGLIGIBLE = np.float32(-1100)  # a power of two below which a mass is 0 in float64 too
MAGNIFIER = np.float32(2.0**56)  # of a gap, so that a vast one overflows


class Loops(NamedTuple):
    """Each turns a fold into `loop(block, context)`, which calls `lift(x, y, offset, context)` for each pair.

    A block is a tuple that starts with the addresses of the two arrays, and the position from which offsets count.
    """

    hot: Callable[[Fold], Function]
    plain: Callable[[Fold], Function]  # little code, for the rare blocks that need it
    shared: Callable[[Fold], Function]  # a hot one whose result covers the whole block, if threads divide it
    searches_last: bool = False  # for the largest gap, where each search would hold up the other threads


class Comparer(NamedTuple):
    start: Any
    step: Function  # (state, block, given), for blocks in rising order
    merge: Function
    finish: Function
    search: Function  # (state, x, y, span), once after the steps over blocks of `span` pairs, if it `searches_last`


def comparer(pairing: Pairing, loops: Loops) -> Comparer:
    if pairing.kind == "drift":
        step, search = drift_steps(pairing, loops)
        return Comparer(NO_DRIFT, step, drift.merge_drifts, unchanged, search)
    step, search = softmax_step(pairing, loops), inline(lambda state, x, y, span: state)
    return Comparer(NO_SOFTMAXES, step, softmax.merge_softmaxes, softmax.finish_softmaxes, search)


@inline
def found_at(offset: int, is_found: bool) -> Any:
    """The offset if it is found, and else at least `FAR`. A plain choice would keep LLVM from vectorising."""
    return np.int32(offset + (0 if is_found else FAR))


@inline
def earlier(a: int, b: int) -> Any:
    return smaller(a, b)


@inline
def lift_rough_masses(x: Any, y: Any, _offset: int, bases: Any) -> Masses:
    """`lift_masses` in float32 and base 2. Rounding an exponent only nudges a logit, if every sum sees that nudge.

    A mass too small for float32 matters only beside a vast gap. Magnified, such a gap overflows and is noticed.
    """
    u, v = unfused_product(x - bases[0], LOG2E), unfused_product(y - bases[1], LOG2E)
    mass = rough_exp2(u)
    gap: Any = ZERO if u < NEGLIGIBLE else mass * ((u - v) * MAGNIFIER)
    return Masses(mass, rough_exp2(v), gap)


def softmax_step(pairing: Pairing, loops: Loops) -> Function:
    is_narrow = pairing.kind == "logits" and F64 not in (pairing.x, pairing.y)
    number, quick = (np.float32, loops.shared) if is_narrow else (np.float64, loops.plain)
    logit = softmax.logit_of if pairing.kind == "probs" else unchanged
    lowest, read_y, per_gap = number(-math.inf), codec.reader(pairing.y), LN2 / float(MAGNIFIER)

    @inline
    def lift_tops(x: Any, y: Any, _offset: int, _context: Any) -> Any:
        return larger_known(number(logit(x)), lowest), larger_known(number(logit(y)), lowest)

    @inline
    def lift_places(x: Any, y: Any, offset: int, tops: Any) -> Any:
        return found_at(offset, logit(x) == tops[0]), found_at(offset, logit(y) == tops[1])

    @inline
    def lift_masses(x: Any, y: Any, offset: int, bases: Any) -> Masses:
        return softmax.lift_masses(logit(x), logit(y), offset, bases)

    take_tops = quick(Fold((lowest, lowest), lift_tops, inline(lambda a, b: (larger(a[0], b[0]), larger(a[1], b[1])))))
    take_places = quick(Fold((FAR, FAR), lift_places, inline(lambda a, b: (earlier(a[0], b[0]), earlier(a[1], b[1])))))
    take_rough = (
        loops.hot(Fold(NO_MASSES, lift_rough_masses, add_masses)) if is_narrow else inline(lambda *_: NO_MASSES)
    )
    take_masses = loops.plain(Fold(NO_MASSES, lift_masses, add_masses))

    @inline
    def step(state: Softmaxes, block: Any, _given: Any) -> Softmaxes:
        (peaks, masses), (_, y_address, position), tops = state, block[:3], take_tops(block, 0)
        if (tops[0] > peaks.x) | (tops[1] > peaks.y):
            x_offset, y_offset = take_places(block, tops)
            x_place, y_place = position + x_offset, position + y_offset
            y_at_x = np.float64(logit(read_y(y_address, x_place if x_offset < FAR else y_place)))
            peaks = softmax.higher(peaks, Peaks(np.float64(tops[0]), np.float64(tops[1]), x_place, y_place, y_at_x))
            masses = softmax.rebased(state, peaks)
        bases = base_for(peaks.x), base_for(peaks.y)
        x, y, gap = take_rough(block, (number(bases[0]), number(bases[1])))
        more = Masses(x, y, gap * per_gap)
        if not (is_narrow and is_finite(gap)):
            more = take_masses(block, bases)
        return Softmaxes(peaks, add_masses(masses, more))

    return step


def residue(dtype: DType) -> Function:
    """`residue(x)`: what float64 rounds away of a value."""
    low_bits = codec.exact_type(dtype)((1 << (64 - 53)) - 1)  # without these, any value fits float64

    def of_long_integer(x: Any) -> Any:
        low = x & low_bits
        return np.float64(low) - (np.float64(x) - np.float64(x - low))

    return inline(of_long_integer if dtype.is_integer and dtype.bits == 64 else lambda x: 0.0)


def drift_steps(pairing: Pairing, loops: Loops) -> tuple[Function, Function]:
    is_narrow = F64 not in (pairing.x, pairing.y)  # so float64 holds any sum of squares
    x_residue, y_residue = residue(pairing.x), residue(pairing.y)

    @inline
    def widened(x: Any, y: Any) -> Any:
        a, b = np.float64(x), np.float64(y)
        return a, b, b - a - (x_residue(x) - y_residue(y))

    @inline
    def lift_plain(x: Any, y: Any, _offset: int, tolerance: Any) -> Any:
        a, b, gap = widened(x, y)
        return drift.lift_gap(a, b, gap, tolerance, PLAIN_UNITS)

    @inline
    def lift_any(x: Any, y: Any, _offset: int, context: Any) -> Any:
        (a, b, gap), (tolerance, per_unit) = widened(x, y), context
        return drift.lift_any_gap(a, b, gap, tolerance, per_unit)

    @inline
    def lift_units(x: Any, y: Any, _offset: int, _context: Any) -> Any:
        a, b, gap = widened(x, y)
        is_counted = is_finite(a) & is_finite(b)
        return Units(unit_for(abs(a)), unit_for(abs(b)), unit_for(abs(gap))) if is_counted else NO_DRIFT.units

    @inline
    def lift_place(x: Any, y: Any, offset: int, largest: int) -> Any:
        return found_at(offset, lift_any(x, y, offset, ((0.0, 0.0), PLAIN_UNITS)).counts.largest == largest)

    take_plain = (loops.hot if is_narrow else loops.plain)(Fold(NO_GAPS, lift_plain, drift.add_gaps))
    take_any = loops.plain(Fold(NO_GAPS, lift_any, drift.add_gaps))
    take_units = loops.plain(Fold(NO_DRIFT.units, lift_units, drift.larger_units))
    take_place = loops.plain(Fold(FAR, lift_place, earlier))
    take_place_now = inline(lambda block, largest: 0) if loops.searches_last else take_place

    @inline
    def step(state: Drift, block: Any, tolerance: Any) -> Drift:
        (counts, products), units, place = take_plain(block, tolerance), PLAIN_UNITS, state.place
        is_plain = is_narrow and is_finite(products.gaps)
        if not is_plain:
            units = take_units(block, 0)
            counts, products = take_any(block, (tolerance, Units(1 / units.a, 1 / units.b, 1 / units.gap)))
        if counts.largest > state.counts.largest:
            _, _, position = block[:3]
            place = position + take_place_now(block, counts.largest)
        if is_plain & (state.units.a == 1) & (state.units.b == 1) & (state.units.gap == 1):  # so no division is needed
            products = drift.add_products(state.products, products)
            return Drift(drift.add_counts(state.counts, counts), place, products, units)
        return drift.merge_drifts(state, Drift(counts, place, products, units))

    @inline
    def search(state: Drift, x: int, y: int, span: int) -> Drift:
        """Moves the place from the start of the largest gap's block to that gap."""
        counts, place, products, units = state
        if place != NEVER:
            place += take_place((x, y, place, place + span), counts.largest)
        return Drift(counts, place, products, units)

    return step, search
