"""Flax's msgpack: nested maps, in which an array is an extension that holds its shape, its dtype and its bytes.

msgpack's own readers would copy every array, so this one only notes where each lies.
"""

import io
import math
from collections.abc import Iterator
from typing import Any

from tensorcheck.errors import OtherFormatError
from tensorcheck.formats import impostors, limits, optax
from tensorcheck.formats.base import Header, Names, Neighbourhood, OpenFile, Skipped, damage
from tensorcheck.formats.grid import numpy_dtype
from tensorcheck.formats.parts import FilePart, read_exactly
from tensorcheck.formats.pickles.views import sizes
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Extent, Tensor, boxes_of
from tensorcheck.words import counted

ARRAY, COMPLEX, SCALAR = 1, 2, 3  # Flax's kinds of extension
CHUNKED = "__msgpack_chunked_array__"  # marks the map in which an array of over 1 GiB is cut into flat ones
MAX_TEXT_BYTES = 1 << 16  # that are kept of a string
MIN_UNKNOWN_BYTES = 4096  # from which a string of bytes is taken to hold values
# By a first byte: what it begins, and the width of the length or the number that follows it.
TAGS = {
    **{0xC4 + n: ("bytes", 1 << n) for n in range(3)},
    **{0xC7 + n: ("extension", 1 << n) for n in range(3)},
    **{0xCA + n: ("float", 4 << n) for n in range(2)},
    **{0xCC + n: ("unsigned", 1 << n) for n in range(4)},
    **{0xD0 + n: ("signed", 1 << n) for n in range(4)},
    **{0xD9 + n: ("text", 1 << n) for n in range(3)},
    **{0xDC + n: ("list", 2 << n) for n in range(2)},
    **{0xDE + n: ("map", 2 << n) for n in range(2)},
}
# The same for the first bytes that hold their own length or number.
SHORT_TAGS = {
    **{n: ("unsigned", n) for n in range(0x80)},
    **{0x80 + n: ("map", n) for n in range(16)},
    **{0x90 + n: ("list", n) for n in range(16)},
    **{0xA0 + n: ("text", n) for n in range(32)},
    **{0xD4 + n: ("extension", 1 << n) for n in range(5)},
    **{0xE0 + n: ("signed", n - 32) for n in range(32)},
    **dict.fromkeys((0xC0, 0xC2, 0xC3), ("constant", 0)),
}


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    if impostors.identify(start, impostors.NOT_WEIGHTS):
        return impostors.header_of("a Flax msgpack file", start)
    parser = _TreeParser(FilePart.whole(file))
    header = parser.header
    try:
        parser.value(())
    except EOFError:
        cut = next((tensor.name for tensor in header.tensors if not tensor.is_readable), None)
        problem = f"The file ends after {file.size:,} bytes, inside its tree"
        header.flaws.append(Flaw(Breach.TRUNCATED, f"{problem}, which cuts off {cut}" if cut else problem, cut))
    except ValueError as error:
        header.flaws.append(damage(f"Near byte {parser.stream.tell():,}, it {error}"))
    else:
        if rest := file.size - parser.stream.tell():
            header.flaws.append(
                Flaw(Breach.TRAILING_BYTES, f"The file goes on for {counted(rest, 'byte')} after its tree")
            )
    if not parser.has_met_an_array:  # other programs write msgpack too
        raise OtherFormatError("none of Flax's arrays was found in it, and no other msgpack is read")
    optax.mark_state(header.tensors)
    Names().tell_apart(header.tensors)
    return header


class _TreeParser:
    """Walks the tree into a header. Raises EOFError at the end of the file, and ValueError at damage."""

    def __init__(self, whole: FilePart) -> None:
        self.whole, self.stream, self.header, self.items = whole, whole.stream(), Header(), 0
        self.has_met_an_array = False

    def value(self, way: tuple[str, ...]) -> Any:
        """Gives the next value, and adds its arrays to the header."""
        self.items += 1
        if self.items > limits.MAX_MSGPACK_ITEMS:
            raise limits.beyond(limits.MAX_MSGPACK_ITEMS, "items in a msgpack file")
        if len(way) > limits.MAX_NESTING:
            raise limits.beyond(limits.MAX_NESTING, "levels of nesting")
        kind, number = self._head()
        if kind == "map":
            return self._map(way, number)
        if kind == "list":
            return [self.value((*way, str(place))) for place in range(number)]
        if kind == "extension":
            return self._extension(way, number)
        if kind == "text" and number <= MAX_TEXT_BYTES:
            try:
                return read_exactly(self.stream, number).decode()
            except UnicodeError:
                raise ValueError("has a key or a string that is not UTF-8") from None
        if kind in ("text", "bytes"):
            self._pass_over(way, number)
        return number if kind in ("signed", "unsigned") else None

    def _head(self) -> tuple[str, int]:
        """Gives the kind of the next value, and its length, or the value itself if it is an integer."""
        (tag,) = read_exactly(self.stream, 1)
        if tag in SHORT_TAGS:
            return SHORT_TAGS[tag]
        if tag not in TAGS:
            raise ValueError("has a byte that begins no value")
        kind, width = TAGS[tag]
        return kind, int.from_bytes(read_exactly(self.stream, width), signed=kind == "signed")

    def _map(self, way: tuple[str, ...], count: int) -> Any:
        first, items = len(self.header.tensors), {}
        for _ in range(count):
            key = self.value((*way, ""))
            if not isinstance(key, str | int) or key in items:
                raise ValueError("has a key that is no string, or one key twice")
            items[key] = self.value((*way, str(key)))
        if CHUNKED not in items:
            if len(items) == 3 and all(isinstance(items.get(key), dict) for key in ("shape", "chunks")):
                raise ValueError("has an array in chunks whose mark is damaged")
            return items
        try:
            shape, chunks = (list(_in_order(items[key])) for key in ("shape", "chunks"))
            joined = _joined(_name(way), sizes(shape), chunks)
        except (LookupError, TypeError, AttributeError):
            raise ValueError("has an array whose chunks do not make up its shape") from None
        self.header.tensors[first:] = [joined]
        return joined

    def _extension(self, way: tuple[str, ...], size: int) -> Tensor | None:
        (code,) = read_exactly(self.stream, 1)
        start = self.stream.tell()
        if code not in (ARRAY, SCALAR):
            self._pass_over(way, size, is_known=code == COMPLEX)
            return None
        if self._head() != ("list", 3):
            raise ValueError("has an array without a shape, a dtype and bytes")
        self.has_met_an_array = True
        inside = (*way, "")  # which counts as a level of nesting
        shape, named = sizes(self.value(inside)), self.value(inside)
        kind, length = self._head()
        offset, name, dtype = self.stream.tell(), _name(way), numpy_dtype(str(named))
        if kind != "bytes" or offset + length != start + size:
            raise ValueError("has an array whose length is not that of its parts")
        tensor = None
        if not dtype:
            self.header.skipped.append(Skipped(f"{name}: its values are {named!s:.100}, which is not read", True))
        elif dtype.size(math.prod(shape)) != length or not limits.is_possible(shape, dtype.size(1)):
            raise ValueError(f"has {length:,} bytes for {name}, whose shape is {list(shape)}")
        else:
            extent, is_there = Extent(self.whole.version, offset), offset + length <= self.whole.size
            tensor = Tensor(name, dtype, shape, (extent,), is_readable=is_there)
            self.header.tensors.append(tensor)
        self._skip(length)
        return tensor

    def _pass_over(self, way: tuple[str, ...], size: int, is_known: bool = False) -> None:
        self._skip(size)
        if not is_known:
            reason = f"{_name(way)}: {counted(size, 'byte')} that are no array of Flax's"
            self.header.skipped.append(Skipped(reason, has_numbers=size >= MIN_UNKNOWN_BYTES))

    def _skip(self, size: int) -> None:
        if self.stream.seek(size, io.SEEK_CUR) > self.whole.size:
            raise EOFError


def _name(way: tuple[str, ...]) -> str:
    name = ".".join(way) or "array"
    if len(name) > limits.MAX_KEY_CHARACTERS:
        raise limits.beyond(limits.MAX_KEY_CHARACTERS, "characters in a name")
    return name


def _in_order(numbered: dict[str, Any]) -> Iterator[Any]:
    return (numbered[str(place)] for place in range(len(numbered)))


def _joined(name: str, shape: tuple[int, ...], chunks: list[Tensor]) -> Tensor:
    """Makes one array of flat chunks, or raises LookupError if they do not fill its shape."""
    dtype, extents, done = chunks[0].dtype, [], 0
    if not shape or 0 in shape or sum(chunk.count for chunk in chunks if chunk.dtype is dtype) != math.prod(shape):
        raise LookupError
    for chunk in chunks:
        source, offset, _, _ = chunk.extents[0]
        for box in boxes_of(shape, done, done + chunk.count):
            extents.append(Extent(source, offset, None, box))
            offset += dtype.size(math.prod(map(len, box)))
        done += chunk.count
    return Tensor(name, dtype, shape, tuple(extents))
