"""How far the tensors of one checkpoint are from those of another."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from tensorcheck.checkpoints.pair import Pairs, Side, load_side, name_of
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.diff.drifts import drifts_of, kind_of, layer_of, losses, total
from tensorcheck.commands.diff.results import ranked, result_of, shares_inf
from tensorcheck.execution.run import Reader
from tensorcheck.formulas.drift import BOTH_NAN, NO_DRIFT, Drift, finish_drift
from tensorcheck.records import Finding
from tensorcheck.records.comparisons import Allowance, DiffReport, TensorDiff
from tensorcheck.rules import roles
from tensorcheck.rules.comparisons import SHARED_INF, SHARED_NAN, TENSORS_DIFFER, VALUES_DIFFER
from tensorcheck.words import counted, listed


def diff(
    a: Side, b: Side, allowance: Allowance, selection: Selection, renames: Sequence[tuple[str, str]], reader: Reader
) -> DiffReport:
    pairs, tolerance = (
        Pairs(load_side(a), load_side(b), selection, renames, keeps_stored=True),
        (allowance.atol or 0.0, allowance.rtol or 0.0),
    )
    if reader.meter.progress:
        reader.meter.total = sum(x.size + y.size for x, y in (*pairs.comparable, *pairs.decoded))
    drifts = drifts_of(pairs.comparable, lambda *_: tolerance, reader)
    of_decoded = drifts_of(pairs.decoded, lambda *_: tolerance, reader)
    report = report_of(a, b, pairs, drifts, allowance, reader)
    decoded = ranked(result_of(x, y, of_decoded[x.name], allowance) for x, y in pairs.decoded)
    drifts |= of_decoded
    has_codes = any(x.encoding or y.encoding for x, y in pairs.comparable)
    candidates = (*report.tensors, *decoded) if has_codes else decoded
    quantised = [pair for pair in candidates if pair.is_quantised and pair.a.count]
    by_layer, by_kind = (losses(quantised, drifts, key) for key in (layer_of, kind_of))
    findings = report.findings
    if (moved := [pair.a.name for pair in decoded if not pair.allowed]) and all(
        pair.allowed for pair in report.tensors
    ):
        problem = f"The stored tensors are within the bounds, but once decoded {listed(moved)} moved further"
        findings += (VALUES_DIFFER.finding(problem, None),)
    return replace(report, findings=findings, decoded=decoded, by_layer=by_layer, by_kind=by_kind)


def report_of(
    a: Side,
    b: Side,
    pairs: Pairs,
    drifts: dict[str, Drift],
    allowance: Allowance,
    reader: Reader,
    judged_apart: Container[str] = (),
) -> DiffReport:
    alike, reshaped = pairs.comparable, tuple(pairs.reshaped)
    mismatches = reader.verify(chain.from_iterable(alike))
    tensors = [result_of(x, y, drifts[x.name], Allowance() if x.name in judged_apart else allowance) for x, y in alike]
    learned = (drifts[t.a.name] for t in tensors if not t.a.dtype.is_integer and not _is_idle_mask(t))
    _, rel_l2, cosine = finish_drift(total(learned))
    plain = [pair for pair in tensors if pair.a.name not in judged_apart]
    return DiffReport(
        a=name_of(a),
        b=name_of(b),
        allowance=allowance,
        tensors=ranked(tensors),
        rel_l2=rel_l2,
        cosine=cosine,
        reshaped=reshaped,
        only_in_a=pairs.only_in_a,
        only_in_b=pairs.only_in_b,
        prefixes=pairs.prefixes,
        skipped=tuple(pairs.skipped),
        findings=(*pairs.findings, *mismatches, *_findings(plain, pairs, len(reshaped), drifts, allowance)),
        not_checked=tuple(pairs.not_checked),
        npu=reader.npu_report(),
    )


def _is_idle_mask(pair: TensorDiff) -> bool:
    """A mask's fill values would swamp the norm of the weights."""
    return not pair.changed and roles.is_mask(pair.a)


def _findings(
    tensors: Sequence[TensorDiff], pairs: Pairs, reshaped: int, drifts: dict[str, Drift], allowance: Allowance
) -> Iterator[Finding]:
    if moved := sum(not pair.allowed for pair in tensors):
        verb, how = (
            "differs" if moved == 1 else "differ",
            "" if allowance == Allowance() else " by more than is allowed",
        )
        yield VALUES_DIFFER.finding(f"{moved:,} of {counted(len(tensors), 'pair')} {verb}{how}", None)
    counts = {"only in A": len(pairs.only_in_a), "only in B": len(pairs.only_in_b), "reshaped": reshaped}
    if any(counts.values()):
        yield TENSORS_DIFFER.finding(", ".join(f"{count:,} {how}" for how, count in counts.items() if count), None)
    marked = [(x, marks) for x, _ in pairs.readable if (marks := drifts.get(x.name, NO_DRIFT).counts.marks)]
    if names := [x.name for x, marks in marked if marks & BOTH_NAN]:
        yield SHARED_NAN.finding(f"Both sides have NaN in {listed(names)}", None)
    if names := [x.name for x, marks in marked if shares_inf(x, marks)]:
        yield SHARED_INF.finding(f"Both sides have Inf in {listed(names)}", None)
