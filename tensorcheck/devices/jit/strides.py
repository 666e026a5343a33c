"""Finding the values of a strided array."""

from typing import NamedTuple

from tensorcheck.devices.jit import inline
from tensorcheck.devices.jit.intrinsics import load


class Axis(NamedTuple):
    length: int
    stride: int  # bytes


AXIS = Axis(0, 0)


@inline
def byte_offset(position: int, axes: int, rank: int) -> int:
    """Where the value at a row-major position lies. `axes` is the address of a table that begins with the last axis."""
    offset = 0
    for i in range(rank):
        axis = load(axes, i, AXIS)
        rest = position // axis.length
        offset += (position - rest * axis.length) * axis.stride
        position = rest
    return offset
