"""Loading and storing `size` neighbouring values at once. Only packs of one may be strided or unaligned."""

from functools import cache
from typing import Any

import numpy as np

from tensorcheck.devices.cuda.kernels.intrinsics import store_words, word_loader
from tensorcheck.devices.jit import Function, codec, inline
from tensorcheck.devices.jit.intrinsics import store, tabulated, unrolled
from tensorcheck.devices.jit.tables import byte_offset
from tensorcheck.devices.workspace import Variant
from tensorcheck.dtypes import DType


@cache
def pack_loader(dtype: DType, size: int) -> tuple[Function, Function]:
    """`load(operand, position)` gives a pack, and `pick(pack, k)` one of its values."""
    if size == 1:
        read = codec.reader(dtype)

        @inline
        def load_one(operand: Any, position: int) -> Any:
            address, axes, rank = operand
            if rank:
                address, position = address + byte_offset(position, axes, rank), 0
            return read(address, position)

        return load_one, inline(lambda value, _k: value)
    bits, width, decode, pattern = dtype.bits, dtype.size(1), codec.decoder(dtype), codec.pattern_type(dtype)
    load_words = word_loader(size * width // 4)

    @inline
    def load_pack(operand: Any, position: int) -> Any:
        return load_words(operand[0] + position * width)

    @inline
    def pick(words: Any, k: int) -> Any:
        word, shift = k * bits >> 5, k * bits & 31  # since a word has 32 bits
        return decode(pattern(words[word] >> shift))

    return load_pack, pick


def pack_storer(variant: Variant, size: int) -> Function:
    """`store(out, position, patterns)`"""
    if size == 1 or variant.reduces:
        return inline(lambda out, position, patterns: store(out, position, patterns[0]))
    bits, width, per_word = variant.result.bits, variant.result.size(1), 32 // variant.result.bits
    tabulate, repeat = tabulated(size // per_word), unrolled(per_word)

    @inline
    def add_pattern(word: Any, k: int, context: Any) -> Any:
        patterns, first = context
        return np.uint32(word | np.uint32(patterns[first + k] << bits * k))

    @inline
    def word(i: int, patterns: Any) -> Any:
        return repeat(add_pattern, np.uint32(0), (patterns, i * per_word))

    @inline
    def store_pack(out: int, position: int, patterns: Any) -> None:
        store_words(out + position * width, tabulate(word, patterns))

    return store_pack
