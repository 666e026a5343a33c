"""The JSON of records that are kept as columns. The standard encoder takes ten times as long over a float."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from tensorcheck.reports.json.writer import text_of

_text_of_a_shape = lru_cache(1024)(text_of)


def records_in(fields: Sequence[str], columns: Iterable[Iterable[Any]]) -> Iterator[str]:
    """Gives each row as an object. A column holds strings, shapes or numbers, and has at least one."""
    template = "{" + ", ".join(f'"{field}": %s' for field in fields) + "}"
    return map(template.__mod__, zip(*map(_texts, map(list, columns)), strict=True))


def _texts(column: list[Any]) -> Iterable[str]:
    if isinstance(column[0], str):
        return map(json.encoder.encode_basestring_ascii, column)
    if isinstance(column[0], tuple):
        return map(_text_of_a_shape, column)
    text = msgspec.json.encode(column).decode()
    return map(text_of, column) if "null" in text else text[1:-1].split(",")  # which it writes for NaN and Inf too
