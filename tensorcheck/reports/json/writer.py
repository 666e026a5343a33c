"""Strict JSON, with one record to a line, and the members that every document has."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tensorcheck.records import JobReport, NpuReport

SCHEMA = 1
TENSOR_FIELDS = "name dtype shape count nan posinf neginf zeros min max mean std l1 l2"
FINDING_FIELDS = "rule severity path tensor index message"
NOT_CHECKED_FIELDS = "path reason blocking"
SUPPRESSED_FIELDS = "rule reason count"

_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def document(**members: Any) -> Iterator[str]:
    return _lines({"schema": SCHEMA, **members}, "", "", "")


def records_of(records: Iterable[object], fields: str) -> Iterator[str]:
    """Each record as finished JSON text."""
    return map(text_of, fields_of(records, fields))


def fields_of(records: Iterable[object], fields: str) -> Iterator[dict[str, Any]]:
    names = fields.split()
    return ({name: getattr(record, name) for name in names} for record in records)


def _lines(value: Any, indent: str, key: str, comma: str) -> Iterator[str]:
    """A mapping is an object with one member to a line, and an iterator is an array of those or of finished text."""
    if isinstance(value, Mapping):
        yield f"{indent}{key}{{"
        for number, (name, member) in enumerate(value.items(), 1):
            yield from _lines(member, indent + "  ", f"{_encode(name)}: ", "," * (number < len(value)))
        yield f"{indent}}}{comma}"
    elif not isinstance(value, Iterator):
        yield f"{indent}{key}{text_of(value)}{comma}"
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


def text_of(value: Any) -> str:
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


def outcome(report: JobReport) -> dict[str, Any]:
    return {
        "verdict": report.verdict,
        "findings": records_of(report.findings, FINDING_FIELDS),
        "not_checked": records_of(report.not_checked, NOT_CHECKED_FIELDS),
        **npu_members(report.npu),
    }


def npu_members(npu: NpuReport | None) -> dict[str, Any]:
    if not npu:
        return {}
    first = npu.first_set and {
        name: getattr(npu.first_set, name) for name in ("number", "operation", "inputs", "label")
    }
    members = {name: getattr(npu, name) for name in ("mode", "register_set", "looked_finite", "left_to_cpu")}
    return {"npu": members | {"first_set": first}}
