"""The JSON of `scan`, `norm`, `unscale`, `repair`, `rules` and `devices`."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from tensorcheck.records import CheckpointReport, DeviceInfo, FileReport, Rule, ScanReport, TensorReport
from tensorcheck.records.columns import FIELDS, Columns, Joined
from tensorcheck.records.operators import NormReport, TensorNorm, UnscaleReport
from tensorcheck.records.repairs import RepairReport
from tensorcheck.reports.json.writer import (
    FINDING_FIELDS,
    NOT_CHECKED_FIELDS,
    SCHEMA,
    SUPPRESSED_FIELDS,
    TENSOR_FIELDS,
    document,
    fields_of,
    npu_members,
    outcome,
    records_of,
    text_of,
)

LINE_NUMBERS = 256


def scan_lines(report: ScanReport, **more: object) -> Iterator[str]:
    """`more` are the members that a command adds to its scan."""
    files = (_file(file, _tensor_records) for file in report.files)
    checkpoints = (text_of(_verdict(one) | {"files": [file.path for file in one.files]}) for one in report.checkpoints)
    findings = (
        text_of(finding | {"checkpoint": checkpoint.path})
        for checkpoint in report.checkpoints
        for finding in fields_of(checkpoint.findings, FINDING_FIELDS)
    )
    return document(
        **outcome(report) | {"findings": findings}, **more, **_terms(report), checkpoints=checkpoints, files=files
    )


def checkpoint_record(checkpoint: CheckpointReport) -> str:
    """A line of JSON Lines."""
    files = [_file(file, lambda tensors: list(fields_of(tensors, TENSOR_FIELDS))) for file in checkpoint.files]
    details = {
        "findings": [f | {"checkpoint": checkpoint.path} for f in fields_of(checkpoint.findings, FINDING_FIELDS)],
        "not_checked": list(fields_of(checkpoint.not_checked, NOT_CHECKED_FIELDS)),
        "suppressed": list(fields_of(checkpoint.suppressed, SUPPRESSED_FIELDS)),
    }
    return text_of({"schema": SCHEMA, "type": "checkpoint", **_verdict(checkpoint), **details, "files": files})


def summary_record(report: ScanReport) -> str:
    """The last line, without which the job did not end."""
    gaps = list(fields_of(report.not_checked, NOT_CHECKED_FIELDS))
    summary = {"verdict": report.verdict, "not_checked": gaps, **_terms(report)}
    return text_of({"schema": SCHEMA, "type": "summary", **summary, **npu_members(report.npu)})


def rule_lines(rules: Iterable[Rule]) -> Iterator[str]:
    records = (
        text_of(
            {name: getattr(rule, name) for name in ("name", "severity", "finds", "advice")}
            | {"thresholds": list(fields_of(rule.thresholds, "name default meaning"))}
        )
        for rule in rules
    )
    return document(verdict="pass", rules=records)


def norm_lines(report: NormReport) -> Iterator[str]:
    settings = {"p": report.p, "squared": report.squared, "axis": report.axis}
    return document(**outcome(report), **settings, total=report.total, tensors=map(_norm, report.tensors))


def unscale_lines(report: UnscaleReport) -> Iterator[str]:
    members = {name: getattr(report, name) for name in ("scale", "written", "unscaled", "copied", "overflowed")}
    return document(**outcome(report), found_inf=bool(report.overflowed), **members)


def repair_lines(report: RepairReport) -> Iterator[str]:
    return document(
        **outcome(report),
        suppressed=list(fields_of(report.suppressed, SUPPRESSED_FIELDS)),
        written=report.written,
        changes=records_of(report.changes, "action path tensor count description indices"),
        unmended=records_of(report.unmended, "path tensor reason"),
        opened=report.opened,
    )


def device_lines(devices: Iterable[DeviceInfo]) -> Iterator[str]:
    return document(verdict="pass", devices=records_of(devices, "name available description"))


def _file(file: FileReport, listing: Callable[[Sequence[TensorReport]], object]) -> dict[str, Any]:
    members = {"path": file.path, "bytes": file.bytes, "cached": file.cached, "tensors": listing(file.tensors)}
    return members | ({"decoded": listing(file.decoded)} if file.decoded else {})


def _tensor_records(tensors: Sequence[TensorReport]) -> Iterator[str]:
    if not isinstance(tensors, Joined):
        return records_of(tensors, TENSOR_FIELDS)
    from tensorcheck.reports.json.columns import records_in

    return chain.from_iterable(
        records_in(FIELDS, part.columns()) if isinstance(part, Columns) else _tensor_records(part)
        for part in tensors.parts
    )


def _verdict(checkpoint: CheckpointReport) -> dict[str, Any]:
    return {"path": checkpoint.path, "verdict": checkpoint.verdict, "compared": checkpoint.compared}


def _terms(report: ScanReport) -> dict[str, Any]:
    """On what terms the verdict was reached."""
    suppressed = list(fields_of(report.suppressed, SUPPRESSED_FIELDS))
    return {
        "values_read": report.values_read,
        "strict": report.strict,
        "policy": report.policy,
        "suppressed": suppressed,
    }


def _norm(norm: TensorNorm) -> str | dict[str, Any]:
    tensor = norm.tensor
    members = {"path": tensor.path, "name": tensor.name, "dtype": tensor.type_name, "shape": tensor.shape}
    nested = _nested(chain.from_iterable(norm.pieces()), norm.shape)
    return members | {"norm": nested} if isinstance(nested, Iterator) else text_of(members | {"norm": nested})


def _nested(numbers: Iterator[float], shape: tuple[int, ...]) -> Any:
    """The next numbers as nested lists. Many come as an iterator instead, which `_lines` streams."""
    if not shape:
        return next(numbers)
    if math.prod(length or 1 for length in shape) <= LINE_NUMBERS:
        return [_nested(numbers, shape[1:]) for _ in range(shape[0])]
    if len(shape) > 1:
        rows = (_nested(numbers, shape[1:]) for _ in range(shape[0]))
        return (row if isinstance(row, Iterator) else text_of(row) for row in rows)
    starts = range(0, shape[0], LINE_NUMBERS)
    return (text_of(list(islice(numbers, min(LINE_NUMBERS, shape[0] - start))))[1:-1] for start in starts)
