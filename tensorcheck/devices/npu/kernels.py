"""The NPU's two kernels. Each returns whether its arithmetic met or made a value that is not finite."""

from typing import Any

import numpy as np

from tensorcheck.devices.cpu.kernels.loops import in_lanes
from tensorcheck.devices.jit import Function, codec, inline
from tensorcheck.devices.jit.intrinsics import load, store
from tensorcheck.devices.jit.terms import as_float, terms, unchanged
from tensorcheck.devices.workspace import Variant
from tensorcheck.dtypes import F32, DType
from tensorcheck.formulas.finiteness import is_not_finite


def elementwise(variant: Variant) -> Function:
    """Of up to three inputs and two attributes. Only Select, which is not arithmetic, has a third input."""
    dtypes, lift = variant.operands, inline(variant.formula.lift or unchanged)
    read_x, read_y, read_z = (_reader(dtypes[min(i, len(dtypes) - 1)]) for i in range(3))
    inputs, attributes = len(dtypes), lift.__code__.co_argcount - len(dtypes)
    encode, decode, saturate = codec.encoder(variant.result), _decoder(variant.result), _saturator(variant.result)

    @inline
    def step(overflowed: bool, i: int, context: Any) -> Any:
        x, y, z, out, given = context
        a, b, c = read_x(x, i), read_y(y, i), read_z(z, i)
        bits = encode(lift(*(a, b, c)[:inputs] + given[:attributes]))
        store(out, i, bits)
        return overflowed | is_not_finite(a) | is_not_finite(b) | is_not_finite(decode(bits))

    widths = tuple(dtype.size(1) for dtype in (*(dtypes[min(i, inputs - 1)] for i in range(3)), variant.result))

    def kernel(first: int, stop: int, x: int, y: int, z: int, out: int, saturates: int, a: float, b: float) -> int:
        x, y, z, out = x + first * widths[0], y + first * widths[1], z + first * widths[2], out + first * widths[3]
        overflowed = in_lanes(step, False, stop - first, (x, y, z, out, (a, b)))
        saturate(out, stop - first if overflowed and saturates else 0)
        return int(overflowed)

    return kernel


def reduction(variant: Variant) -> Function:
    """Each row of one or two inputs to a float32, by way of float64."""
    (evaluate, _, merge, start, finish), read, saturate = terms(variant), _reader(variant.operands[0]), _saturator(F32)

    @inline
    def step(total: float, i: int, context: Any) -> Any:
        x, y, first = context
        return merge(total, evaluate(read(x, first + i), read(y, first + i), (0.0,)))

    @inline
    def watch(overflowed: bool, i: int, context: Any) -> Any:
        return overflowed | is_not_finite(read(context[0], i)) | is_not_finite(read(context[1], i))

    def kernel(rows: int, length: int, x: int, y: int, out: int, saturates: int, divisor: float) -> int:
        overflowed = in_lanes(watch, False, rows * length, (x, y))
        for row in range(rows):
            result: Any = np.float32(finish(in_lanes(step, start, length, (x, y, row * length)), (divisor,)))
            store(out, row, result)
            overflowed |= is_not_finite(result)
        saturate(out, rows if overflowed and saturates else 0)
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
    pattern, magnitude = codec.pattern_type(dtype), codec.magnitude_mask(dtype)
    infinity = ((1 << dtype.exponent) - 1) << dtype.mantissa

    @inline
    def saturate(address: int, count: int) -> None:
        for i in range(count):
            bits = np.int64(load(address, i, pattern))
            size = bits & magnitude
            store(address, i, pattern(bits if size < infinity else bits - 1 if size == infinity else 0))

    return saturate
