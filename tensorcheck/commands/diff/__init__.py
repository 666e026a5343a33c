"""How far the tensors of one checkpoint are from those of another."""

from dataclasses import replace

from tensorcheck.checkpoints.pair import Pairs, Side, load_side
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.diff.drifts import drifts_of, kind_of, layer_of, losses
from tensorcheck.commands.diff.results import ranked, report_of, result_of
from tensorcheck.execution.run import Reader
from tensorcheck.records.comparisons import Allowance, DiffReport, Renames
from tensorcheck.rules.comparisons import VALUES_DIFFER
from tensorcheck.words import listed


def diff(
    a: Side, b: Side, allowance: Allowance, selection: Selection, renames: Renames, adapter: str | None, reader: Reader
) -> DiffReport:
    """Compares B with A, or with what A would be if the adapter were merged into it."""
    if adapter is not None:
        from tensorcheck.commands.diff.merge import check_merge  # which imports NumPy

        return check_merge(a, b, adapter, allowance, selection, renames, reader)
    pairs = Pairs(load_side(a), load_side(b), selection, renames, keeps_stored=True)
    tolerance = allowance.atol or 0.0, allowance.rtol or 0.0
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
    moved = [pair.name for pair in decoded if not pair.allowed]
    if moved and all(pair.allowed for pair in report.tensors):
        problem = f"The stored tensors are within the bounds, but once decoded {listed(moved)} moved further"
        findings += (VALUES_DIFFER.finding(problem, None),)
    return replace(report, findings=findings, decoded=decoded, by_layer=by_layer, by_kind=by_kind)
