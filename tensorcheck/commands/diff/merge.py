"""Checks a merged model against its base plus its adapter's change."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorcheck.checkpoints.combine import Combined
from tensorcheck.checkpoints.pair import Pairs
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.diff.adapter import Adapter, LoraFactors
from tensorcheck.commands.diff.drifts import drift_of, drifts_of, total
from tensorcheck.commands.diff.results import report_of
from tensorcheck.devices.base import Device
from tensorcheck.devices.workspace import Box, Tolerance
from tensorcheck.dtypes import ARITHMETIC, F32
from tensorcheck.errors import TensorcheckError
from tensorcheck.execution import plan
from tensorcheck.execution.plan import Tile
from tensorcheck.execution.run import Reader
from tensorcheck.formulas import COPY
from tensorcheck.formulas.drift import Drift
from tensorcheck.records import Finding
from tensorcheck.records.comparisons import Allowance, DiffReport, Merge, Renames
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.comparisons import MERGE_LOST, WRONG_MERGE
from tensorcheck.rules.structure import crc_findings
from tensorcheck.storage.arrays import Array
from tensorcheck.storage.urls import public
from tensorcheck.words import counted, listed, percent

OWN_ROUNDING = 2.0**-21  # of the float32 sums here
MAX_LOST = 0.5
PROBLEMS = {"not merged": "still those of the base", "merged twice": "the base plus twice the adapter's change"}

Floats = NDArray[np.float32]


class _MergeSums(NamedTuple):
    """How a merged weight, or a tile of it, differs: its drift from an exact merge, and sums of squares."""

    drift: Drift
    change: float
    moved: float
    error: float
    beyond_twice: int  # values that a double merge would not explain


def check_merge(
    a: Combined,
    b: Combined,
    adapter_path: str,
    allowance: Allowance,
    selection: Selection,
    renames: Renames,
    reader: Reader,
) -> DiffReport:
    adapter = Adapter(adapter_path, a.tensors)
    additions = {name: tensor for name, tensor in adapter.additions.items() if name in b.tensors}
    saved_whole = {name: replace(tensor, name=name) for name, tensor in (adapter.replacements | additions).items()}
    a = replace(a, tensors={**a.tensors, **saved_whole})
    pairs = Pairs(a, b, selection, renames)
    targets = [pair for pair in pairs.comparable if pair[0].name in adapter.changes]
    if coded := [y.name for _, y in targets if y.type_name not in (d.name for d in ARITHMETIC)]:
        raise TensorcheckError(f"cannot check a merge that was then quantised, as {listed(coded)} was")

    def tolerance(x: Tensor, y: Tensor) -> Tolerance:
        cast = x.type_name != y.type_name and y.dtype in ARITHMETIC
        return (allowance.atol or 0.0) + cast * y.dtype.smallest, (allowance.rtol or 0.0) + cast * _rounding(x, y)

    reader.meter.total = sum(x.size + y.size for x, y in pairs.comparable)
    drifts = drifts_of([pair for pair in pairs.comparable if pair[0].name not in adapter.changes], tolerance, reader)
    sums = {x.name: _sums(x, y, adapter.changes[x.name], reader) for x, y in targets}
    drifts |= {name: own.drift for name, own in sums.items()}
    report = report_of(a, b, pairs, drifts, allowance, reader, sums)
    merges = sorted((_judged(name, own) for name, own in sums.items()), key=lambda m: (m.outcome == "merged", -m.lost))
    lost = _share(sum(own.error for own in sums.values()), sum(own.change for own in sums.values())) if sums else None
    damage = crc_findings(reader.verify(tensor for name in sums for tensor in adapter.changes[name][:2]))
    findings = (*report.findings, *damage, *_findings(merges, lost))
    return replace(report, adapter=public(adapter_path), merges=tuple(merges), lost=lost, findings=findings)


def _rounding(*tensors: Tensor) -> float:
    """The largest relative error of one rounding to the narrowest of their dtypes."""
    return max(OWN_ROUNDING, *(2.0 ** -(t.dtype.mantissa + 1) for t in tensors if t.dtype in ARITHMETIC), 0)


def _sums(base: Tensor, merged: Tensor, change: LoraFactors, reader: Reader) -> _MergeSums:
    rank, rows = change.a.shape[0], base.shape[0]
    a, b = _whole(change.a, reader).reshape(rank, -1), _whole(change.b, reader).reshape(-1, rank) * change.scale
    left, right = (a.T, b.T) if change.is_transposed else (b, a)
    magnitudes = _whole(change.magnitudes, reader) if change.magnitudes else None
    # The change is rounded up to three times before it is added, and so is a base of another dtype or DoRA's factor.
    of_change, of_sum = 4 * _rounding(base, merged, change.a, change.b), _rounding(base, merged) + OWN_ROUNDING
    of_sum *= 6 if change.magnitudes else 1 if base.type_name == merged.type_name else 2

    def work(device: Device, tile: Tile, x: Array, y: Array) -> _MergeSums:
        top, column = divmod(tile.first, tile.frame.length)
        before, after = (_floats(device, side).reshape(tile.box.outer, -1) for side in (x, y))
        with np.errstate(all="ignore"):
            step = left[top : top + len(before)] @ right[:, column : column + tile.box.length]
            if magnitudes is not None:
                norms = np.linalg.norm(before + step, axis=1)
                step = (before + step) * (magnitudes[top : top + len(before)] / norms)[:, None] - before
            exact, atol = before + step, of_change * float(max(step.max(), -step.min())) + merged.dtype.smallest
            drift = drift_of(device, tile, (_array(exact), y), (atol, of_sum))
            twice = drift
            if drift.counts.beyond:
                twice = drift_of(device, tile, (_array(exact + step), y), (3 * atol, 3 * of_sum))
            squares = (float(np.vdot(gap, gap)) for gap in (step, after - before, after - exact))
        return _MergeSums(drift, next(squares), next(squares), next(squares), twice.counts.beyond)

    sides = reader.in_row_order(base, merged)
    tiles = plan.cut(sides, Box(rows, base.count // rows, 1), min(plan.room(sides), plan.TILE_BYTES // 8))
    drifts, *columns = zip(*(sums for _, sums in reader.map(work, tiles)), strict=True)
    return _MergeSums(total(drifts), *map(sum, columns))


def _whole(tensor: Tensor, reader: Reader) -> Floats:
    parts = reader.map(lambda device, tile, x: _floats(device, x), plan.flat(tensor))
    return np.concatenate([part for _, part in parts])


def _floats(device: Device, x: Array) -> Floats:
    out, workspace = np.empty(x.count, np.float32), device.workspace(1)
    with workspace:
        workspace.apply(COPY, [x], Box.whole(x), _array(out))
    return out


def _array(values: NDArray[Any]) -> Array:
    return Array(values.ctypes.data, F32, (values.size,), (values.itemsize,), None, values)


def _share(squares: float, of_squares: float) -> float:
    return math.sqrt(squares / of_squares) if of_squares else math.inf if squares else 0.0


def _judged(name: str, sums: _MergeSums) -> Merge:
    factor = (sums.moved + sums.change - sums.error) / (2 * sums.change) if sums.change else 1.0
    merge = Merge(name, "merged", factor, _share(sums.error, sums.change))
    if not sums.drift.counts.beyond:
        return merge
    return merge._replace(outcome="not merged" if not sums.moved else "wrong" if sums.beyond_twice else "merged twice")


def _findings(merges: Sequence[Merge], lost: float | None) -> Iterator[Finding]:
    for outcome in "not merged", "merged twice", "wrong":
        if found := [merge for merge in merges if merge.outcome == outcome]:
            factor = sorted(merge.factor for merge in found)[len(found) // 2]
            how = PROBLEMS.get(outcome, f"not the base plus the adapter's change; they moved by {factor:.3g} times it")
            problem = f"The values of {len(found):,} of {counted(len(merges), 'target')} are {how}"
            yield WRONG_MERGE.finding(f"{problem}: {listed([merge.name for merge in found])}", None)
    if lost is not None and lost > MAX_LOST and all(merge.outcome == "merged" for merge in merges):
        yield MERGE_LOST.finding(f"The rounding error is {percent(lost)} of the adapter's change", None)
