"""Records as kernels store them: each number in 8 bytes, in the order of the fields."""

import struct
from array import array
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

Record = TypeVar("Record", bound=tuple[Any, ...])


class Layout(Generic[Record]):
    """That of a named tuple of numbers and of named tuples. `codes` override the `struct` codes of some fields."""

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

    def unpack(self, data: Any) -> Iterator[Record]:
        new = tuple.__new__
        for flat in self._struct.iter_unpack(data):
            yield new(self._kind, [new(kind, flat[where]) if kind else flat[where] for kind, where in self._parts])

    def column(self, data: Any, field: str) -> "array[Any]":
        """Gives one number of each record."""
        place = self._names.index(field)
        code = self._struct.format[1 + place]
        return array(code, memoryview(data).cast("B").cast(code)[place :: len(self._names)].tobytes())  # type: ignore[call-overload]


def _fields(record: Any) -> list[tuple[str, Any]]:
    return list(record._asdict().items())
