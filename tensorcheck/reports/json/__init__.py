"""The JSON of each command. docs/reports.md describes the fields."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from tensorcheck.records import (
    CheckpointReport,
    DeviceInfo,
    FileReport,
    JobReport,
    NpuReport,
    Rule,
    ScanReport,
    TensorReport,
)
from tensorcheck.records.columns import FIELDS, Columns
from tensorcheck.records.tensors import Tensor
from tensorcheck.reports import View
from tensorcheck.reports.json.writer import SCHEMA, document, picked, picked_from_each, rows, rows_of_columns, text_of

if TYPE_CHECKING:
    from tensorcheck.records.comparisons import (
        CloseUp,
        DiffReport,
        KlReport,
        KlSummary,
        Step,
        TensorDiff,
        TimelineReport,
        TreeReport,
    )
    from tensorcheck.records.operators import NormReport, TensorNorm, UnscaleReport
    from tensorcheck.records.probing import ProbeReport
    from tensorcheck.records.repairs import RepairReport
    from tensorcheck.records.seals import SealReport
    from tensorcheck.records.tracing import ModuleStatistics, TraceReport

TENSOR = " ".join(FIELDS)
CHECKPOINT = "path verdict compared"
FINDING = "rule severity path tensor index message"
NOT_CHECKED = "path reason blocking"
SUPPRESSED = "rule reason count"
PREFIXES = "a b pairs"
QUANTISATION_ERROR = "name tensors rel_l2 snr_db bits_per_weight"
ORIGIN = "module kind phase place dtype shape nan posinf neginf index given is_inherited"
MODULE = "name kind calls peak norm inner_peak gradient_peak gradient_norm"
NUMBERS_IN_A_LINE = 256


def scan_lines(report: ScanReport, view: View, **more: object) -> Iterator[str]:
    """Gives the JSON of a scan. `more` are the members that a command adds to it."""
    checkpoints = (picked(one, CHECKPOINT) | {"files": [file.path for file in one.files]} for one in report.checkpoints)
    return document(
        **_outcome(report, report.checkpoints),
        **more,
        **_terms(report),
        checkpoints=map(text_of, checkpoints),
        files=(_file(file, _tensor_rows) for file in report.files),
    )


def seal_lines(report: SealReport, view: View) -> Iterator[str]:
    return scan_lines(report, view, **picked(report, "written sealed"))


def checkpoint_record(checkpoint: CheckpointReport) -> str:
    """Gives a checkpoint's line of JSON Lines."""
    details = {
        "findings": list(_findings_in([checkpoint])),
        "not_checked": list(picked_from_each(checkpoint.not_checked, NOT_CHECKED)),
        "suppressed": list(picked_from_each(checkpoint.suppressed, SUPPRESSED)),
        "files": [_file(file, lambda tensors: list(picked_from_each(tensors, TENSOR))) for file in checkpoint.files],
    }
    return text_of({"schema": SCHEMA, "type": "checkpoint", **picked(checkpoint, CHECKPOINT), **details})


def summary_record(report: ScanReport) -> str:
    """Gives the last line of JSON Lines, without which the job did not end."""
    outcome = {"verdict": report.verdict, "not_checked": list(picked_from_each(report.not_checked, NOT_CHECKED))}
    return text_of({"schema": SCHEMA, "type": "summary", **outcome, **_terms(report), **_npu(report.npu)})


def repair_lines(report: RepairReport, view: View) -> Iterator[str]:
    return document(
        **_outcome(report),
        suppressed=list(picked_from_each(report.suppressed, SUPPRESSED)),
        written=report.written,
        changes=rows(report.changes, "action path tensor count description indices"),
        unmended=rows(report.unmended, "path tensor reason"),
        opened=report.opened,
    )


def timeline_lines(report: TimelineReport, view: View) -> Iterator[str]:
    return document(
        **_outcome(report, report.steps),
        **picked(report, "run strict policy"),
        suppressed=rows(report.suppressed, SUPPRESSED),
        last_good=report.last_good and report.last_good.path,
        first_bad=report.first_bad and report.first_bad.path,
        loss_source=report.loss_source and picked(report.loss_source, "name paths unit last"),
        went_first=(text_of({"name": name, "l2": norms}) for name, norms in report.went_first.items()),
        checkpoints=rows(report.steps, "path step verdict l2 loss grad_norm learning_rate resumable caveat"),
    )


def diff_lines(report: DiffReport, view: View) -> Iterator[str]:
    return document(
        **_outcome(report),
        **picked(report, "a b rel_l2 cosine"),
        **asdict(report.allowance),
        suppressed=rows(report.suppressed, SUPPRESSED),
        documents=map(text_of, report.documents),
        changes=rows(report.changes, "kind place name a b severity"),
        prefixes=rows(report.prefixes, PREFIXES),
        only_in_a=map(text_of, report.only_in_a),
        only_in_b=map(text_of, report.only_in_b),
        reshaped=(text_of(_pair(a, b) | {"shape_in_b": b.shape}) for a, b in report.reshaped),
        skipped=map(text_of, report.skipped),
        by_layer=rows(report.by_layer, QUANTISATION_ERROR),
        by_kind=rows(report.by_kind, QUANTISATION_ERROR),
        **picked(report, "adapter lost"),
        merges=rows(report.merges, "name outcome factor lost is_along"),
        decoded=map(_difference, report.decoded),
        tensors=map(_difference, report.tensors),
    )


def kl_lines(report: KlReport, view: View) -> Iterator[str]:
    return document(
        **_outcome(report),
        **picked(report, "reference other input max_mean bins pseudocount"),
        prefixes=rows(report.prefixes, PREFIXES),
        total=report.total and _divergences(report.total),
        tensors=(text_of({"name": part.name} | _divergences(part)) for part in report.tensors),
    )


def show_lines(report: TreeReport | CloseUp, view: View) -> Iterator[str]:
    from tensorcheck.records.comparisons import TreeReport

    if isinstance(report, TreeReport):
        files = (
            picked(file, "path bytes metadata") | {"tensors": map(text_of, map(_header, file.tensors))}
            for file in report.files
        )
        return document(**_outcome(report), kind=report.kind, values_read=False, files=files)
    bad_count, bad = report.bad or (0, ())
    return document(
        **_outcome(report),
        path=report.path,
        tensor=picked(report.statistics, TENSOR) if report.statistics else _header(report.tensor),
        histogram=report.histogram and report.histogram._asdict(),
        map=report.damage and report.damage._asdict(),
        bad_count=bad_count,
        bad=(text_of({"index": index, "kind": kind}) for index, kind in bad),
    )


def norm_lines(report: NormReport, view: View) -> Iterator[str]:
    return document(**_outcome(report), **picked(report, "p squared axis total"), tensors=map(_norm, report.tensors))


def unscale_lines(report: UnscaleReport, view: View) -> Iterator[str]:
    members = picked(report, "scale written unscaled copied overflowed")
    return document(**_outcome(report), found_inf=bool(report.overflowed), **members)


def trace_lines(report: TraceReport, view: View) -> Iterator[str]:
    return document(
        **_outcome(report),
        **picked(report, "model calls"),
        origin=report.origin and picked(report.origin, ORIGIN),
        skipped=report.skipped and picked(report.skipped, ORIGIN),
        modules=map(_module, report.modules),
    )


def probe_lines(report: ProbeReport, view: View) -> Iterator[str]:
    return document(
        **_outcome(report),
        suppressed=rows(report.suppressed, SUPPRESSED),
        **picked(report, "model reference architecture dtype inputs loss guessing output_error"),
        ending=report.ending and picked(report.ending, "token id stops"),
        kl=report.kl and _divergences(report.kl),
        layers=rows(report.layers, "name kind peak headroom added_error weight_error merged"),
    )


def _module(module: ModuleStatistics) -> str:
    return text_of(picked(module, MODULE) | {"headroom": {dtype: module.headroom(dtype) for dtype in ("F16", "FP8")}})


def rule_lines(rules: Iterable[Rule]) -> Iterator[str]:
    def row(rule: Rule) -> str:
        thresholds = list(picked_from_each(rule.thresholds, "name default meaning"))
        return text_of(picked(rule, "name severity finds advice") | {"thresholds": thresholds})

    return document(verdict="pass", rules=map(row, rules))


def device_lines(devices: Iterable[DeviceInfo]) -> Iterator[str]:
    return document(verdict="pass", devices=rows(devices, "name available description"))


def _outcome(report: JobReport, checkpoints: Iterable[CheckpointReport | Step] | None = None) -> dict[str, Any]:
    """Gives the members that every job has. With `checkpoints`, each finding says which of those it belongs to."""
    findings = picked_from_each(report.findings, FINDING) if checkpoints is None else _findings_in(checkpoints)
    return {
        "verdict": report.verdict,
        "findings": map(text_of, findings),
        "not_checked": rows(report.not_checked, NOT_CHECKED),
        **_npu(report.npu),
    }


def _findings_in(checkpoints: Iterable[CheckpointReport | Step]) -> Iterator[dict[str, Any]]:
    for checkpoint in checkpoints:
        for finding in picked_from_each(checkpoint.findings, FINDING):
            yield finding | {"checkpoint": checkpoint.path}


def _npu(npu: NpuReport | None) -> dict[str, Any]:
    if not npu:
        return {}
    first_set = npu.first_set and picked(npu.first_set, "number operation inputs label")
    return {"npu": picked(npu, "mode register_set looked_finite left_to_cpu") | {"first_set": first_set}}


def _terms(report: ScanReport) -> dict[str, Any]:
    """Says on what terms the verdict was reached."""
    suppressed = list(picked_from_each(report.suppressed, SUPPRESSED))
    return picked(report, "values_read strict policy") | {"suppressed": suppressed}


def _file(file: FileReport, listing: Callable[[Sequence[TensorReport]], object]) -> dict[str, Any]:
    members = picked(file, "path bytes cached") | {"tensors": listing(file.tensors)}
    return members | ({"decoded": listing(file.decoded)} if file.decoded else {})


def _tensor_rows(tensors: Sequence[TensorReport]) -> Iterator[str]:
    if isinstance(tensors, Columns):
        return chain.from_iterable(rows_of_columns(FIELDS, batch) for batch in tensors.batches())
    return rows(tensors, TENSOR)


def _header(tensor: Tensor) -> dict[str, Any]:
    return {"name": tensor.name, "dtype": tensor.type_name, "shape": tensor.shape, "count": tensor.count}


def _pair(a: Tensor, b: Tensor) -> dict[str, Any]:
    return _header(a) | {"name_in_b": b.name, "dtype_in_b": b.type_name}


def _difference(pair: TensorDiff) -> str:
    figures = picked(pair, "changed beyond max_abs index rel_l2 cosine allowed snr_db")
    bits = {"bits_per_weight": pair.b.bits, "bits_per_weight_in_a": pair.a.bits}
    return text_of(_pair(pair.a, pair.b) | figures | bits)


def _divergences(summary: KlSummary) -> dict[str, Any]:
    worst = [{"tensor": row.tensor, "row": row.row, "index": row.place, "kl": row.kl} for row in summary.worst]
    figures = picked(summary, "rows skipped mean stderr max percentiles top1_agreement top_prob_rms")
    return figures | {"median": summary.percentiles["50"], "worst": worst}


def _norm(norm: TensorNorm) -> str | dict[str, Any]:
    tensor = norm.tensor
    members = {"path": tensor.path, "name": tensor.name, "dtype": tensor.type_name, "shape": tensor.shape}
    nested = _nested(chain.from_iterable(norm.pieces()), norm.shape)
    return members | {"norm": nested} if isinstance(nested, Iterator) else text_of(members | {"norm": nested})


def _nested(numbers: Iterator[float], shape: tuple[int, ...]) -> Any:
    """Gives the next numbers as nested lists. Many come as an iterator instead, which the writer streams."""
    if not shape:
        return next(numbers)
    if math.prod(length or 1 for length in shape) <= NUMBERS_IN_A_LINE:
        return [_nested(numbers, shape[1:]) for _ in range(shape[0])]
    if len(shape) > 1:
        rows = (_nested(numbers, shape[1:]) for _ in range(shape[0]))
        return (row if isinstance(row, Iterator) else text_of(row) for row in rows)
    starts = range(0, shape[0], NUMBERS_IN_A_LINE)
    return (text_of(list(islice(numbers, min(NUMBERS_IN_A_LINE, shape[0] - start))))[1:-1] for start in starts)
