"""KL(softmax x || softmax y) in one pass, and how the states of a row's parts join.

Each logit is taken less the peak of its side. So nothing overflows, and an offset between the sides costs no accuracy.
"""

import math
from typing import NamedTuple

from tensorcheck.formulas.elementary import exp, log, wide
from tensorcheck.formulas.finiteness import is_finite
from tensorcheck.formulas.statistics import NEVER


class Peaks(NamedTuple):
    """Each side's largest logit, and its first place."""

    x: float
    y: float
    x_place: int
    y_place: int
    y_at_x: float


class Masses(NamedTuple):
    """The sums of e^x, of e^y, and of e^x (x - y)."""

    x: float
    y: float
    gap: float


class Softmaxes(NamedTuple):
    peaks: Peaks
    masses: Masses


class Divergence(NamedTuple):
    """A row's result. A side's `total` is ln(sum e^logit), which is finite unless the side has no softmax."""

    kl: float
    agrees: float  # 1 if both sides have the same top token
    top_change: float  # in the probability of x's top token
    x_total: float
    y_total: float


ROUNDING = 2.0**-40  # what equal sides can differ by, since a compiler may fuse the products of only one
NO_MASSES = Masses(0.0, 0.0, 0.0)
NO_SOFTMAXES = Softmaxes(Peaks(-math.inf, -math.inf, NEVER, NEVER, -math.inf), NO_MASSES)


def logit_of(probability: float) -> float:
    return math.nan if probability < 0 else log(abs(probability))


def base_for(peak: float) -> float:
    return peak if peak > -math.inf else 0.0


def lift_masses(x: float, y: float, _offset: int, bases: tuple[float, float]) -> Masses:
    u, v = wide(x) - bases[0], wide(y) - bases[1]
    mass = exp(u)
    gap = 0.0 if mass == 0 else mass * (u - v)
    return Masses(mass, exp(v), gap)


def add_masses(a: Masses, b: Masses) -> Masses:
    return Masses(a.x + b.x, a.y + b.y, a.gap + b.gap)


def higher(a: Peaks, b: Peaks) -> Peaks:
    keeps_x = (a.x > b.x) | ((a.x == b.x) & (a.x_place < b.x_place))
    keeps_y = (a.y > b.y) | ((a.y == b.y) & (a.y_place < b.y_place))
    for_x, for_y = a if keeps_x else b, a if keeps_y else b
    return Peaks(for_x.x, for_y.y, for_x.x_place, for_y.y_place, for_x.y_at_x)


def rebased(state: Softmaxes, peaks: Peaks) -> Masses:
    """Its masses under peaks that are at least as high as its own."""
    own, masses = state
    u, v = own.x - base_for(peaks.x), own.y - base_for(peaks.y)
    weight = exp(u)
    mass = masses.x * weight
    gap = 0.0 if mass == 0 else masses.gap * weight + mass * (u - v)
    return Masses(mass, masses.y * exp(v), gap)


def merge_softmaxes(a: Softmaxes, b: Softmaxes) -> Softmaxes:
    peaks = higher(a.peaks, b.peaks)
    return Softmaxes(peaks, add_masses(rebased(a, peaks), rebased(b, peaks)))


def finish_softmaxes(state: Softmaxes) -> Divergence:
    peaks, masses = state
    x_total, y_total = peaks.x + log(masses.x), peaks.y + log(masses.y)
    kl = masses.gap / masses.x + log(masses.y / masses.x)
    kl = math.nan if not (is_finite(x_total) & is_finite(y_total)) else 0.0 if kl < ROUNDING else kl
    top_change = exp(peaks.y_at_x - peaks.y) / masses.y - 1 / masses.x
    agrees = 1.0 if peaks.x_place == peaks.y_place else 0.0
    return Divergence(kl, agrees, top_change, x_total, y_total)
