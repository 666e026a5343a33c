"""Where values fall on an axis, and its ticks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

LIMIT = 1e300  # beyond it, and below its inverse, the arithmetic of ticks would overflow
MAX_TICKS = 4  # as many as fit across a phone
LEAST_SPAN = 0.02  # as a share of the values, so that noise stays flat


class Axis(NamedTuple):
    """If it is logarithmic, its ends are powers of ten."""

    low: float
    high: float
    is_log: bool = False

    def share(self, value: float) -> float:
        """Gives 0 at the low end, and 1 at the high."""
        place = _log(value) if self.is_log else _bounded(value)
        return (place - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        low, high = self.low, self.high
        if not self.is_log:
            return even_ticks(low, high)
        if high - low > 2:
            return [10.0**power for power in even_ticks(low, high, 1) if abs(power) < 308]
        if high - low < 0.8:
            return even_ticks(10**low, 10**high)
        factors = (1, 2, 5) if high - low < 1.5 else (1, 3)
        ticks = (factor * 10.0**power for power in range(math.floor(low), math.ceil(high)) for factor in factors)
        return [tick for tick in ticks if low <= math.log10(tick) <= high]

    def titled(self, title: str) -> str:
        return f"{title} (log scale)" if self.is_log else title


def axis_for(values: Sequence[float]) -> Axis:
    """Covers finite values. It is logarithmic if none is negative, and those above 0 span a factor of ten."""
    positive = [value for value in values if value > 0]
    if positive and min(values) >= 0 and _log(max(positive)) - _log(min(positive)) >= 1:
        low, high = _log(min(positive)), _log(max(positive))
        return Axis(low - (high - low) / 20, high + (high - low) / 20, True)
    low, high = _bounded(min(values, default=0)), _bounded(max(values, default=0))
    margin = max((high - low) / 20, LEAST_SPAN / 2 * abs(high), 1 / LIMIT) if low or high else 1
    return Axis(max(low - margin, 0) if low >= 0 else low - margin, high + margin)


def even_ticks(low: float, high: float, least: float = 1 / LIMIT) -> list[float]:
    """Gives round numbers that are at least `least` apart."""
    rough = max((high - low) / (MAX_TICKS + 1), least)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [i * step for i in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _bounded(value: float) -> float:
    return max(-LIMIT, min(value, LIMIT))


def _log(value: float) -> float:
    return math.log10(max(_bounded(value), 1 / LIMIT))
