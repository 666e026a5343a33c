"""What numba-cuda has no API for. All of the project's PTX is in this file."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.cuda.extending import overload

from tensorcheck.devices.jit import Function, codec
from tensorcheck.devices.jit.intrinsics import Definition, intrinsic

I1, I32, I64 = map(ir.IntType, (1, 32, 64))
BUTTERFLY = 3  # the mode of NVVM's shuffle in which lane i reads lane i ^ distance


def _ptx(builder: Any, result: Any, text: str, constraints: str, arguments: Any, side_effect: bool = False) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(ir.InlineAsm(kind, text, constraints, side_effect=side_effect), arguments)


@intrinsic
def load16(_: Any, address: Any) -> Definition:
    """Four words from a 16-byte aligned address that no thread writes. Narrow loads get a quarter of the bandwidth."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        text = "ld.global.nc.v4.u32 {$0,$1,$2,$3}, [$4];"
        words = _ptx(builder, ir.LiteralStructType([I32] * 4), text, "=r,=r,=r,=r,l", arguments, side_effect=True)
        return context.make_tuple(builder, signature.return_type, [builder.extract_value(words, k) for k in range(4)])

    return types.UniTuple(types.uint32, 4)(types.int64), generate


@intrinsic
def exchange(_: Any, value: Any, distance: Any) -> Definition:
    """The number or record that lane `lane ^ distance` holds. The whole warp must take part."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.LiteralStructType([I32, I1]), [I32] * 5)
        shuffle = builder.module.declare_intrinsic("llvm.nvvm.shfl.sync.i32", (), kind)
        distance = builder.trunc(arguments[1], I32)

        def word(x: Any) -> Any:
            return builder.extract_value(builder.call(shuffle, (I32(-1), I32(BUTTERFLY), x, distance, I32(31))), 0)

        def whole(x: Any) -> Any:
            if isinstance(x.type, ir.Aggregate):
                for k in range(len(x.type)):
                    x = builder.insert_value(x, whole(builder.extract_value(x, k)), k)
                return x
            if x.type in (I32, ir.FloatType()):
                return builder.bitcast(word(builder.bitcast(x, I32)), x.type)
            bits = builder.bitcast(x, I64)
            halves = bits, builder.lshr(bits, I64(32))
            low, high = (builder.zext(word(builder.trunc(half, I32)), I64) for half in halves)
            return builder.bitcast(builder.or_(low, builder.shl(high, I64(32))), x.type)

        return whole(arguments[0])

    return value(value, types.int64), generate


@intrinsic
def _extend_half(_: Any, bits: Any) -> Definition:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _ptx(builder, ir.FloatType(), "cvt.f32.f16 $0, $1;", "=f,h", arguments)

    return types.float32(types.uint16), generate


def _replace(function: Function, replacement: Function) -> None:
    overload(function, target="cuda", strict=False, jit_options={"forceinline": True})(lambda *_: replacement)


_replace(codec.widen_half, lambda bits: _extend_half(bits))
