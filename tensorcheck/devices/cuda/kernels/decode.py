"""Decodes quantised values to F32. Each thread takes a stretch of the positions, which may cross rows."""

import numpy as np
from numba import cuda

from tensorcheck.devices.cuda.geometry import DECODED_VALUES
from tensorcheck.devices.cuda.kernels import cuda_jit
from tensorcheck.devices.jit import Function
from tensorcheck.devices.jit.decoding import range_decoder
from tensorcheck.devices.jit.lanes import Machine
from tensorcheck.encodings.quantised import Decoder
from tensorcheck.formulas.scalar import smaller


def kernel(decoder: Decoder) -> Function:
    decode_range = range_decoder(decoder, Machine(is_gpu=True, has_halves=False, has_short_tables=False))

    @cuda_jit
    def decode(inputs: int, first: int, count: int, out: int) -> None:
        done = np.int64(cuda.grid(1)) * DECODED_VALUES
        if done < count:
            decode_range(inputs, first + done, smaller(count - done, DECODED_VALUES), out + 4 * done)

    return decode
