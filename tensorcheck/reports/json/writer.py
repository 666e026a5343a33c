"""Writes strict JSON, with one record to a line."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

SCHEMA = 1

_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def document(**members: Any) -> Iterator[str]:
    """Gives the lines of an object. A member that is an iterator becomes an array of objects or of finished text."""
    return _lines({"schema": SCHEMA, **members}, "", "", "")


def picked(record: object, fields: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in fields.split()}


def picked_from_each(records: Iterable[object], fields: str) -> Iterator[dict[str, Any]]:
    names = fields.split()
    return ({name: getattr(record, name) for name in names} for record in records)


def rows(records: Iterable[object], fields: str) -> Iterator[str]:
    """Gives each record as finished text."""
    return map(text_of, picked_from_each(records, fields))


def rows_of_columns(fields: Sequence[str], columns: Iterable[Iterable[Any]]) -> Iterator[str]:
    """Gives each row as finished text. A column holds strings, shapes or numbers, and has at least one."""
    template = "{" + ", ".join(f'"{field}": %s' for field in fields) + "}"
    return map(template.__mod__, zip(*map(_texts, map(list, columns)), strict=True))


def _texts(column: list[Any]) -> Iterable[str]:
    import msgspec  # the standard encoder takes ten times as long over a float

    if isinstance(column[0], str):
        return map(json.encoder.encode_basestring_ascii, column)
    if isinstance(column[0], tuple):
        return map(_text_of_a_shape, column)
    text = msgspec.json.encode(column).decode()
    return map(text_of, column) if "null" in text else text[1:-1].split(",")  # which it writes for NaN and Inf too


def _lines(value: Any, indent: str, key: str, comma: str) -> Iterator[str]:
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


_text_of_a_shape = lru_cache(1024)(text_of)


def _spell_out(value: Any) -> Any:
    """JSON has no NaN or Infinity, so they become strings."""
    if isinstance(value, dict):
        return {name: _spell_out(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_out(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
