"""Checks a merged model against its base plus its adapter's change."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorcheck.checkpoints.combine import Combined
from tensorcheck.checkpoints.pair import Pair, Pairs
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.diff.adapter import Adapter, NotUnderstoodError
from tensorcheck.commands.diff.changes import Change, Floats, LowRank, Read, TrainedRows, tensors_of
from tensorcheck.commands.diff.drifts import drift_of, drifts_of, total
from tensorcheck.commands.diff.results import report_of
from tensorcheck.devices.base import Device
from tensorcheck.devices.workspace import Box, Tolerance
from tensorcheck.dtypes import ARITHMETIC, F32
from tensorcheck.encodings.views import DerivedTensor, slab
from tensorcheck.errors import TensorcheckError
from tensorcheck.execution import plan
from tensorcheck.execution.plan import Tile
from tensorcheck.execution.run import Reader
from tensorcheck.formulas import COPY
from tensorcheck.formulas.drift import Drift
from tensorcheck.records import Finding, NotChecked
from tensorcheck.records.comparisons import Allowance, DiffReport, Merge, Renames
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.comparisons import MERGE_LOST, WRONG_MERGE
from tensorcheck.rules.structure import crc_findings
from tensorcheck.storage.arrays import Array
from tensorcheck.storage.urls import public
from tensorcheck.words import counted, listed, percent

OWN_ROUNDING = 2.0**-21  # of the float32 sums here
MAX_LOST = 0.5
MAX_ASKEW = 0.1  # the share of a weight's movement that may lie off the adapter's change, if only the strength is wrong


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
    """Compares B with A plus the adapter. What the adapter leaves alone may differ only by a cast."""
    read = lru_cache(4)(partial(_read_whole, reader))
    try:
        adapter = Adapter(adapter_path, a.tensors, b.tensors, read)
        a, (b, added) = a.but(tensors=adapter.start), _without_added_tokens(adapter.start, b)
        pairs = Pairs(a, b, selection, renames)
        targets = _targets(adapter, pairs)
    except NotUnderstoodError as error:
        reason = f"the merge cannot be checked, because of {error}"
        gap = NotChecked(path=public(adapter_path), reason=reason, blocking=True)
        a, b = (side.but(tensors={}, not_checked=(*side.not_checked, gap)) for side in (a, b))
        return replace(report_of(a, b, Pairs(a, b, Selection(), ()), {}, allowance, reader), adapter=gap.path)

    def tolerance(x: Tensor, y: Tensor) -> Tolerance:
        cast = x.type_name != y.type_name and y.dtype in ARITHMETIC
        return (allowance.atol or 0.0) + cast * y.dtype.smallest, (allowance.rtol or 0.0) + cast * _rounding(x, y)

    reader.counter.total = sum(x.size + y.size for x, y in pairs.comparable)
    drifts = drifts_of([pair for pair in pairs.comparable if pair[0].name not in adapter.changes], tolerance, reader)
    sums = {
        x.name: _total(_sums(*part, read, reader) for part in _parts(x, y, added.get(x.name), adapter.changes[x.name]))
        for x, y in targets
    }
    drifts |= {name: own.drift for name, own in sums.items()}
    report = report_of(a, b, pairs, drifts, allowance, reader, sums)
    merges = sorted((_judge(name, own) for name, own in sums.items()), key=lambda m: (m.outcome == "merged", -m.lost))
    lost = _share(sum(own.error for own in sums.values()), sum(own.change for own in sums.values())) if sums else None
    damage = crc_findings(reader.verify(adapter.side.tensors.values()))
    return replace(
        report,
        adapter=public(adapter_path),
        merges=tuple(merges),
        lost=lost,
        findings=(*report.findings, *damage, *_findings(merges, lost)),
        not_checked=(*report.not_checked, *_gaps(adapter, added)),
    )


def _without_added_tokens(start: Mapping[str, Tensor], merged: Combined) -> tuple[Combined, dict[str, Tensor]]:
    """Cuts off the rows for which neither the base nor the adapter has a start, and gives those too."""
    kept, added = dict(merged.tensors), {}
    for table in roles.token_tables(list(kept.values())):
        before = start.get(table.name)
        if before and before.shape[1:] == table.shape[1:] and before.count < table.count and table.is_dense:
            rest = table.shape[0] - before.shape[0], *table.shape[1:]
            kept[table.name] = slab(table, table.name, 0, before.shape)
            added[table.name] = slab(table, table.name, before.count, rest)
    return merged.but(tensors=kept), added


def _targets(adapter: Adapter, pairs: Pairs) -> list[Pair]:
    for x, y in pairs.comparable:
        if any(isinstance(side, DerivedTensor) and side.derived.origin.name in adapter.changes for side in (x, y)):
            raise NotUnderstoodError(f"{x.name}, which was rearranged on one side")
    targets = [pair for pair in pairs.comparable if pair[0].name in adapter.changes]
    if coded := [y.name for _, y in targets if y.type_name not in (d.name for d in ARITHMETIC)]:
        raise TensorcheckError(f"cannot check a merge that was then quantised, as {listed(coded)} was")
    return targets


def _gaps(adapter: Adapter, added: Mapping[str, Tensor]) -> Iterator[NotChecked]:
    for name, rows in added.items():
        reason = f"{counted(rows.shape[0], 'added row')} of {name}, but for those that the adapter has trained whole"
        yield NotChecked(path=rows.path, reason=reason, blocking=False)
    if adapter.elsewhere:
        reason = f"{counted(len(adapter.elsewhere), 'target')} in a text encoder, which the base does not have"
        yield NotChecked(path=adapter.side.path, reason=reason, blocking=False)


def _parts(
    base: Tensor, merged: Tensor, added: Tensor | None, changes: list[Change]
) -> Iterator[tuple[Tensor, Tensor, list[Change], int]]:
    """Gives matrices of both sides, each with its changes and the number of its first row."""
    of_experts = [change for change in changes if isinstance(change, LowRank) and change.experts > 1]
    if of_experts and len(base.shape) == 3:
        for change in of_experts:
            start = change.expert * base.count // change.experts
            before, after = (slab(side, base.name, start, base.shape[1:]) for side in (base, merged))
            yield before, after, [change], 0
    else:
        yield base, merged, changes, 0
    trained: list[Change] = [change for change in changes if isinstance(change, TrainedRows)]
    if added and trained:
        yield added, added, trained, base.shape[0]


def _rounding(*tensors: Tensor) -> float:
    """The largest relative error of one rounding to the narrowest of their dtypes."""
    return max(OWN_ROUNDING, *(2.0 ** -(t.dtype.mantissa + 1) for t in tensors if t.dtype in ARITHMETIC), 0)


def _sums(
    base: Tensor, merged: Tensor, changes: list[Change], first_row: int, read: Read, reader: Reader
) -> _MergeSums:
    steps, rows = [change.step(read) for change in changes], base.shape[0]
    # A change is rounded up to three times before it is added, and so is a base of another dtype or DoRA's factor.
    of_change = 4 * _rounding(base, merged, *(tensor for change in changes for tensor in tensors_of(change)))
    is_dora = any(isinstance(change, LowRank) and change.magnitudes for change in changes)
    roundings = 6 if is_dora else len(changes) + (base.type_name != merged.type_name)
    of_sum = roundings * (_rounding(base, merged) + OWN_ROUNDING)

    def work(device: Device, tile: Tile, x: Array, y: Array) -> _MergeSums:
        top, column = divmod(tile.first, tile.frame.length)
        before, after = (_floats(device, side).reshape(tile.box.outer, -1) for side in (x, y))
        place = slice(first_row + top, first_row + top + len(before)), slice(column, column + tile.box.length)
        with np.errstate(all="ignore"):
            step = steps[0](before, *place)
            for further in steps[1:]:
                step = step + further(before + step, *place)
            exact, atol = before + step, of_change * float(max(step.max(), -step.min())) + merged.dtype.smallest
            drift = drift_of(device, tile, (_array(exact), y), (atol, of_sum))
            twice, moved = drift, after - before
            if drift.counts.beyond:
                twice = drift_of(device, tile, (_array(exact + step), y), (3 * atol, 3 * of_sum))
            change, movement, error = (float(np.vdot(gap, gap)) for gap in (step, moved, moved - step))
        return _MergeSums(drift, change, movement, error, twice.counts.beyond)

    sides = reader.in_row_order(base, merged)
    tiles = plan.cut(sides, Box(rows, base.count // rows, 1), min(plan.room(sides), plan.TILE_BYTES // 8))
    return _total(sums for _, sums in reader.map(work, tiles))


def _total(parts: Iterable[_MergeSums]) -> _MergeSums:
    drifts, *columns = zip(*parts, strict=True)
    return _MergeSums(total(drifts), *map(sum, columns))


def _read_whole(reader: Reader, tensor: Tensor) -> Floats:
    parts = reader.map(lambda device, tile, x: _floats(device, x), plan.flat(tensor))
    return np.concatenate([part for _, part in parts]).reshape(tensor.shape)


def _floats(device: Device, x: Array) -> Floats:
    out, workspace = np.empty(x.count, np.float32), device.workspace(1)
    with workspace:
        workspace.apply(COPY, [x], Box.whole(x), _array(out))
    return out


def _array(values: NDArray[Any]) -> Array:
    return Array(values.ctypes.data, F32, (values.size,), (values.itemsize,), None, values)


def _share(squares: float, of_squares: float) -> float:
    """Divides two norms, given their squares."""
    return math.sqrt(squares / of_squares) if of_squares else math.inf if squares else 0.0


def _judge(name: str, sums: _MergeSums) -> Merge:
    # The movement's projection on the change, by |m - c|² = |m|² + |c|² - 2 m·c.
    factor = (sums.moved + sums.change - sums.error) / (2 * sums.change) if sums.change else 1.0
    is_along = sums.moved - factor**2 * sums.change <= MAX_ASKEW * sums.moved
    merge = Merge(name, "merged", factor, _share(sums.error, sums.change), is_along)
    if not sums.drift.counts.beyond:
        return merge
    return merge._replace(outcome="not merged" if not sums.moved else "wrong" if sums.beyond_twice else "merged twice")


def _findings(merges: Sequence[Merge], lost: float | None) -> Iterator[Finding]:
    by_problem = defaultdict(list)
    strengths = [merge.factor for merge in merges if merge.outcome == "wrong" and merge.is_along]
    problems = {
        "not merged": "still as in the base",
        "merged twice": "merged twice",
        "wrong": "not the base plus the adapter's change, at any strength",
    }
    for merge in merges:
        if merge.outcome == "wrong" and merge.is_along and abs(merge.factor - 1) > 0.005:
            by_problem[f"merged at {median(strengths):.3g} times the adapter's strength"].append(merge.name)
        elif merge.outcome != "merged":
            by_problem[problems[merge.outcome]].append(merge.name)
    for problem, names in by_problem.items():
        count = f"{len(names):,} of {counted(len(merges), 'target')} {'is' if len(names) == 1 else 'are'}"
        yield WRONG_MERGE.finding(f"{count} {problem}: {listed(names)}", None)
    if lost is not None and lost > MAX_LOST and not by_problem:
        size = "larger than" if lost > 1 else f"{percent(lost)} of"
        yield MERGE_LOST.finding(f"The rounding error is {size} the adapter's change", None)
