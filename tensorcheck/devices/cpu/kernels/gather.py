"""Copies part of a strided array into a dense buffer."""

from functools import cache

import numpy as np

from tensorcheck.devices.jit import Function, inline
from tensorcheck.devices.jit.intrinsics import load, store
from tensorcheck.devices.jit.strides import AXIS, byte_offset
from tensorcheck.formulas.scalar import smaller


@cache
def kernel(width: int) -> Function:
    pattern = np.dtype(f"u{width}").type

    @inline
    def gather(buffer: int, address: int, axes: int, rank: int, first: int, count: int) -> int:
        last, done = load(axes, 0, AXIS), 0
        while done < count:
            start = address + byte_offset(first + done, axes, rank)
            run = smaller(last.length - (first + done) % last.length, count - done)
            if last.stride == width:  # which vectorises
                for i in range(run):
                    store(buffer, done + i, load(start, i, pattern))
            else:
                for i in range(run):
                    store(buffer, done + i, load(start + i * last.stride, 0, pattern))
            done += run
        return 0

    return gather
