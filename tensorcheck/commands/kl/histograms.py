"""The divergence between the value distributions of two tensors."""

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorcheck.checkpoints.pair import Pair
from tensorcheck.commands.kl.tally import Divergences
from tensorcheck.devices.base import Device
from tensorcheck.devices.cpu.device import Cpu
from tensorcheck.devices.cpu.workspace import WORDS, CpuWorkspace
from tensorcheck.devices.runtime.buffers import as_array, zeros
from tensorcheck.devices.workspace import Box, Given
from tensorcheck.dtypes import BF16, F16, F64, DType
from tensorcheck.execution import plan
from tensorcheck.execution.compare import histograms
from tensorcheck.execution.run import Reader
from tensorcheck.execution.summaries import measure
from tensorcheck.formulas import COPY, Formula
from tensorcheck.formulas.histogram import BIN, Bins, bins_between, smoothed_kl
from tensorcheck.records import Finding
from tensorcheck.records.comparisons import WorstRow
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.comparisons import NO_DISTRIBUTION, TENSORS_DIFFER
from tensorcheck.rules.finiteness import why_inf_is_healthy
from tensorcheck.statistics import Measurement

MAX_COUNTS = 1 << 17  # of a side, that are kept at once
SEE_SCAN = "`tensorcheck scan` says what else is wrong."
RESHAPED = "Their values may be distributed alike, but this is not the same tensor. Leave it out with --exclude."
MIN_VALUES = 1 << 20  # that outweigh the work on a table of all patterns


class _Counted(NamedTuple):
    p: list[int]
    q: list[int]
    faults: list[Finding]


def compare_histograms(
    pairs: Sequence[Pair], bins: int, is_gate: bool, reader: Reader
) -> tuple[Divergences, list[Finding]]:
    findings = [_reshaped(x, y, is_gate) for x, y in pairs if x.shape != y.shape]
    pairs = [(x, y) for x, y in pairs if x.count or y.count]
    tally, step = Divergences(len(pairs)), MAX_COUNTS // bins
    reader.counter.total = 2 * sum(x.size + y.size for x, y in pairs)
    for some in (pairs[first : first + step] for first in range(0, len(pairs), step)):
        counted = dict(_in_one_read([pair for pair in some if _are_worth_counting(pair, reader.device)], bins, reader))
        counted |= _in_two_reads([pair for pair in some if pair not in counted], bins, reader)
        for x, y in some:
            p, q, faults = counted[x, y]
            used = bins + bool(p[-1] or q[-1])  # what is out of range has a bin of its own, if there is any
            kl = math.nan if faults else smoothed_kl(p[:used], q[:used])
            findings += faults
            tally.add(np.array([kl]))
            tally.close(x.name, 0, [WorstRow(x.name, 0, (), kl)], None)
    return tally, findings


def _in_one_read(pairs: Sequence[Pair], bins: int, reader: Reader) -> Iterator[tuple[Pair, _Counted]]:
    """Counts each bit pattern of 16-bit floats, which gives both their range and their bins.

    It leaves out the pairs with a value that is not finite, since counts cannot tell its place.
    """
    patterns = _count_patterns(reader, [side for pair in pairs for side in pair])
    for p, q, (x, y) in zip(patterns, patterns, pairs, strict=True):
        own, others = p.ends(), q.ends()
        if all(map(math.isfinite, own | others)):
            shared = _shared_bins(own, others, bins)
            yield (x, y), _Counted(p.histogram(shared), q.histogram(shared), [])
            reader.counter.total -= x.size + y.size
        else:
            reader.counter.total += x.size + y.size


class _Patterns(NamedTuple):
    """The bit patterns that a tensor holds, and how often it holds each."""

    dtype: DType
    words: NDArray[np.uint16]
    times: NDArray[np.int64]

    def ends(self) -> set[float]:
        """Gives the least and the greatest value. One of them is not finite if any value is not."""
        values = self._mapped(COPY)
        return {float(values.min()), float(values.max())}

    def histogram(self, bins: Bins) -> list[int]:
        counts = np.bincount(self._mapped(BIN, bins).astype(np.int64), self.times, bins.number + 1)
        return list(map(int, counts))

    def _mapped(self, formula: Formula, given: Given = ()) -> NDArray[np.float64]:
        x, out = as_array(array("H", self.words.tobytes()), self.dtype), zeros("d", len(self.words))
        CpuWorkspace(1).apply(formula, [x], Box.whole(x), as_array(out, F64), given)
        return np.frombuffer(out)


def _are_worth_counting(tensors: Sequence[Tensor], device: Device) -> bool:
    return isinstance(device, Cpu) and all(x.dtype in (BF16, F16) and x.count >= MIN_VALUES for x in tensors)


def _count_patterns(reader: Reader, tensors: Sequence[Tensor]) -> Iterator[_Patterns]:
    tiles = (tile for tensor in tensors for tile in plan.flat(tensor.as_stored()))
    times = np.zeros(WORDS, np.int64)
    for tile, counts in reader.map(lambda device, tile, x: CpuWorkspace(1).count_words(x), tiles):
        times += np.frombuffer(counts, np.uint32)
        if tile.is_last:
            words = np.flatnonzero(times)
            yield _Patterns(tile.tensors[0].dtype, words.astype(np.uint16), times[words])
            times[words] = 0


def _in_two_reads(pairs: Sequence[Pair], bins: int, reader: Reader) -> Iterator[tuple[Pair, _Counted]]:
    """Reads each tensor once for its range, and again for its counts."""
    xs, ys = [x for x, _ in pairs], [y for _, y in pairs]
    measured = {**dict(measure(reader, xs)), **dict(measure(reader, ys))}
    shared = [_shared_bins(_ends(measured[x]), _ends(measured[y]), bins) for x, y in pairs]
    ps, qs = (histograms(reader, dict(zip(side, shared, strict=True))) for side in (xs, ys))
    for x, y in pairs:
        p, q = ps.get(x.name, [0] * (bins + 1)), qs.get(y.name, [0] * (bins + 1))
        yield (x, y), _Counted(p, q, [*_faults(x, measured[x]), *_faults(y, measured[y])])


def _reshaped(x: Tensor, y: Tensor, is_gate: bool) -> Finding:
    problem = f"Its shape is {list(y.shape)}, but {list(x.shape)} in the reference"
    return TENSORS_DIFFER.finding(problem, y.path, y.name, severity="error" if is_gate else "warning", advice=RESHAPED)


def _ends(measured: Measurement) -> set[float]:
    return {end for end in (measured.statistics.min, measured.statistics.max) if end is not None}


def _shared_bins(own: set[float], others: set[float], bins: int) -> Bins:
    """Gives bins over the reference's range, so that an outlier on the other side cannot crowd all into one."""
    ends = own if len(own) > 1 else own | others or {0}
    return bins_between(min(ends), max(ends), bins)


def _faults(tensor: Tensor, measured: Measurement) -> Iterator[Finding]:
    found = measured.statistics
    infinities = [first for first in (measured.first_posinf, measured.first_neginf) if first is not None]
    if measured.first_nan is not None:
        what, index = f"{found.nan:,} NaN", tensor.index(measured.first_nan)
    elif infinities and not why_inf_is_healthy(tensor, found):
        what, index = f"{(found.posinf or 0) + (found.neginf or 0):,} Inf", tensor.index(min(infinities))
    else:
        if not tensor.count:
            yield NO_DISTRIBUTION.finding("It has no values", tensor.path, tensor.name, advice="Save it again.")
        return
    problem = f"{what}, the first at {list(index)}"
    yield NO_DISTRIBUTION.finding(problem, tensor.path, tensor.name, index, advice=SEE_SCAN)
