"""Strict JSON, with one record to a line."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from tensorcheck.records import (
    CheckpointReport,
    DeviceInfo,
    NormReport,
    NpuReport,
    Report,
    Rule,
    ScanReport,
    TensorNorm,
    UnscaleReport,
)

SCHEMA = 1
LINE_NUMBERS = 256
TENSOR_FIELDS = "name dtype shape count nan posinf neginf zeros min max mean std l1 l2"
FINDING_FIELDS = "rule severity path tensor index message"
NOT_CHECKED_FIELDS = "path reason blocking"
SUPPRESSED_FIELDS = "rule reason count"

_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def scan_lines(report: ScanReport) -> Iterator[str]:
    files = (
        {"path": file.path, "bytes": file.bytes, "tensors": _records(file.tensors, TENSOR_FIELDS)}
        for file in report.files
    )
    checkpoints = (_text(_verdict(one) | {"files": [file.path for file in one.files]}) for one in report.checkpoints)
    findings = (
        _text(finding | {"checkpoint": checkpoint.path})
        for checkpoint in report.checkpoints
        for finding in _members(checkpoint.findings, FINDING_FIELDS)
    )
    return _document(
        **_outcome(report) | {"findings": findings}, **_terms(report), checkpoints=checkpoints, files=files
    )


def scan_records(report: ScanReport) -> Iterator[str]:
    """JSON Lines: each checkpoint, and then the summary, without which the job did not end."""
    for checkpoint in report.checkpoints:
        files = [
            {"path": file.path, "bytes": file.bytes, "tensors": list(_members(file.tensors, TENSOR_FIELDS))}
            for file in checkpoint.files
        ]
        details = {
            "findings": [f | {"checkpoint": checkpoint.path} for f in _members(checkpoint.findings, FINDING_FIELDS)],
            "not_checked": list(_members(checkpoint.not_checked, NOT_CHECKED_FIELDS)),
            "suppressed": list(_members(checkpoint.suppressed, SUPPRESSED_FIELDS)),
        }
        yield _text({"schema": SCHEMA, "type": "checkpoint", **_verdict(checkpoint), **details, "files": files})
    gaps = list(_members(report.not_checked, NOT_CHECKED_FIELDS))
    summary = {"verdict": report.verdict, "not_checked": gaps, **_terms(report)}
    yield _text({"schema": SCHEMA, "type": "summary", **summary, **_npu(report.npu)})


def rule_lines(rules: Iterable[Rule]) -> Iterator[str]:
    records = (
        _text(
            {name: getattr(rule, name) for name in ("name", "severity", "finds", "advice")}
            | {"thresholds": list(_members(rule.thresholds, "name default meaning"))}
        )
        for rule in rules
    )
    return _document(verdict="pass", rules=records)


def norm_lines(report: NormReport) -> Iterator[str]:
    settings = {"p": report.p, "squared": report.squared, "axis": report.axis}
    return _document(**_outcome(report), **settings, total=report.total, tensors=map(_norm, report.tensors))


def unscale_lines(report: UnscaleReport) -> Iterator[str]:
    members = {name: getattr(report, name) for name in ("scale", "written", "unscaled", "copied", "overflowed")}
    return _document(**_outcome(report), found_inf=bool(report.overflowed), **members)


def device_lines(devices: Iterable[DeviceInfo]) -> Iterator[str]:
    return _document(verdict="pass", devices=_records(devices, "name available description"))


def _outcome(report: Report) -> dict[str, Any]:
    return {
        "verdict": report.verdict,
        "findings": _records(report.findings, FINDING_FIELDS),
        "not_checked": _records(report.not_checked, NOT_CHECKED_FIELDS),
        **_npu(report.npu),
    }


def _verdict(checkpoint: CheckpointReport) -> dict[str, Any]:
    return {"path": checkpoint.path, "verdict": checkpoint.verdict}


def _terms(report: ScanReport) -> dict[str, Any]:
    """On what terms the verdict was reached."""
    suppressed = list(_members(report.suppressed, SUPPRESSED_FIELDS))
    return {
        "values_read": report.values_read,
        "strict": report.strict,
        "policy": report.policy,
        "suppressed": suppressed,
    }


def _npu(npu: NpuReport | None) -> dict[str, Any]:
    if not npu:
        return {}
    first = npu.first_set and {
        name: getattr(npu.first_set, name) for name in ("number", "operation", "inputs", "label")
    }
    members = {name: getattr(npu, name) for name in ("mode", "register_set", "looked_finite", "left_to_cpu")}
    return {"npu": members | {"first_set": first}}


def _norm(norm: TensorNorm) -> str | dict[str, Any]:
    members = {"path": norm.path, "name": norm.tensor.name, "dtype": norm.tensor.dtype.name, "shape": norm.tensor.shape}
    nested = _nested(chain.from_iterable(norm.values()), norm.shape)
    return members | {"norm": nested} if isinstance(nested, Iterator) else _text(members | {"norm": nested})


def _nested(numbers: Iterator[float], shape: tuple[int, ...]) -> Any:
    """The next numbers as nested lists. Many come as an iterator instead, which `_lines` streams."""
    if not shape:
        return next(numbers)
    if math.prod(length or 1 for length in shape) <= LINE_NUMBERS:
        return [_nested(numbers, shape[1:]) for _ in range(shape[0])]
    if len(shape) > 1:
        rows = (_nested(numbers, shape[1:]) for _ in range(shape[0]))
        return (row if isinstance(row, Iterator) else _text(row) for row in rows)
    starts = range(0, shape[0], LINE_NUMBERS)
    return (_text(list(islice(numbers, min(LINE_NUMBERS, shape[0] - start))))[1:-1] for start in starts)


def _document(**members: Any) -> Iterator[str]:
    return _lines({"schema": SCHEMA, **members}, "", "", "")


def _records(records: Iterable[object], fields: str) -> Iterator[str]:
    """Each record as finished JSON text."""
    return map(_text, _members(records, fields))


def _members(records: Iterable[object], fields: str) -> Iterator[dict[str, Any]]:
    names = fields.split()
    return ({name: getattr(record, name) for name in names} for record in records)


def _lines(value: Any, indent: str, key: str, comma: str) -> Iterator[str]:
    """A mapping is an object with one member to a line, and an iterator is an array of those or of finished text."""
    if isinstance(value, Mapping):
        yield f"{indent}{key}{{"
        for number, (name, member) in enumerate(value.items(), 1):
            yield from _lines(member, indent + "  ", f'"{name}": ', "," * (number < len(value)))
        yield f"{indent}}}{comma}"
    elif not isinstance(value, Iterator):
        yield f"{indent}{key}{_text(value)}{comma}"
    elif (item := next(value, None)) is None:
        yield f"{indent}{key}[]{comma}"
    else:
        yield f"{indent}{key}["
        while item is not None:
            following = next(value, None)
            separator = "" if following is None else ","
            if isinstance(item, str):
                yield f"{indent}  {item}{separator}"
            else:
                yield from _lines(item, indent + "  ", "", separator)
            item = following
        yield f"{indent}]{comma}"


def _text(value: Any) -> str:
    try:
        return _encode(value)
    except ValueError:
        return _encode(_spell_out(value))


def _spell_out(value: Any) -> Any:
    """JSON has no NaN or Infinity, so they become strings."""
    if isinstance(value, dict):
        return {name: _spell_out(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_out(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
