"""Judges the drift of each pair of tensors, and makes the report."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter

from tensorcheck.checkpoints.pair import Pair, Pairs, Side, name_of
from tensorcheck.commands.diff.drifts import errors_by_kind, errors_by_layer, reals_in, total
from tensorcheck.execution.run import Reader
from tensorcheck.formulas.drift import BOTH_NAN, BOTH_NEGINF, BOTH_POSINF, NO_DRIFT, UNLIKE, Drift, finish_drift
from tensorcheck.records import Finding, TensorReport
from tensorcheck.records.comparisons import Allowance, DiffReport, TensorDiff
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import masks, roles
from tensorcheck.rules.comparisons import (
    ONE_IS_DAMAGED,
    OVER_THE_BOUND,
    SHARED_INF,
    SHARED_NAN,
    TENSORS_DIFFER,
    VALUES_DIFFER,
)
from tensorcheck.rules.finiteness import why_inf_is_healthy
from tensorcheck.rules.structure import crc_findings
from tensorcheck.words import counted, listed

BOTH_INF = BOTH_POSINF | BOTH_NEGINF


def report_of(
    a: Side,
    b: Side,
    pairs: Pairs,
    drifts: dict[str, Drift],
    allowance: Allowance,
    reader: Reader,
    judged_apart: Container[str] = (),
    of_decoded: Mapping[str, Drift] = {},
) -> DiffReport:
    """Makes the report from the drifts of the pairs that are `comparable`, and of those that are `decoded`.

    The caller gives the findings of the tensors that are `judged_apart`.
    """
    alike, reshaped = pairs.comparable, tuple(pairs.reshaped)
    mismatches = crc_findings(reader.verify(chain.from_iterable(alike)))
    drifts = drifts | _without_healthy_inf(alike, drifts, reader)
    tensors = [_result_of(x, y, drifts[x.name], Allowance() if x.name in judged_apart else allowance) for x, y in alike]
    masks_and_tables = _unchanged_masks([pair.a for pair in tensors if not pair.changed], drifts, reader)
    learned = [pair for pair in tensors if not pair.a.dtype.is_integer and pair.a not in masks_and_tables]
    _, rel_l2, cosine = finish_drift(total(drifts[pair.a.name] for pair in learned))
    plain = [pair for pair in tensors if pair.a.name not in judged_apart]
    decoded = _ranked(_result_of(x, y, of_decoded[x.name], allowance) for x, y in pairs.decoded)
    has_codes = any(x.encoding or y.encoding for x, y in alike)  # which spares a million plain pairs a closer look
    quantised = [pair for pair in chain(tensors if has_codes else (), decoded) if pair.is_quantised]
    if quantised:
        of_weights = {**drifts, **of_decoded}
        by_layer, by_kind = errors_by_layer(quantised, of_weights), errors_by_kind(quantised, of_weights)
    else:
        by_layer, by_kind = errors_by_layer(learned, drifts) if rel_l2 else (), ()
    findings = [*pairs.findings, *mismatches, *_findings(plain, pairs, len(reshaped), drifts, allowance)]
    moved = [pair.name for pair in decoded if not pair.allowed]
    if moved and all(pair.allowed for pair in tensors):
        problem = f"The stored tensors are within the bounds, but once decoded {listed(moved)} moved further"
        findings.append(VALUES_DIFFER.finding(problem, None, advice=OVER_THE_BOUND))
    return DiffReport(
        a=name_of(a),
        b=name_of(b),
        allowance=allowance,
        tensors=_ranked(tensors),
        rel_l2=rel_l2 if learned else None,
        cosine=cosine,
        decoded=decoded,
        by_layer=by_layer,
        by_kind=by_kind,
        reshaped=reshaped,
        only_in_a=pairs.only_in_a,
        only_in_b=pairs.only_in_b,
        prefixes=pairs.prefixes,
        skipped=tuple(pairs.skipped),
        findings=tuple(findings),
        not_checked=tuple(pairs.not_checked),
        npu=reader.npu_report(),
    )


def _without_healthy_inf(pairs: Sequence[Pair], drifts: dict[str, Drift], reader: Reader) -> dict[str, Drift]:
    """Gives the drifts of the tensors that may hold the Inf that both sides have, without the marks for it."""
    unmarked = {}
    for tensor, _ in pairs:
        drift = drifts[tensor.name]
        if drift.counts.marks & BOTH_INF and why_inf_is_healthy(tensor, measured(tensor, reader)):
            unmarked[tensor.name] = drift._replace(counts=drift.counts._replace(marks=drift.counts.marks & ~BOTH_INF))
    return unmarked


def _unchanged_masks(unchanged: Sequence[Tensor], drifts: dict[str, Drift], reader: Reader) -> set[Tensor]:
    """Gives the masks that have not changed, whose values would swamp the norm of the weights."""
    large = [tensor for tensor in unchanged if _norm(drifts[tensor.name]) >= masks.SMALLEST_FILL]
    named = (unchanged[place] for place in roles.places_of_named_masks(unchanged))
    suspects = (tensor for tensor in {*large, *named} if not tensor.dtype.is_integer and masks.may_be_a_mask(tensor))
    found = {tensor for tensor in suspects if masks.looks_like_a_mask(tensor, measured(tensor, reader))}
    return found.union(filter(roles.is_rope_table, large))


def measured(tensor: Tensor, reader: Reader) -> TensorReport:
    """Reads a tensor again for its statistics."""
    from tensorcheck.execution.reread import statistics_of  # which few comparisons need

    return statistics_of(tensor, reader)


def _norm(drift: Drift) -> float:
    return math.sqrt(drift.products.aa) * drift.units.a


def _findings(
    tensors: Sequence[TensorDiff], pairs: Pairs, reshaped: int, drifts: dict[str, Drift], allowance: Allowance
) -> Iterator[Finding]:
    if moved := sum(not pair.allowed for pair in tensors):
        verb = "differs" if moved == 1 else "differ"
        how, advice = ("", None) if allowance == Allowance() else (" by more than is allowed", OVER_THE_BOUND)
        if any(not pair.allowed and drifts[pair.name].counts.marks & UNLIKE for pair in tensors):
            advice = ONE_IS_DAMAGED
        yield VALUES_DIFFER.finding(f"{moved:,} of {counted(len(tensors), 'pair')} {verb}{how}", None, advice=advice)
    counts = {"only in A": len(pairs.only_in_a), "only in B": len(pairs.only_in_b), "reshaped": reshaped}
    if any(counts.values()):
        yield TENSORS_DIFFER.finding(", ".join(f"{count:,} {how}" for how, count in counts.items() if count), None)
    marked = [(x, marks) for x, _ in pairs.readable if (marks := drifts.get(x.name, NO_DRIFT).counts.marks)]
    if names := [x.name for x, marks in marked if marks & BOTH_NAN]:
        yield SHARED_NAN.finding(f"Both sides have NaN in {listed(names)}", None)
    if names := [x.name for x, marks in marked if marks & BOTH_INF]:
        yield SHARED_INF.finding(f"Both sides have Inf in {listed(names)}", None)


def _result_of(a: Tensor, b: Tensor, drift: Drift, allowance: Allowance) -> TensorDiff:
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
        is_damaged_alike=bool(marks & (BOTH_NAN | BOTH_INF)),
    )


def _ranked(pairs: Iterable[TensorDiff]) -> tuple[TensorDiff, ...]:
    """Sorts the worst first: those that are not allowed, then by distance with NaN on top, then by changes.

    A stable sort for each key, from the last to the first, is several times as fast as one sort by tuples.
    """
    by_changes = sorted(pairs, key=attrgetter("changed"), reverse=True)
    undefined = [pair for pair in by_changes if math.isnan(pair.rel_l2)]
    defined = [pair for pair in by_changes if not math.isnan(pair.rel_l2)]
    by_distance = undefined + sorted(defined, key=attrgetter("rel_l2"), reverse=True)
    return tuple(sorted(by_distance, key=attrgetter("allowed")))
