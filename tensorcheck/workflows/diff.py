"""How far the tensors of one checkpoint are from those of another."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from tensorcheck.devices.runtime.layout import Layout
from tensorcheck.dtypes import C64, F32
from tensorcheck.formulas.drift import NO_DRIFT, Drift, finish_drift, merge_drifts
from tensorcheck.records import Finding, Tensor
from tensorcheck.records.comparisons import Allowance, DiffReport, TensorDiff
from tensorcheck.rules import roles
from tensorcheck.rules.comparisons import SHARED_NAN, TENSORS_DIFFER, VALUES_DIFFER
from tensorcheck.words import counted, listed
from tensorcheck.workflows import weights
from tensorcheck.workflows.pairs import Pairs
from tensorcheck.workflows.reading import Reader, flat, size_of
from tensorcheck.workflows.selection import Selection
from tensorcheck.workflows.weights import Entry

DRIFT = Layout(NO_DRIFT)


def diff(
    a: str, b: str, allowance: Allowance, selection: Selection, renames: Sequence[tuple[str, str]], reader: Reader
) -> DiffReport:
    pairs = Pairs(weights.load(a), weights.load(b), selection, renames)
    alike = [(x, y) for x, y in pairs.readable if _is_comparable(x.tensor, y.tensor)]
    reshaped = tuple((x.tensor, y.tensor) for x, y in pairs.readable if not _is_comparable(x.tensor, y.tensor))
    reader.total = size_of(alike)
    drifts = {x.tensor.name: NO_DRIFT for x, _ in alike}
    compare = reader.comparer("drift", DRIFT.size, (allowance.atol or 0.0, allowance.rtol or 0.0))
    for tile, record in reader.tiles((tuple(map(_as_real, pair)) for pair in alike), flat, compare):
        (part,) = DRIFT.unpack(record)
        part = part._replace(place=tile.position + part.place)
        drifts[tile.tensor.name] = merge_drifts(drifts[tile.tensor.name], part)
    tensors = sorted((_result(x.tensor, y.tensor, drifts[x.tensor.name], allowance) for x, y in alike), key=_rank)
    learned = (drifts[t.a.name] for t in tensors if not t.a.dtype.is_integer and not _is_idle_mask(t))
    _, rel_l2, cosine = finish_drift(reduce(merge_drifts, learned, NO_DRIFT))
    return DiffReport(
        a=a,
        b=b,
        allowance=allowance,
        tensors=tuple(tensors),
        rel_l2=rel_l2,
        cosine=cosine,
        reshaped=reshaped,
        only_in_a=pairs.only_in_a,
        only_in_b=pairs.only_in_b,
        prefixes=pairs.prefixes,
        findings=(*pairs.findings, *_findings(tensors, pairs, len(reshaped), drifts, allowance)),
        not_checked=tuple(pairs.not_checked),
        npu=reader.device.npu_report(),
    )


def _is_comparable(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (a.dtype is C64) == (b.dtype is C64)


def _is_idle_mask(pair: TensorDiff) -> bool:
    """Its fill values would swamp the norm of the weights."""
    return not pair.changed and roles.is_mask(pair.a)


def _as_real(entry: Entry) -> Entry:
    member, tensor = entry
    return Entry(member, replace(tensor, dtype=F32, shape=(*tensor.shape, 2))) if tensor.dtype is C64 else entry


def _result(a: Tensor, b: Tensor, drift: Drift, allowance: Allowance) -> TensorDiff:
    (changed, beyond, *_), (max_abs, rel_l2, cosine) = drift.counts, finish_drift(drift)
    bounds_values = allowance.max_rel_l2 is None or (allowance.rtol, allowance.atol) != (None, None)
    is_near = allowance.max_rel_l2 is None or (rel_l2 <= allowance.max_rel_l2 and math.isfinite(max_abs))
    return TensorDiff(
        a=a,
        b=b,
        changed=changed,
        beyond=beyond,
        max_abs=max_abs,
        index=a.index(drift.place // (2 if a.dtype is C64 else 1)) if changed else None,
        rel_l2=rel_l2,
        cosine=cosine,
        allowed=is_near and not (bounds_values and beyond),
    )


def _rank(pair: TensorDiff) -> tuple[bool, bool, float, int]:
    return pair.allowed, not math.isnan(pair.rel_l2), 0 if math.isnan(pair.rel_l2) else -pair.rel_l2, -pair.changed


def _findings(
    tensors: Sequence[TensorDiff], pairs: Pairs, reshaped: int, drifts: dict[str, Drift], allowance: Allowance
) -> Iterator[Finding]:
    if moved := sum(not pair.allowed for pair in tensors):
        how = " by more than is allowed" * (allowance != Allowance())
        yield VALUES_DIFFER.finding(
            f"{moved:,} of {counted(len(tensors), 'pair')} differ{'s' * (moved == 1)}{how}", None
        )
    counts = {"only in A": len(pairs.only_in_a), "only in B": len(pairs.only_in_b), "reshaped": reshaped}
    if any(counts.values()):
        yield TENSORS_DIFFER.finding(", ".join(f"{count:,} {how}" for how, count in counts.items() if count), None)
    if damaged := [name for name, drift in drifts.items() if drift.counts.alike]:
        yield SHARED_NAN.finding(f"Both sides have NaN in {listed(damaged)}", None)
