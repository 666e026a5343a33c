"""What the CPU does its own way."""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import overload

from tensorcheck.devices.cpu.compiler import target
from tensorcheck.devices.jit import Function, codec
from tensorcheck.devices.jit.intrinsics import Definition, intrinsic, reinterpret

pread = types.ExternalFunction("pread", types.int64(types.int32, types.int64, types.int64, types.int64))


def vectorised(lanes: int) -> Function:
    """`repeat(step, state, count, context)` does `state = step(state, i, context)` for each i below `count`.

    It takes `lanes` steps at once, where LLVM by itself takes only as many as a register holds of the widest type.
    Sums that are carried from step to step may be regrouped. No other arithmetic gets that freedom.
    """

    @intrinsic
    def repeat(typing: Any, step: Any, state: Any, count: Any, context: Any) -> Definition:
        step_signature = typing.resolve_function_type(step, (state, types.int64, context), {})
        assert step_signature.return_type == state

        def generate(target: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            call, (_, start, count_value, context_value) = target.get_function(step, step_signature), arguments
            slot = cgutils.alloca_once_value(builder, start)
            with cgutils.for_range(builder, count_value) as loop:
                builder.store(call(builder, (builder.load(slot), loop.index, context_value)), slot)
                latch = builder.block
            width = builder.module.add_metadata(["llvm.loop.vectorize.width", ir.IntType(32)(lanes)])
            hints = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
            hints.operands = hints, width  # a loop's hints begin with a reference to themselves
            latch.terminator.set_metadata("llvm.loop", hints)
            return builder.load(slot)

        return state(step, state, types.int64, context), generate

    return repeat


@intrinsic
def _extend_half(_: Any, bits: Any) -> Definition:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.uint16), generate


def _widen_half(bits: Any) -> Function:
    def by_instruction(bits: int) -> Any:
        return _extend_half(bits)

    def by_arithmetic(bits: int) -> Any:
        sign, magnitude = (bits & 0x8000) << 16, (bits & 0x7FFF) << 13
        top_exponent = 0x7F800000 if bits & 0x7C00 == 0x7C00 else 0
        return reinterpret(np.uint32(sign | top_exponent | magnitude), np.float32) * np.float32(2.0 ** (127 - 15))

    # Without F16C, LLVM would call a helper of the compiler's runtime, which is not linked.
    lacks_instruction = binding.get_process_triple().startswith("x86") and "+f16c" not in target()[1]
    return by_arithmetic if lacks_instruction else by_instruction


overload(codec.widen_half, target="cpu", strict=False, jit_options={"forceinline": True})(_widen_half)
