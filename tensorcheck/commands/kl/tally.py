"""The statistics of many divergences."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorcheck.records.comparisons import Histogram, KlSummary, WorstRow

PERCENTILES = 50, 90, 99, 99.9
WORST = 10
PLOT_BINS = 40
PART = 1 << 18  # values whose temporaries are small

Floats = NDArray[np.float64]


class Divergences:
    """Keeps every row's KL, for exact percentiles. Call `add` for each part of a tensor, and then `close`."""

    def __init__(self, capacity: int) -> None:
        self.summaries: list[KlSummary] = []
        self._values, self._start, self._stop = np.empty(capacity), 0, 0
        self._skipped = 0

    def add(self, values: Floats) -> None:
        self._values[self._stop : self._stop + len(values)] = values
        self._stop += len(values)

    def close(self, name: str, skipped: int, worst: Iterable[WorstRow], tops: tuple[float, float] | None) -> None:
        """`tops` counts the rows that agree on the top token, and sums the squared changes of its probability."""
        self._skipped += skipped
        if self._start < self._stop:
            self.summaries.append(_summary(name, self._values[self._start : self._stop], skipped, worst, tops))
        self._start = self._stop

    def total(self) -> KlSummary | None:
        parts = self.summaries
        if not parts:
            return None
        tops = None
        if parts[0].top1_agreement is not None:
            agreeing = sum(round((part.top1_agreement or 0) * part.rows) for part in parts)
            tops = agreeing, sum((part.top_prob_rms or 0) ** 2 * part.rows for part in parts)
        worst = (row for part in parts for row in part.worst)
        return _summary(None, self._values[: self._stop], self._skipped, worst, tops)

    def distribution(self) -> Histogram:
        values = self._values[: self._stop]
        values.sort()
        shown = values[np.searchsorted(values, 0, "right") : np.searchsorted(values, 1e300)]
        if not len(shown):
            return Histogram((), ())
        low = math.floor(math.log10(max(shown[0], shown[-1] * 1e-12, 1e-300)))
        edges = np.logspace(low, max(math.floor(math.log10(shown[-1])), low) + 1, PLOT_BINS + 1)
        return Histogram(edges.tolist(), np.diff(np.searchsorted(shown, edges[1:]), prepend=0).tolist())


def worst_of(rows: Iterable[WorstRow]) -> list[WorstRow]:
    return sorted(rows, key=lambda row: (0, 0) if math.isnan(row.kl) else (1, -row.kl))[:WORST]


def _summary(
    name: str | None, values: Floats, skipped: int, worst: Iterable[WorstRow], tops: tuple[float, float] | None
) -> KlSummary:
    values.sort()  # NaN goes last
    count, largest = len(values), float(values[-1])
    with np.errstate(all="ignore"):
        mean = float(values.mean())
        scatter = sum(float(np.square(values[i : i + PART] - mean).sum()) for i in range(0, count, PART))
    return KlSummary(
        name=name,
        rows=count,
        skipped=skipped,
        mean=mean,
        stderr=math.sqrt(scatter / (count - 1) / count) if count > 1 else None,
        max=largest,
        percentiles={
            f"{share:g}": math.nan if math.isnan(mean) else _percentile(values, share) for share in PERCENTILES
        },
        top1_agreement=tops and tops[0] / count,
        top_prob_rms=tops and math.sqrt(tops[1] / count),
        worst=tuple(worst_of(worst)),
    )


def _percentile(ordered: NDArray[Any], share: float) -> float:
    """Interpolates as NumPy does, whose own function makes NaN of Inf."""
    place = (len(ordered) - 1) * share / 100
    low, high = float(ordered[math.floor(place)]), float(ordered[math.ceil(place)])
    return low if low == high else low + (high - low) * (place % 1)
