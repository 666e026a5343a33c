"""How far the tensors of one checkpoint are from those of another."""

from collections.abc import Sequence
from dataclasses import replace

from tensorcheck.checkpoints.combine import Combined
from tensorcheck.checkpoints.pair import Pairs, Side, load_side
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.diff.documents import with_documents_compared
from tensorcheck.commands.diff.drifts import drifts_of, errors_by_kind, errors_by_layer
from tensorcheck.commands.diff.results import ranked, report_of, result_of
from tensorcheck.devices.workspace import Tolerance
from tensorcheck.encodings.views import DerivedTensor
from tensorcheck.execution.run import Reader
from tensorcheck.records.comparisons import Allowance, DiffReport, Renames
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.comparisons import OVER_THE_BOUND, VALUES_DIFFER
from tensorcheck.words import listed


def diff(
    a: Side,
    b: Side,
    allowance: Allowance,
    selection: Selection,
    renames: Renames,
    adapter: str | None,
    ignore: Sequence[str],
    reader: Reader,
) -> DiffReport:
    """Compares B with A, or with what A would be if the adapter were merged into it."""
    policy = None
    if ignore:
        from tensorcheck.commands.policy_file import for_comparisons  # which imports every rule

        policy = for_comparisons(ignore)
    x, y = load_side(a), load_side(b)
    if adapter is None:
        report = _compare_values(x, y, allowance, selection, renames, reader)
    else:
        from tensorcheck.commands.diff.merge import check_merge  # which imports NumPy

        report = check_merge(x, y, adapter, allowance, selection, renames, reader)
    report = with_documents_compared(report, x, y, selection, reader)
    findings, suppressed = policy.judge(report.findings) if policy else (report.findings, ())
    return replace(report, findings=findings, suppressed=suppressed)


def _compare_values(
    a: Combined, b: Combined, allowance: Allowance, selection: Selection, renames: Renames, reader: Reader
) -> DiffReport:
    pairs = Pairs(a, b, selection, renames, keeps_stored=True)

    def tolerance(x: Tensor, y: Tensor) -> Tolerance:
        own = sum(tensor.derived.error for tensor in (x, y) if isinstance(tensor, DerivedTensor))
        return allowance.atol or 0.0, (allowance.rtol or 0.0) + own

    if reader.meter.progress:
        reader.meter.total = sum(x.size + y.size for x, y in (*pairs.comparable, *pairs.decoded))
    drifts, of_decoded = drifts_of(pairs.comparable, tolerance, reader), drifts_of(pairs.decoded, tolerance, reader)
    report = report_of(a, b, pairs, drifts, allowance, reader)
    decoded = ranked(result_of(x, y, of_decoded[x.name], allowance) for x, y in pairs.decoded)
    drifts |= of_decoded
    has_codes = any(x.encoding or y.encoding for x, y in pairs.comparable)
    candidates = (*report.tensors, *decoded) if has_codes else decoded
    quantised = [pair for pair in candidates if pair.is_quantised]
    by_layer, by_kind = errors_by_layer(quantised, drifts) or report.by_layer, errors_by_kind(quantised, drifts)
    findings = report.findings
    moved = [pair.name for pair in decoded if not pair.allowed]
    if moved and all(pair.allowed for pair in report.tensors):
        problem = f"The stored tensors are within the bounds, but once decoded {listed(moved)} moved further"
        findings += (VALUES_DIFFER.finding(problem, None, advice=OVER_THE_BOUND),)
    return replace(report, findings=findings, decoded=decoded, by_layer=by_layer, by_kind=by_kind)
