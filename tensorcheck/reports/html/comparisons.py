"""The HTML of `diff` and `kl`."""

import math
from collections.abc import Iterable, Iterator, Sequence

from tensorcheck.records.comparisons import Allowance, DiffReport, GroupDiff, KlReport, TensorDiff
from tensorcheck.records.documents import Change
from tensorcheck.reports import View, comparisons
from tensorcheck.reports.comparisons import described, distance_of, dtypes_of
from tensorcheck.reports.html import plots
from tensorcheck.reports.html.heatmap import Quantity, heat_map
from tensorcheck.reports.html.markup import LEVELS, Level, level_of, model_name
from tensorcheck.reports.html.page import ColumnKind, DataTable, Heading, page
from tensorcheck.reports.html.stacks import Mark
from tensorcheck.words import nan_last, percent

DRIFT, KL = Quantity("relative L2", "unchanged", percent), Quantity("KL in nats", "equal")
# The rules whose tensors the map marks one by one.
SUMS_OF_CELLS = "values-differ", "tensors-differ", "wrong-merge", "shared-nan", "shared-inf"


def diff_lines(report: DiffReport, view: View) -> Iterator[str]:
    facts = {"A": report.a, "B": report.b}
    if report.adapter is not None:
        facts["adapter"] = report.adapter
    if report.prefixes:
        facts["names"] = "; ".join(comparisons.prefix_notes(report.prefixes, "A", "B"))
    subject = f"{model_name(report.a)} and {model_name(report.b)}"
    outcomes = {merge.name: merge.outcome for merge in report.merges}

    def level(pair: TensorDiff) -> Level:
        is_right = outcomes[pair.name] == "merged" if pair.name in outcomes else pair.allowed
        return _doubt(pair) if is_right else "error"

    def mark(pair: TensorDiff) -> Mark:
        """Gives a pair's cell. With no bounds every colour is a fault, and crosses would only hide the colours."""
        has_moved = pair.was_zero or 0 < pair.rel_l2 < math.inf
        is_plain = report.allowance == Allowance() and report.adapter is None and has_moved
        remark = outcomes.get(pair.name, "" if pair.allowed or is_plain else "more than is allowed")
        remarks = filter(None, (remark, "both sides have NaN or Inf" if pair.is_damaged_alike else ""))
        value, own_level = "was zero in A" if pair.was_zero else pair.rel_l2, _doubt(pair) if is_plain else level(pair)
        return Mark(pair.name, value, own_level, "; ".join(remarks), is_a_matrix=len(pair.a.shape) > 1)

    unpaired = list(_unpaired(report))
    marks = [*map(mark, (*report.tensors, *report.decoded))]
    marks += (Mark(name, "not compared", own_level, why) for own_level, name, why in unpaired)
    faults = [f for f in report.findings if f.rule not in SUMS_OF_CELLS and f.severity != "note"]
    marks += (Mark(f.tensor, "damaged", level_of([f]), f.problem) for f in faults if f.tensor is not None)
    title, unit = "Quantisation error" if report.by_kind else "Drift", DRIFT
    if report.adapter is not None:
        title, unit = "Distance from an exact merge", DRIFT._replace(zero="exact")
    drift = heat_map(title, unit, marks, (finding for finding in faults if finding.tensor is None))
    merges = (("" if merge.outcome == "merged" else "error", *merge[:4]) for merge in report.merges)
    tables = [
        DataTable("Merges", {"target": "name", "outcome": "text", "strength": "number", "lost": "percent"}, merges),
        *(_changes(kind, report.changes) for kind in ("setting", "token")),
        _pairs("Pairs", [(level(pair), pair) for pair in report.tensors]),
        _pairs("Decoded weights", [(level(pair), pair) for pair in report.decoded]),
        DataTable("Not compared", {"tensor": "name", "why": "prose"}, unpaired),
        _losses("layer", report.by_layer, bool(report.by_kind)),
        _losses("kind", report.by_kind, True),
    ]
    return page(report, Heading("diff", subject, comparisons.diff_summary(report), facts), [drift], tables)


def _changes(kind: str, changes: Sequence[Change]) -> DataTable:
    own = (change for change in changes if change.kind == kind)
    rows = (("" if change.severity == "note" else change.severity, *comparisons.change_cells(change)) for change in own)
    return DataTable(f"{kind.title()}s", {kind: "name", "in A": "prose", "in B": "prose"}, rows)


def _doubt(pair: TensorDiff) -> Level:
    return "warning" if pair.is_damaged_alike else ""


def _unpaired(report: DiffReport) -> Iterator[tuple[Level, str, str]]:
    yield from (("error", a.name, f"{described(a)} in A, {described(b)} in B") for a, b in report.reshaped)
    yield from (("error", name, "only in A") for name in report.only_in_a)
    yield from (("error", name, "only in B") for name in report.only_in_b)
    yield from (("warning", name, "not decoded, or not understood") for name in report.skipped)


def _pairs(title: str, pairs: Sequence[tuple[Level, TensorDiff]]) -> DataTable:
    columns: dict[str, ColumnKind] = {"tensor": "name", "rel L2": "percent", "SNR dB": "number", "bits": "number"}
    columns |= {"dtype": "text", "shape": "shape", "changed": "count", "max abs": "number", "at": "text"}
    rows = (
        (
            *(level, p.name, distance_of(p)),
            *((p.snr_db, p.b.bits) if p.is_quantised else (None, None)),
            *(dtypes_of(p), p.a.shape, p.changed, p.max_abs, p.index, p.cosine),
        )
        for level, p in sorted(pairs, key=lambda pair: -LEVELS.index(pair[0]))
    )
    return DataTable(title, columns | {"cosine": "cosine"}, rows)


def _losses(group: str, losses: Iterable[GroupDiff], are_quantised: bool) -> DataTable:
    columns: dict[str, ColumnKind] = {group: "name", "rel L2": "percent", "SNR dB": "number", "bits": "number"}
    rows = (
        ("", x.name, distance_of(x), *((x.snr_db, x.bits_per_weight) if are_quantised else (None, None)), x.tensors)
        for x in losses
    )
    return DataTable(f"By {group}", columns | {"weights": "count"}, rows)


def kl_lines(report: KlReport, view: View) -> Iterator[str]:
    total, levels = report.total, dict[str | None, Level]()
    for finding in report.findings:
        levels[finding.tensor] = "error" if levels.get(finding.tensor) == "error" else level_of([finding])
    notes = {"median": total.percentiles["50"], "mean": total.mean, "99%": total.percentiles["99"]} if total else {}
    counted = "tensors" if report.bins else "rows"
    figures = [plots.distribution("KL above 0", KL.name, counted, report.distribution, notes, is_log=True)]
    parts = sorted(report.tensors, key=lambda part: nan_last(part.mean), reverse=True)
    if report.bins:
        means: dict[str | None, float | str] = {name: "not compared" for name in levels if name is not None}
        means |= {part.name: part.mean for part in parts}
        marks = (Mark(name or "", mean, levels.get(name, "")) for name, mean in means.items())
        figures.insert(0, heat_map("KL of each tensor", KL, marks, (f for f in report.findings if f.tensor is None)))
        kls = ((levels.get(part.name, ""), part.name, part.mean) for part in parts)
        tables = [DataTable("Tensors", {"tensor": "name", "KL": "number"}, kls)]
    else:
        columns: dict[str, ColumnKind] = {"tensor": "name", "rows": "count", "mean": "number", "stderr": "number"}
        columns |= {"median": "number", "max": "number", "top-1": "percent"}
        rows = (
            (levels.get(p.name, ""), p.name, p.rows, p.mean, p.stderr, p.percentiles["50"], p.max, p.top1_agreement)
            for p in parts
        )
        highest = total.worst if total else ()
        worst = (("" if math.isfinite(w.kl) else "error", w.tensor, w.place, w.kl) for w in highest if w.kl)
        tables = [
            DataTable("Worst rows", {"tensor": "name", "at": "text", "KL": "number"}, worst),
            DataTable("Tensors", columns, rows),
        ]
    subject = f"{model_name(report.reference)} and {model_name(report.other)}"
    facts = comparisons.kl_figures(report, total) if total else {}
    return page(report, Heading("kl", subject, comparisons.kl_summary(report), facts), figures, tables)
