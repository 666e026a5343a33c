"""The kernels that make a dense array of plain values: from a strided one, and from quantised weights."""

import numpy as np
from numba import cuda

from tensorcheck.devices.cuda.geometry import DECODED_VALUES
from tensorcheck.devices.jit import Function, codec
from tensorcheck.devices.jit.decoding import range_decoder
from tensorcheck.devices.jit.intrinsics import load, store
from tensorcheck.devices.jit.lanes import Machine
from tensorcheck.devices.jit.tables import byte_offset
from tensorcheck.encodings.quantised import Decoder
from tensorcheck.formulas.scalar import smaller


def gather(width: int) -> Function:
    """A thread copies one value."""
    pattern = codec.pattern_of_width(width)

    def kernel(buffer: int, address: int, axes: int, rank: int, first: int, count: int) -> None:
        i = cuda.grid(1)
        if i < count:
            store(buffer, i, load(address + byte_offset(first + i, axes, rank), 0, pattern))

    return kernel


def decode(decoder: Decoder) -> Function:
    """A thread decodes a stretch of the positions to F32. It may cross rows."""
    decode_range = range_decoder(decoder, Machine(is_gpu=True, has_halves=False, has_short_tables=False))

    def kernel(inputs: int, first: int, count: int, out: int) -> None:
        done = np.int64(cuda.grid(1)) * DECODED_VALUES
        if done < count:
            decode_range(inputs, first + done, smaller(count - done, DECODED_VALUES), out + 4 * done)

    return kernel
