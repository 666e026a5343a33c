"""The HTML of `scan`, `diff`, `kl` and `timeline`."""

import math
from collections.abc import Iterator

from tensorcheck.records import CheckpointReport, ScanReport
from tensorcheck.records.comparisons import DiffReport, KlReport, TimelineReport
from tensorcheck.reports import comparisons, text, timeline
from tensorcheck.reports.comparisons import described, dtypes_of
from tensorcheck.reports.html import plots
from tensorcheck.reports.html.page import Kind, Table, page
from tensorcheck.reports.html.plots import Point

MAX_PLOTS = 4  # of checkpoints, the failed ones first


def scan_lines(report: ScanReport) -> Iterator[str]:
    checkpoints = report.checkpoints
    summary, is_many = str(text.Tally(report.checkpoints)), len(checkpoints) != 1
    facts = {} if is_many else {"holds": text.contents_of(checkpoints[0], report.values_read)}
    facts |= {} if report.policy is None else {"policy": report.policy}
    faulty = {(finding.path, finding.tensor) for finding in report.findings if finding.severity != "note"}
    verdicts = ((not c.passed, c.path, c.verdict, text.contents_of(c, report.values_read)) for c in checkpoints)
    columns: dict[str, Kind] = {"tensor": "name", "dtype": "text", "shape": "text", "count": "count"}
    columns |= {field: "count" if i < 4 else "number" for i, field in enumerate(text.STATISTICS)}
    rows = [
        ((file.path, t.name) in faulty, t.name, t.dtype, t.shape, t.count, *(getattr(t, f) for f in text.STATISTICS))
        + (file.path,) * (len(report.files) > 1)
        for file in report.files
        for t in file.tensors
    ]
    tables = [
        Table("Checkpoints", {"checkpoint": "name", "verdict": "text", "holds": "name"}, verdicts if is_many else ()),
        Table(
            "Tensors",
            columns | ({"file": "name"} if len(report.files) > 1 else {}),
            sorted(rows, key=lambda row: not row[0]),
        ),
    ]
    shown = sorted((c for c in checkpoints if c.files), key=lambda checkpoint: checkpoint.passed)[:MAX_PLOTS]
    figures = (_norms(checkpoint, faulty, f" in {checkpoint.path}" * is_many) for checkpoint in shown)
    return page("scan", report, summary if is_many else text.name_of(checkpoints[0]), facts, figures, tables)


def _norms(checkpoint: CheckpointReport, faulty: set[tuple[str | None, str | None]], where: str) -> str:
    norms = (
        (t.name, t.count, math.nan if t.nan else math.inf if t.posinf else t.l2, (file.path, t.name) in faulty)
        for file in checkpoint.files
        for t in file.tensors
        if t.l2 is not None
    )
    return plots.by_layer(f"Norm by layer{where}", "L2 norm", norms)


def diff_lines(report: DiffReport) -> Iterator[str]:
    facts = {"A": report.a, "B": report.b}
    facts |= {"names": "; ".join(comparisons.prefix_notes(report.prefixes, "A", "B"))} if report.prefixes else {}
    is_gated = any(pair.allowed and pair.changed for pair in report.tensors)  # or every change would stand out
    drifts = ((p.a.name, p.rel_l2, p.rel_l2, is_gated and not p.allowed) for p in report.tensors)
    columns: dict[str, Kind] = {"tensor": "name", "dtype": "text", "shape": "text", "changed": "count"}
    columns |= {"max abs": "number", "at": "text", "rel L2": "percent", "cosine": "cosine"}
    columns |= {"SNR dB": "number", "bits": "number"} if report.by_layer else {}
    figures_of = (((p.changed, p.max_abs, p.index, p.rel_l2, p.cosine, p.snr_db, p.b.bits), p) for p in report.tensors)
    pairs = ((not p.allowed, p.a.name, dtypes_of(p), p.a.shape, *own[: len(columns) - 3]) for own, p in figures_of)
    unpaired = [(True, a.name, f"{described(a)} in A, {described(b)} in B") for a, b in report.reshaped]
    for side, names in (("A", report.only_in_a), ("B", report.only_in_b)):
        unpaired += ((True, name, f"only in {side}") for name in names)
    unpaired += ((True, name, "not decoded") for name in report.skipped)
    tables = [Table("Pairs", columns, pairs), Table("Not compared", {"tensor": "name", "why": "name"}, unpaired)]
    for title, groups in ("layer", report.by_layer), ("kind", report.by_kind):
        kinds: dict[str, Kind] = {
            title: "name",
            "weights": "count",
            "rel L2": "percent",
            "SNR dB": "number",
            "bits": "number",
        }
        rows = [(False, g.name, g.tensors, g.rel_l2, g.snr_db, g.bits_per_weight) for g in groups]
        tables += [Table(f"By {title}", kinds, rows)] if rows else []
    kinds = {"target": "name", "outcome": "text", "moved by": "number", "lost": "percent"}
    tables += [Table("Merges", kinds, [(m.outcome != "merged", *m) for m in report.merges])] if report.merges else []
    figures = [plots.by_layer("Drift by layer", "relative L2", drifts)]
    return page("diff", report, comparisons.diff_summary(report), facts, figures, tables)


def kl_lines(report: KlReport) -> Iterator[str]:
    total, faulty = report.total, {finding.tensor for finding in report.findings}
    marks = {"median": total.percentiles["50"], "mean": total.mean, "99%": total.percentiles["99"]} if total else {}
    counted = "tensors" if report.bins else "rows"
    figures = [plots.distribution("Distribution of KL above 0", "KL, in nats", counted, report.distribution, marks)]
    if report.bins:
        values = [(part.name or "", part.mean, part.mean, part.name in faulty) for part in report.tensors]
        figures.append(plots.by_layer("KL by layer", "KL, in nats", values))
        tables = [Table("Tensors", {"tensor": "name", "KL": "number"}, ((bad, n, kl) for n, _, kl, bad in values))]
    else:
        columns: dict[str, Kind] = {"tensor": "name", "rows": "count", "mean": "number", "stderr": "number"}
        columns |= {"median": "number", "max": "number", "top-1": "percent"}
        rows = (
            (p.name in faulty, p.name, p.rows, p.mean, p.stderr, p.percentiles["50"], p.max, p.top1_agreement)
            for p in report.tensors
        )
        worst = ((not math.isfinite(w.kl), w.tensor, w.place, w.kl) for w in (total.worst if total else ()) if w.kl)
        tables = [
            Table("Worst rows", {"tensor": "name", "at": "text", "KL": "number"}, worst),
            Table("Tensors", columns, rows),
        ]
    facts = comparisons.kl_figures(report, total) if total else {}
    return page("kl", report, comparisons.kl_summary(report), facts, figures, tables)


def timeline_lines(report: TimelineReport) -> Iterator[str]:
    def points(norms: list[float | None], marks_verdicts: bool) -> list[Point]:
        return [
            Point(step.step, norm, timeline.step_name(report, step), marks_verdicts and step.verdict == "fail")
            for step, norm in zip(report.steps, norms, strict=True)
            if step.step is not None and norm is not None
        ]

    culprits = {name: points(list(norms), False) for name, norms in report.went_first.items()}
    figures = (
        plots.lines("Norm by step", "step", "L2 norm", {"all": points([step.l2 for step in report.steps], True)}),
        plots.lines("The tensors that went first", "step", "L2 norm", culprits),
    )
    columns: dict[str, Kind] = {
        "checkpoint": "name",
        "step": "count",
        "verdict": "text",
        "L2 norm": "number",
        **dict.fromkeys(logged := timeline.logged_columns(report), "number"),
        "findings": "name",
    }
    rows = (
        (
            s.verdict != "pass",
            timeline.step_name(report, s),
            s.step,
            s.verdict,
            s.l2,
            *(getattr(s, field) for field in logged.values()),
            timeline.remarks_on(s),
        )
        for s in report.steps
    )
    facts = timeline.turning_points(report)
    return page("timeline", report, timeline.summary(report), facts, figures, [Table("Checkpoints", columns, rows)])
