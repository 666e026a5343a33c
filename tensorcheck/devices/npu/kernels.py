"""The NPU's kernel, which returns whether its arithmetic met or made a value that is not finite."""

from typing import Any

import numpy as np

from tensorcheck.devices.cpu.kernels.intrinsics import in_lanes
from tensorcheck.devices.jit import Function, codec, inline
from tensorcheck.devices.jit.intrinsics import load, store
from tensorcheck.devices.jit.terms import as_float, unchanged
from tensorcheck.devices.workspace import Variant
from tensorcheck.dtypes import DType
from tensorcheck.formulas.finiteness import is_not_finite


def elementwise(variant: Variant) -> Function:
    """Of up to three inputs and two attributes. Only Select, which is not arithmetic, has a third input."""
    inputs, lift = len(variant.operands), inline(variant.formula.lift or unchanged)
    attributes = lift.__code__.co_argcount - inputs
    dtypes = [variant.operands[min(i, inputs - 1)] for i in range(3)]  # the last stands in for any that it lacks
    read_x, read_y, read_z = map(_reader, dtypes)
    widths = tuple(dtype.size(1) for dtype in (*dtypes, variant.result))
    encode, decode, saturate = codec.encoder(variant.result), _decoder(variant.result), _saturator(variant.result)

    @inline
    def step(overflowed: bool, i: int, context: Any) -> Any:
        x, y, z, out, given = context
        a, b, c = read_x(x, i), read_y(y, i), read_z(z, i)
        bits = encode(lift(*(a, b, c)[:inputs] + given[:attributes]))
        store(out, i, bits)
        return overflowed | is_not_finite(a) | is_not_finite(b) | is_not_finite(decode(bits))

    def kernel(first: int, stop: int, x: int, y: int, z: int, out: int, saturates: int, a: float, b: float) -> int:
        x, y, z, out = x + first * widths[0], y + first * widths[1], z + first * widths[2], out + first * widths[3]
        overflowed = in_lanes(step, False, stop - first, (x, y, z, out, (a, b)))
        saturate(out, stop - first if overflowed and saturates else 0)
        return int(overflowed)

    return kernel


def _decoder(dtype: DType) -> Function:
    decode, to_float = codec.decoder(dtype), as_float(dtype)
    return inline(lambda bits: to_float(decode(bits)))


def _reader(dtype: DType) -> Function:
    decode, pattern = _decoder(dtype), codec.pattern_type(dtype)
    return inline(lambda address, i: decode(load(address, i, pattern)))


def _saturator(dtype: DType) -> Function:
    """`saturate(address, count)`: Inf becomes the largest value of its sign, which is one pattern below, and NaN 0."""
    pattern, (_, magnitude, infinity, _, _) = codec.pattern_type(dtype), codec.masks(dtype)

    @inline
    def saturate(address: int, count: int) -> None:
        for i in range(count):
            bits = np.int64(load(address, i, pattern))
            size = bits & magnitude
            store(address, i, pattern(bits if size < infinity else bits - 1 if size == infinity else 0))

    return saturate
