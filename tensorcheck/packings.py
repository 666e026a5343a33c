"""Undoes each way in which bytes are packed. All of them can only be read in order."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self

from zlib_ng import zlib_ng

from tensorcheck.records.tensors import Packing

MAX_VARINT_BYTES = 10


class Unpacker(Protocol):
    def unpack(self, packed: memoryview, most: int) -> tuple[bytes, int]:
        """Gives the next bytes, up to `most`, and says how many it took. It takes and gives nothing at a break."""

    def copy(self) -> Self: ...


def unpacker(packing: Packing) -> Unpacker:
    if packing == "deflate":
        return _Inflater(zlib_ng.decompressobj(-zlib_ng.MAX_WBITS))
    if packing == "text":
        return _Stateless(_from_text)
    width = int(packing.removeprefix("varint"))
    return _Stateless(lambda packed, most: _from_varints(packed, most, width))


@dataclass
class _Inflater:
    decompressor: Any

    def unpack(self, packed: memoryview, most: int) -> tuple[bytes, int]:
        if self.decompressor.eof:
            return b"", 0
        try:
            data = self.decompressor.decompress(packed, most)
        except zlib_ng.error:  # type: ignore[misc]  # its stub has it as an instance
            return b"", 0
        return data, len(packed) - len(self.decompressor.unconsumed_tail)

    def copy(self) -> "_Inflater":
        return _Inflater(self.decompressor.copy())


@dataclass
class _Stateless:
    function: Callable[[memoryview, int], tuple[bytes, int]]

    def unpack(self, packed: memoryview, most: int) -> tuple[bytes, int]:
        return self.function(packed, most)

    def copy(self) -> Self:
        return self


def _from_text(packed: memoryview, most: int) -> tuple[bytes, int]:
    """Turns UTF-8 into Latin-1. A character takes one or two bytes, so `most` + 1 bytes hold at least one."""
    try:
        text, taken = codecs.utf_8_decode(packed[: most + 1], "strict", False)
        return text[:most].encode("latin-1"), taken - len(text[most:].encode())
    except UnicodeError:
        return b"", 0


def _from_varints(packed: memoryview, most: int, width: int) -> tuple[bytes, int]:
    """Decodes protobuf's integers. Each byte holds 7 bits, the lowest first, and its top bit says that more follow."""
    import numpy as np

    data = np.frombuffer(packed, np.uint8)
    stops = np.flatnonzero(data < 0x80)[: most // width] + 1
    lengths = np.diff(stops, prepend=0)
    if not len(stops) or lengths.max() > MAX_VARINT_BYTES:
        return b"", 0
    starts, values = stops - lengths, np.zeros(len(stops), np.uint64)
    for place in range(min(lengths.max(), width * 8 // 7 + 1)):
        bits = data.take(starts + place, mode="clip") & 0x7F
        values |= (bits * (lengths > place)).astype(np.uint64) << np.uint64(7 * place)
    return values.astype(f"<u{width}").tobytes(), int(stops[-1])
