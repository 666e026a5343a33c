"""The kernels that compare two arrays, and that count one array's values into bins."""

from typing import Any

import numpy as np

from tensorcheck.devices.cpu.kernels.intrinsics import in_lanes, prefetch
from tensorcheck.devices.cpu.workspace import WORDS
from tensorcheck.devices.jit import Function, codec, inline
from tensorcheck.devices.jit.intrinsics import load, store
from tensorcheck.devices.jit.pairs import Loops, comparer
from tensorcheck.devices.workspace import Pairing
from tensorcheck.dtypes import DType
from tensorcheck.formulas import Fold
from tensorcheck.formulas.histogram import Bins, bin_of
from tensorcheck.formulas.scalar import smaller

BLOCK = 2048  # pairs, which stay in the L1 cache from one pass to the next
HEAD_START, PREFETCH_STEP = 256, 32  # values, of the block after the next
WORD_MASK = WORDS - 1


def compare(pairing: Pairing) -> Function:
    """Leaves a record for each row from `first` up to `stop`."""
    read_x, read_y, x_bits, y_bits = codec.reader(pairing.x), codec.reader(pairing.y), pairing.x.bits, pairing.y.bits

    def loop(fold: Fold) -> Function:
        start, lift, merge = fold

        @inline
        def add_pair(state: Any, i: int, where: Any) -> Any:
            (x, y, position, _), context = where
            return merge(state, lift(read_x(x, position + i), read_y(y, position + i), np.int32(i), context))

        @inline
        def run(block: Any, context: Any) -> Any:
            _, _, _, count = block
            return in_lanes(add_pair, start, count, (block, context))

        return run

    start, step, _, finish, _ = comparer(pairing, Loops(loop, loop, loop))

    def kernel(first: int, stop: int, x: int, y: int, length: int, out: int, a: float, b: float) -> int:
        for row in range(first, stop):
            state, end = start, (row + 1) * length
            for position in range(row * length, end, BLOCK):
                for ahead in range(position + 2 * BLOCK, position + 2 * BLOCK + HEAD_START, PREFETCH_STEP):
                    prefetch(x + (ahead * x_bits >> 3))
                    prefetch(y + (ahead * y_bits >> 3))
                state = step(state, (x, y, position, smaller(BLOCK, end - position)), (a, b))
            store(out, row, finish(state))
        return 0

    return kernel


def tally_words(dtype: DType) -> Function:
    """Puts the values of 8 or 16 bits that `count_words` has met into bins."""
    decode, pattern, bits = codec.decoder(codec.as_bytes(dtype)), codec.pattern_type(dtype), dtype.bits

    def kernel(table: int, counts: int, low: float, unit: float, scale: float, count: int) -> int:
        for word in range(WORDS):
            times = load(table, word, np.uint32)
            if times:
                for part in range(16 // bits):
                    number = bin_of(np.float64(decode(pattern(word >> part * bits))), Bins(low, unit, scale, count))
                    store(counts, number, load(counts, number, np.int64) + times)
        return 0

    return kernel


def count_words() -> Function:
    """Counts each pattern of 16 bits. Equal words would each wait for the count before, so four are taken as one."""

    @inline
    def add(table: int, word: int, times: int) -> None:
        store(table, word, np.uint32(load(table, word, np.uint32) + times))

    def kernel(x: int, words: int, table: int) -> int:
        for i in range(words >> 2):
            four = load(x, i, np.int64)
            if (four ^ four >> 16) << 16 == 0:  # each of the first three equals the next
                add(table, four & WORD_MASK, 4)
            else:
                for k in range(4):
                    add(table, load(x, 4 * i + k, np.uint16), 1)
        for i in range(words & ~3, words):
            add(table, load(x, i, np.uint16), 1)
        return 0

    return kernel


def tally(dtype: DType) -> Function:
    """Counts values into bins. Finding the bins vectorises and counting does not, so they take turns."""
    read = codec.reader(dtype)

    @inline
    def find_bin(scratch: int, i: int, where: Any) -> int:
        x, position, bins = where
        store(scratch, i, np.int32(bin_of(np.float64(read(x, position + i)), bins)))
        return scratch

    def kernel(
        x: int, length: int, counts: int, scratch: int, low: float, unit: float, scale: float, count: int
    ) -> int:
        for position in range(0, length, BLOCK):
            size = smaller(BLOCK, length - position)
            in_lanes(find_bin, scratch, size, (x, position, Bins(low, unit, scale, count)))
            for i in range(size):
                number = load(scratch, i, np.int32)
                store(counts, number, load(counts, number, np.int64) + 1)
        return 0

    return kernel
