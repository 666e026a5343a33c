"""How far the tensors of one checkpoint are from those of another."""

from collections.abc import Sequence
from dataclasses import replace

from tensorcheck.checkpoints.combine import Combined
from tensorcheck.checkpoints.pair import Pairs, Side, load_side
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.diff.documents import with_documents_compared
from tensorcheck.commands.diff.drifts import drifts_of
from tensorcheck.commands.diff.results import report_of
from tensorcheck.devices.workspace import Tolerance
from tensorcheck.encodings.views import DerivedTensor
from tensorcheck.execution.run import Reader
from tensorcheck.records import NotChecked
from tensorcheck.records.comparisons import Allowance, DiffReport, Renames
from tensorcheck.records.tensors import Tensor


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
    if policy:
        findings, suppressed = policy.judge(report.findings)
        gaps = tuple(map(policy.weigh, report.not_checked))
        report = replace(report, findings=findings, suppressed=suppressed, not_checked=gaps)
    if report.passed and not report.tensors and not report.decoded:  # the findings that say why are ignored
        gap = NotChecked(path=None, reason="no pair of tensors could be compared", blocking=True)
        return replace(report, not_checked=(*report.not_checked, gap))
    return report


def _compare_values(
    a: Combined, b: Combined, allowance: Allowance, selection: Selection, renames: Renames, reader: Reader
) -> DiffReport:
    pairs = Pairs(a, b, selection, renames, keeps_stored=True)

    def tolerance(x: Tensor, y: Tensor) -> Tolerance:
        of_rewrites = sum(tensor.derived.error for tensor in (x, y) if isinstance(tensor, DerivedTensor))
        return allowance.atol or 0.0, (allowance.rtol or 0.0) + of_rewrites

    if reader.counter.progress:
        reader.counter.total = sum(x.size + y.size for x, y in (*pairs.comparable, *pairs.decoded))
    drifts, of_decoded = drifts_of(pairs.comparable, tolerance, reader), drifts_of(pairs.decoded, tolerance, reader)
    return report_of(a, b, pairs, drifts, allowance, reader, of_decoded=of_decoded)
