"""Loads words, and fields of bits, into lanes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from llvmlite import ir

from tensorcheck import dtypes
from tensorcheck.devices.jit import codec
from tensorcheck.devices.jit.lanes import I8, I32, I64, WIDTH, Builder, Lanes, joined
from tensorcheck.dtypes import DType


@dataclass
class Bytes:
    """Memory from an address on, which need not be aligned."""

    address: Lanes
    offset: int = 0  # is kept apart, so that it ends up in the instruction that loads

    @classmethod
    def constant(cls, builder: Builder, name: str, data: bytes) -> "Bytes":
        """Puts a table into the kernel's code."""
        if name not in builder.module.globals:
            kind = ir.ArrayType(I8, len(data))
            table = ir.GlobalVariable(builder.module, kind, name, addrspace=int(builder.machine.is_gpu))
            table.initializer, table.global_constant, table.linkage = kind(bytearray(data)), True, "internal"
        table = builder.module.globals[name]
        pointer = builder.addrspacecast(table, table.value_type.as_pointer()) if builder.machine.is_gpu else table
        return cls(Lanes.of(builder, [builder.ptrtoint(pointer, I64)]))

    def at(self, offset: "Lanes | int") -> "Bytes":
        if isinstance(offset, int):
            return Bytes(self.address, self.offset + offset)
        return Bytes(self.address + offset, self.offset)

    def split(self, *sizes: int) -> list["Bytes"]:
        """Gives the members of a structure, which have these sizes in bytes."""
        return [self.at(offset) for offset in accumulate(sizes[:-1], initial=0)]

    def number(self, index: int) -> Lanes:
        """Gives an entry of a table of 64-bit integers."""
        return Lanes(self.address.builder, [self._load(8 * index, I64, 1)])

    def words(self, count: int, size: int = 1) -> Lanes:
        """Gives unsigned integers of `size` bytes each."""
        starts = range(0, count, WIDTH)
        vectors = [self._load(size * i, ir.IntType(8 * size), min(WIDTH, count - i)) for i in starts]
        return Lanes(self.address.builder, vectors).converted("zext", I32)

    def half(self) -> Lanes:
        return self.words(1, 2).as_halves()

    def rows(self, indices: Lanes, count: int, size: int = 1) -> Lanes:
        """Gives `count` words for each index, from a table whose rows have that many."""
        builder = self.address.builder
        offsets = (Lanes.of(builder, [builder.zext(index, I64)]) * (count * size) for index in indices.scalars())
        rows = (Lanes(builder, [self.at(offset)._load(0, ir.IntType(8 * size), count)]) for offset in offsets)
        return joined(rows).converted("zext", I32)

    def fields(self, starts: Sequence[int], bits: int) -> Lanes:
        """Gives the fields that start at these bits, where bit 0 is the lowest of the first byte."""
        return joined(self._vector_of(starts[i : i + WIDTH], bits) for i in range(0, len(starts), WIDTH))

    def planes(self, count: int, bits: int, run: int = 1) -> Lanes:
        """Gives fields of which `run` lie at one place in neighbouring bytes, and the next ones above them."""
        each = 8 // bits
        places = ((i // (run * each) * run + i % run, i // run % each) for i in range(count))
        return self.fields([8 * byte + bits * place for byte, place in places], bits)

    def _vector_of(self, starts: Sequence[int], bits: int) -> Lanes:
        first, last = min(starts) // 8, (max(starts) + bits - 1) // 8
        starts = [start - 8 * first for start in starts]
        if all(start % 32 + bits <= 32 for start in starts) and last - first < len(starts) - 1:
            # Words that are shuffled take one instruction, and bytes two.
            return fields_of(self.at(first).words(1 << ((last - first) // 4).bit_length(), 4), starts, bits)
        data = self.at(first).words(1 << (last - first).bit_length())
        fields = data.take(start // 8 for start in starts)
        if any(start % 8 + bits > 8 for start in starts):
            fields |= data.take((start + bits - 1) // 8 for start in starts) << 8
        return (fields >> [start % 8 for start in starts]).low_bits(bits)

    def _load(self, offset: int, kind: Any, count: int) -> Any:
        builder = self.address.builder
        address = builder.add(self.address.scalar, I64(self.offset + offset))
        return builder.load(builder.inttoptr(address, ir.VectorType(kind, count).as_pointer()), align=1)


def fields_of(words: Lanes, starts: Sequence[int], bits: int) -> Lanes:
    """Gives fields that each lie within one word of 32 bits."""
    return (words.take(start // 32 for start in starts) >> [start % 32 for start in starts]).low_bits(bits)


def numbers_in(words: Lanes, dtype: DType) -> Lanes:
    """Gives the numbers of which these are the bit patterns. Integers stay integers."""
    match dtype:
        case dtypes.F32 | dtypes.BF16:
            return (words << 32 - dtype.bits).as_singles()
        case dtypes.F16 | dtypes.F8_E5M2:
            return (words << 16 - dtype.bits).as_halves()
        case dtypes.F8_E8M0:
            powers = words.choose("==", 0, codec.E8M0_LEAST, words << dtypes.F32.mantissa).as_singles()
            return words.choose("==", codec.magnitude_mask(dtype), math.nan, powers)
        case dtypes.F6_E2M3:  # whose sign and magnitude are moved to where F16 has them
            sign = (words & codec.masks(dtype).sign) << dtypes.F16.bits - dtype.bits
            magnitude = (words & codec.magnitude_mask(dtype)) << dtypes.F16.mantissa - dtype.mantissa
            return (sign | magnitude).as_halves() * 2.0 ** (dtypes.F16.bias - dtype.bias)
        case DType(exponent=4, mantissa=3):
            halves = (words.signed_bytes() << codec.E4M3_SHIFT & codec.E4M3_MASK).as_halves()
            finite, (mask, nan) = halves * 2.0 ** (dtypes.F16.bias - dtype.bias), codec.lone_nan(dtype)
            return (words & mask).choose("==", nan, math.nan, finite)
    return words.signed_bytes() if dtype is dtypes.I8 else words
