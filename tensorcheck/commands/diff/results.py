"""Judges the drift of each pair of tensors, and ranks the pairs."""

import math
from collections.abc import Iterable
from operator import attrgetter

from tensorcheck.commands.diff.drifts import reals_in
from tensorcheck.formulas.drift import BOTH_NAN, BOTH_NEGINF, BOTH_POSINF, Drift, finish_drift
from tensorcheck.records.comparisons import Allowance, TensorDiff
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.finiteness import may_hold_inf


def result_of(a: Tensor, b: Tensor, drift: Drift, allowance: Allowance) -> TensorDiff:
    changed, beyond, marks, _ = drift.counts
    max_abs, rel_l2, cosine = finish_drift(drift)
    bounds_values = allowance.max_rel_l2 is None or (allowance.rtol, allowance.atol) != (None, None)
    is_near = allowance.max_rel_l2 is None or rel_l2 <= allowance.max_rel_l2
    return TensorDiff(
        a=a,
        b=b,
        changed=changed,
        beyond=beyond,
        max_abs=max_abs,
        index=a.index(drift.place // reals_in(a)) if changed else None,
        rel_l2=rel_l2,
        cosine=cosine,
        allowed=is_near and not (bounds_values and beyond),
        is_damaged_alike=marks != 0 and (bool(marks & BOTH_NAN) or shares_inf(a, marks)),
    )


def shares_inf(tensor: Tensor, marks: int) -> bool:
    signs = bool(marks & BOTH_POSINF), bool(marks & BOTH_NEGINF)
    return any(signs) and not may_hold_inf(tensor, *signs)


def ranked(pairs: Iterable[TensorDiff]) -> tuple[TensorDiff, ...]:
    """Those that are not allowed come first. Then come those whose distance is NaN, is largest, or has most changes.

    A stable sort for each key, from the last to the first, is several times as fast as one sort by tuples.
    """
    by_changes = sorted(pairs, key=attrgetter("changed"), reverse=True)
    undefined = [pair for pair in by_changes if math.isnan(pair.rel_l2)]
    defined = [pair for pair in by_changes if not math.isnan(pair.rel_l2)]
    by_distance = undefined + sorted(defined, key=attrgetter("rel_l2"), reverse=True)
    return tuple(sorted(by_distance, key=attrgetter("allowed")))
