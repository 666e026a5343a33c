"""Records as kernels store them: each number in 8 bytes, in the order of the fields."""

import struct
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import Any, Generic, TypeVar

Record = TypeVar("Record", bound=tuple[Any, ...])


class Layout(Generic[Record]):
    """Packs and unpacks a named tuple of numbers and of named tuples. `codes` override some fields' `struct` codes."""

    def __init__(self, example: Record, **codes: str) -> None:
        self._kind, text = type(example), ""
        self._parts: list[tuple[Any, Any]] = []
        self._names: list[str] = []
        for name, part in _fields(example):
            fields = _fields(part) if isinstance(part, tuple) else [(name, part)]
            where = slice(len(text), len(text) + len(fields))
            self._parts.append((type(part), where) if isinstance(part, tuple) else (None, where.start))
            text += "".join(codes.get(field, "d" if isinstance(value, float) else "q") for field, value in fields)
            self._names += (field for field, _ in fields)
        self._struct = struct.Struct(f"={text}")
        self.size = self._struct.size
        self._columns = {name: (text[place], slice(place, None, len(text))) for place, name in enumerate(self._names)}

    def pack(self, record: Record) -> bytes:
        return self._struct.pack(*chain.from_iterable(part if isinstance(part, tuple) else (part,) for part in record))

    def unpack(self, data: Any) -> Iterator[Record]:
        new = tuple.__new__
        for flat in self._struct.iter_unpack(data):
            yield new(self._kind, [new(kind, flat[where]) if kind else flat[where] for kind, where in self._parts])

    def unpack_many(self, data: Any, **instead: Iterable[Any]) -> Iterator[Record]:
        """`unpack` by columns, which is quicker for many records. `instead` replace those columns of the data."""
        columns = [instead.get(name) or self.column(data, name) for name in self._names]
        parts = (_records(kind, columns[where]) if kind else columns[where] for kind, where in self._parts)
        return _records(self._kind, parts)

    def column(self, data: Any, field: str) -> "array[Any]":
        """Gives one number of each record."""
        code, places = self._columns[field]
        return array(code, memoryview(data).cast("B").cast("q")[places].tobytes())


def _records(kind: Any, columns: Iterable[Iterable[Any]]) -> Iterator[Any]:
    return map(tuple.__new__, repeat(kind), zip(*columns, strict=True))


def _fields(record: Any) -> list[tuple[str, Any]]:
    return list(record._asdict().items())
