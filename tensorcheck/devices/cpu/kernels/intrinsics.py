"""What the CPU does its own way."""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import overload

from tensorcheck.devices.cpu.compiler import target
from tensorcheck.devices.jit import Function, codec
from tensorcheck.devices.jit.intrinsics import Definition, intrinsic, reinterpret

pread = types.ExternalFunction("pread", types.int64(types.int32, types.int64, types.int64, types.int64))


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
