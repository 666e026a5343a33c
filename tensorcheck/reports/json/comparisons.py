"""The JSON of `diff`, `kl`, `timeline` and `show`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from tensorcheck.records.comparisons import (
    CloseUp,
    DiffReport,
    KlReport,
    KlSummary,
    TensorDiff,
    TimelineReport,
    TreeReport,
)
from tensorcheck.records.tensors import Tensor
from tensorcheck.reports.json.writer import (
    FINDING_FIELDS,
    SUPPRESSED_FIELDS,
    TENSOR_FIELDS,
    document,
    fields_of,
    outcome,
    records_of,
    text_of,
)

LOSS_FIELDS = "name tensors rel_l2 snr_db bits_per_weight"


def diff_lines(report: DiffReport) -> Iterator[str]:
    return document(
        **outcome(report),
        **_picked(report, "a b rel_l2 cosine"),
        **asdict(report.allowance),
        prefixes=records_of(report.prefixes, "a b pairs"),
        only_in_a=map(text_of, report.only_in_a),
        only_in_b=map(text_of, report.only_in_b),
        reshaped=(text_of(_pair(a, b) | {"shape_in_b": b.shape}) for a, b in report.reshaped),
        skipped=map(text_of, report.skipped),
        by_layer=records_of(report.by_layer, LOSS_FIELDS),
        by_kind=records_of(report.by_kind, LOSS_FIELDS),
        **_picked(report, "adapter lost"),
        merges=records_of(report.merges, "name outcome factor lost"),
        decoded=map(_difference, report.decoded),
        tensors=map(_difference, report.tensors),
    )


def _pair(a: Tensor, b: Tensor) -> dict[str, Any]:
    return _header(a) | {"name_in_b": b.name, "dtype_in_b": b.type_name}


def _difference(pair: TensorDiff) -> str:
    figures = _picked(pair, "changed beyond max_abs index rel_l2 cosine allowed snr_db")
    return text_of(
        _pair(pair.a, pair.b) | figures | {"bits_per_weight": pair.b.bits, "bits_per_weight_in_a": pair.a.bits}
    )


def kl_lines(report: KlReport) -> Iterator[str]:
    return document(
        **outcome(report),
        **_picked(report, "reference other input max_mean bins pseudocount"),
        prefixes=records_of(report.prefixes, "a b pairs"),
        total=report.total and _divergences(report.total),
        tensors=(text_of({"name": part.name} | _divergences(part)) for part in report.tensors),
    )


def _divergences(summary: KlSummary) -> dict[str, Any]:
    worst = [{"tensor": row.tensor, "row": row.row, "index": row.place, "kl": row.kl} for row in summary.worst]
    figures = _picked(summary, "rows skipped mean stderr max percentiles top1_agreement top_prob_rms")
    return figures | {"median": summary.percentiles["50"], "worst": worst}


def timeline_lines(report: TimelineReport) -> Iterator[str]:
    findings = (
        text_of(finding | {"checkpoint": step.path})
        for step in report.steps
        for finding in fields_of(step.findings, FINDING_FIELDS)
    )
    return document(
        **outcome(report) | {"findings": findings},
        **_picked(report, "run strict policy"),
        suppressed=records_of(report.suppressed, SUPPRESSED_FIELDS),
        last_good=report.last_good and report.last_good.path,
        first_bad=report.first_bad and report.first_bad.path,
        went_first=(text_of({"name": name, "l2": norms}) for name, norms in report.went_first.items()),
        checkpoints=records_of(report.steps, "path step verdict l2 loss grad_norm learning_rate resumable caveat"),
    )


def show_lines(report: TreeReport | CloseUp) -> Iterator[str]:
    if isinstance(report, TreeReport):
        files = (
            {"path": f.path, "bytes": f.bytes, "metadata": f.metadata, "tensors": map(text_of, map(_header, f.tensors))}
            for f in report.files
        )
        return document(**outcome(report), values_read=False, files=files)
    return document(
        **outcome(report),
        path=report.path,
        tensor=_picked(report.statistics, TENSOR_FIELDS) if report.statistics else _header(report.tensor),
        histogram=report.histogram and report.histogram._asdict(),
        map=report.damage and report.damage._asdict(),
        bad_count=report.bad.total if report.bad else 0,
        bad=(text_of({"index": index, "kind": kind}) for index, kind in (report.bad.listed if report.bad else ())),
    )


def _header(tensor: Tensor) -> dict[str, Any]:
    return {"name": tensor.name, "dtype": tensor.type_name, "shape": tensor.shape, "count": tensor.count}


def _picked(record: object, fields: str) -> dict[str, Any]:
    return next(fields_of([record], fields))
