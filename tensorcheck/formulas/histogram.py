"""Bins of equal width, and the divergence between two sets of counts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorcheck.formulas import Formula
from tensorcheck.formulas.pnorm import per_unit
from tensorcheck.formulas.scalar import smaller

PSEUDOCOUNT = 0.5  # in each bin, so that an empty one does not make the divergence infinite


class Bins(NamedTuple):
    """Bins of equal width. Values are first multiplied by `per_unit`, so that float64 holds any range."""

    low: float
    per_unit: float
    scale: float
    number: int


def bins_between(low: float, high: float, number: int) -> Bins:
    factor = per_unit(float(max(-low, high)))
    width = high * factor - low * factor
    return Bins(low * factor, factor, number / width if width else 0.0, number)


def bin_of(x: float, bins: Bins) -> int:
    """The number of x's bin. The last holds its upper edge too, and one more takes NaN and all that is out of range."""
    place = (x * bins.per_unit - bins.low) * bins.scale
    return int(smaller(place, bins.number - 1.0) if (place >= 0) & (place < bins.number + 1e-6) else bins.number)


BIN = Formula("bin", lambda x, low, unit, scale, number: bin_of(x, Bins(low, unit, scale, number)))


def smoothed_kl(reference: Sequence[int], other: Sequence[int]) -> float:
    p_total, q_total = (sum(counts) + PSEUDOCOUNT * len(counts) for counts in (reference, other))
    shares = (((a + PSEUDOCOUNT) / p_total, (b + PSEUDOCOUNT) / q_total) for a, b in zip(reference, other, strict=True))
    return max(math.fsum(p * math.log(p / q) for p, q in shares), 0.0)
