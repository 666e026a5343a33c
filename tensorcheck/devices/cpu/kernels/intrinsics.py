"""What the CPU does its own way."""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import overload

from tensorcheck.devices.cpu.compiler import target
from tensorcheck.devices.jit import INLINED, Function, codec
from tensorcheck.devices.jit.codec import HALF, HALF_TO_SINGLE, SINGLE, WIDENING
from tensorcheck.devices.jit.intrinsics import Definition, instruction, intrinsic, load, reinterpret
from tensorcheck.dtypes import F16, F32
from tensorcheck.formulas import scalar

LANES = 16  # float32 values in the widest register


@intrinsic
def in_lanes(typing: Any, step: Any, state: Any, count: Any, context: Any) -> Definition:
    """Does `state = step(state, i, context)` for each i below `count`, and gives the last state.

    It takes `LANES` steps at once, where LLVM by itself takes only as many as a register holds of the widest type.
    Sums that are carried from step to step may be regrouped. No other arithmetic gets that freedom.
    """
    step_signature = typing.resolve_function_type(step, (state, types.int64, context), {})
    assert step_signature.return_type == state

    def generate(target: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        call, (_, start, count_value, context_value) = target.get_function(step, step_signature), arguments
        slot = cgutils.alloca_once_value(builder, start)
        with cgutils.for_range(builder, count_value) as loop:
            builder.store(call(builder, (builder.load(slot), loop.index, context_value)), slot)
            latch = builder.block
        width = builder.module.add_metadata(["llvm.loop.vectorize.width", ir.IntType(32)(LANES)])
        hints = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
        hints.operands = hints, width  # a loop's hints begin with a reference to themselves
        latch.terminator.set_metadata("llvm.loop", hints)
        return builder.load(slot)

    return state(step, state, types.int64, context), generate


@instruction(types.none(types.int64))
def prefetch(builder: Any, address: Any) -> None:
    """Starts to read a line into the L2 cache. Any address is safe."""
    word, pointer = ir.IntType(32), builder.inttoptr(address, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
    for_reading, keep_in_l2, is_data = word(0), word(2), word(1)
    callee = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(callee, (pointer, for_reading, keep_in_l2, is_data))


@instruction(types.int64(*[types.int64] * 5))
def call_at(builder: Any, function: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Calls the C function at an address, which takes up to four integers and gives one. All travel in registers."""
    kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 4)
    return builder.call(builder.inttoptr(function, kind.as_pointer()), (a, b, c, d))


@instruction(types.int64(*[types.int64] * 5))
def call_read_file(builder: Any, function: Any, handle: Any, buffer: Any, size: Any, offset: Any) -> Any:
    """Calls Windows' `ReadFile` at an address, and gives what `pread` would. The offset goes in an OVERLAPPED."""
    word, flag = ir.IntType(64), ir.IntType(32)
    overlapped = ir.ArrayType(word, 4)([0] * 4)
    place = cgutils.alloca_once_value(builder, builder.insert_value(overlapped, offset, 2))
    done = cgutils.alloca_once_value(builder, flag(0))
    kind = ir.FunctionType(flag, [word, word, flag, done.type, place.type])
    arguments = handle, buffer, builder.trunc(size, flag), done, place
    has_read = builder.call(builder.inttoptr(function, kind.as_pointer()), arguments)
    return builder.select(cgutils.is_not_null(builder, has_read), builder.zext(builder.load(done), word), word(-1))


@instruction(types.float32(types.uint16))
def _extend_half(builder: Any, bits: Any) -> Any:
    return builder.fpext(builder.bitcast(bits, ir.HalfType()), ir.FloatType())


@instruction(types.uint16(types.float32))
def _truncate_to_half(builder: Any, x: Any) -> Any:
    return builder.bitcast(builder.fptrunc(x, ir.HalfType()), ir.IntType(16))


@instruction(types.float32(types.float32, types.float32))
def _multiply(builder: Any, a: Any, b: Any) -> Any:
    return builder.fmul(a, b, flags=["nsz"])  # Numba adds "contract" only where it finds no flag


def _widen_half_by_arithmetic(bits: int) -> Any:
    """Moves the fields to their places in a float32. The product corrects the bias, of subnormals too."""
    sign, magnitude = (bits & HALF.sign) << 16, (bits & HALF.magnitude) << WIDENING
    top_exponent = SINGLE.infinity if bits & HALF.infinity == HALF.infinity else 0
    return reinterpret(np.uint32(sign | top_exponent | magnitude), np.float32) * np.float32(HALF_TO_SINGLE)


_REBIAS = (F32.bias - F16.bias) << F32.mantissa
_UNDER_HALF_A_STEP = (1 << WIDENING - 1) - 1  # adding it and the last bit that is kept rounds to even
_LEAST_NORMAL, _OVERFLOW = 2.0 ** (1 - F16.bias), 2.0 ** (1 + F16.bias)
_SUBNORMAL_BITS = (2 << F16.mantissa) - 1  # with one for a carry


def _narrow_to_half_by_arithmetic(x: Any) -> Any:
    sign, size = reinterpret(x, np.uint32) >> 16 & HALF.sign, abs(x)
    rebiased = reinterpret(size, np.int32) - _REBIAS
    normal = (rebiased + _UNDER_HALF_A_STEP + (rebiased >> WIDENING & 1)) >> WIDENING
    subnormal = reinterpret(size + np.float32(0.5), np.int32) & _SUBNORMAL_BITS  # 0.5's last place is F16's least value
    beyond = HALF.infinity if size == size else HALF.nan
    return np.uint16(sign | (subnormal if size < _LEAST_NORMAL else normal if size < _OVERFLOW else beyond))


_ONE, _LEAST, _ROUNDER = np.float32(1), np.float32(-100), np.float32(1.5 * 2**F32.mantissa + F32.bias)
# A least-squares fit of (2^r - 1) / r, for r from -1/2 to 1/2.
_C1, _C2, _C3, _C4, _C5, _C6 = map(
    np.float32, (0.69314718, 0.24022648, 0.05550329, 0.009618374, 0.001339985, 0.000153707)
)


def _exp2(x: Any) -> Any:
    """2^x in float32. Adding the rounder leaves the biased exponent of the nearest power of two in the low bits."""
    bounded = _LEAST if x < _LEAST else x
    shifted = bounded + _ROUNDER
    r = bounded - (shifted - _ROUNDER)
    series = _ONE + r * (_C1 + r * (_C2 + r * (_C3 + r * (_C4 + r * (_C5 + r * _C6)))))
    power = reinterpret(np.uint32(reinterpret(shifted, np.uint32) << SINGLE.mantissa_bits), np.float32)
    return _multiply(series, power)


def _replace(function: Function, replacement: Function) -> None:
    overload(function, target="cpu", strict=False, jit_options=INLINED)(lambda *_: replacement)


# Without F16C, LLVM would call helpers of the compiler's runtime, which is not linked.
HAS_HALVES = not binding.get_process_triple().startswith("x86") or "+f16c" in target()[1]
if HAS_HALVES:
    _replace(codec.widen_half, lambda bits: _extend_half(bits))
    _replace(codec.narrow_to_half, lambda x: _truncate_to_half(x))
else:
    _replace(codec.widen_half, _widen_half_by_arithmetic)
    _replace(codec.narrow_to_half, _narrow_to_half_by_arithmetic)
_replace(scalar.entry_of, lambda table, index: load(np.int64(table), np.int64(index), np.float64))
_replace(scalar.quotient, lambda a, b: a / b)
_replace(scalar.larger_known, scalar.larger_known)
_replace(scalar.unfused_product, lambda a, b: _multiply(a, b))
_replace(scalar.rough_exp2, _exp2)
