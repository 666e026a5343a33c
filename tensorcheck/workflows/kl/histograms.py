"""The divergence between the value distributions of two tensors."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tensorcheck.formulas.histogram import Bins, bins_between, smoothed_kl
from tensorcheck.records import Finding, Measurement
from tensorcheck.records.comparisons import WorstRow
from tensorcheck.rules.comparisons import NO_DISTRIBUTION
from tensorcheck.workflows.kl.tally import Tally
from tensorcheck.workflows.reading import Reader, size_of
from tensorcheck.workflows.weights import Entry

MAX_COUNTS = 1 << 17  # of a side, that are kept at once


def compare_histograms(pairs: Sequence[tuple[Entry, Entry]], bins: int, reader: Reader) -> tuple[Tally, list[Finding]]:
    """Each tensor is read twice: for its range, and for its counts."""
    pairs = [(x, y) for x, y in pairs if x.tensor.count or y.tensor.count]
    tally, findings, step = Tally(len(pairs)), [], MAX_COUNTS // bins
    reader.total = 2 * size_of(pairs)
    for some in (pairs[first : first + step] for first in range(0, len(pairs), step)):
        sides = [x for x, _ in some], [y for _, y in some]
        found = [{measured.tensor.name: measured for measured in reader.measure(side)} for side in sides]
        both = [(found[0][x.tensor.name], found[1][y.tensor.name]) for x, y in some]
        shared = [{pair[i].tensor.name: _shared_bins(pair, bins) for pair in both} for i in (0, 1)]
        counts = [reader.tally(side, named.__getitem__) for side, named in zip(sides, shared, strict=True)]
        for pair, measured in zip(some, both, strict=True):
            p, q = (counts[i].get(pair[i].tensor.name, [0] * (bins + 1)) for i in (0, 1))
            used = bins + bool(p[-1] or q[-1])  # what is out of range has a bin of its own, if there is any
            findings += (faults := list(_faults(pair, measured)))
            kl = math.nan if faults else smoothed_kl(p[:used], q[:used])
            tally.add(np.array([kl]))
            tally.close(name := pair[0].tensor.name, 0, [WorstRow(name, 0, (), kl)], None)
    return tally, findings


def _shared_bins(pair: Sequence[Measurement], bins: int) -> Bins:
    """Over the reference's range, so that an outlier on the other side cannot crowd all values into one bin."""
    own, others = ({end for end in (side.statistics.min, side.statistics.max) if end is not None} for side in pair)
    ends = own if len(own) > 1 else own | others or {0}
    return bins_between(min(ends), max(ends), bins)


def _faults(pair: Sequence[Entry], measured: Sequence[Measurement]) -> Iterator[Finding]:
    for (member, tensor), side in zip(pair, measured, strict=True):
        if side.first_nan is not None:
            index, advice = tensor.index(side.first_nan), "`tensorcheck scan` says what else is wrong."
            problem = f"{side.statistics.nan:,} NaN, the first at {list(index)}"
            yield NO_DISTRIBUTION.finding(problem, member.path, tensor.name, index, advice=advice)
        elif not tensor.count:
            yield NO_DISTRIBUTION.finding("It has no values", member.path, tensor.name, advice="Save it again.")
