"""Copies part of a strided array into a dense buffer."""

import numpy as np
from numba import cuda

from tensorcheck.devices.cuda.kernels import cuda_jit
from tensorcheck.devices.jit import Function
from tensorcheck.devices.jit.intrinsics import load, store
from tensorcheck.devices.jit.strides import byte_offset


def kernel(width: int) -> Function:
    pattern = np.dtype(f"u{width}").type

    @cuda_jit
    def gather(buffer: int, address: int, axes: int, rank: int, first: int, count: int) -> None:
        i = cuda.grid(1)
        if i < count:
            store(buffer, i, load(address + byte_offset(first + i, axes, rank), 0, pattern))

    return gather
