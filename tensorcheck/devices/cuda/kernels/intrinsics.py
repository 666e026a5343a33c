"""What numba-cuda has no API for. All of the project's PTX is in this file."""

from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.cuda.extending import overload

from tensorcheck.devices.jit import INLINED, Function, codec
from tensorcheck.devices.jit.intrinsics import Definition, instruction, intrinsic
from tensorcheck.formulas import scalar

I1, I32, I64 = map(ir.IntType, (1, 32, 64))
ALL_LANES, LAST_LANE = I32(-1), I32(31)
BUTTERFLY = I32(3)  # the mode of NVVM's shuffle in which lane i reads lane i ^ distance


def _ptx(builder: Any, result: Any, text: str, constraints: str, arguments: Any, side_effect: bool = False) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(ir.InlineAsm(kind, text, constraints, side_effect=side_effect), arguments)


def _vector(words: int, first: int) -> tuple[str, str]:
    """The type suffix and the operands of an instruction that moves 1, 2 or 4 words."""
    registers = ",".join(f"${first + k}" for k in range(words))
    return (f"v{words}.u32", f"{{{registers}}}") if words > 1 else ("u32", registers)


@cache
def word_loader(words: int) -> Function:
    """`load(address)`: aligned words that no thread writes.

    Narrow loads get a quarter of the bandwidth, and keeping words in L1 that are read only once costs 5% of it.
    """

    @intrinsic
    def load_words(_: Any, address: Any) -> Definition:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            text = "ld.global.nc.L1::no_allocate.{} {}, [${}];".format(*_vector(words, 0), words)
            kind = ir.LiteralStructType([I32] * words) if words > 1 else I32
            loaded = _ptx(builder, kind, text, "=r," * words + "l", arguments, side_effect=True)
            items = [builder.extract_value(loaded, k) for k in range(words)] if words > 1 else [loaded]
            return context.make_tuple(builder, signature.return_type, items)

        return types.UniTuple(types.uint32, words)(types.int64), generate

    return load_words


@intrinsic
def store_words(_: Any, address: Any, words: Any) -> Definition:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        text = "st.global.{} [$0], {};".format(*_vector(len(words), 1))
        items = [builder.extract_value(arguments[1], k) for k in range(len(words))]
        _ptx(builder, ir.VoidType(), text, "l" + ",r" * len(words), [arguments[0], *items], side_effect=True)
        return context.get_dummy_value()

    return types.none(types.int64, types.UniTuple(types.uint32, len(words))), generate


@instruction(types.int64(types.int64))
def load_fresh(builder: Any, address: Any) -> Any:
    """A word that other blocks may have written since this multiprocessor last read it."""
    return _ptx(builder, I64, "ld.volatile.global.u64 $0, [$1];", "=l,l", [address], side_effect=True)


@instruction(types.none(types.int64))
def count_one(builder: Any, address: Any) -> None:
    _ptx(builder, ir.VoidType(), "red.global.add.u64 [$0], 1;", "l", [address], side_effect=True)


@instruction(types.float32(types.float32, types.float32))
def _multiply(builder: Any, a: Any, b: Any) -> Any:
    return _ptx(builder, ir.FloatType(), "mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b])


@intrinsic
def exchange(_: Any, value: Any, distance: Any) -> Definition:
    """The number or record that lane `lane ^ distance` holds. The whole warp must take part."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.LiteralStructType([I32, I1]), [I32] * 5)
        shuffle = builder.module.declare_intrinsic("llvm.nvvm.shfl.sync.i32", (), kind)
        distance = builder.trunc(arguments[1], I32)

        def word(x: Any) -> Any:
            return builder.extract_value(builder.call(shuffle, (ALL_LANES, BUTTERFLY, x, distance, LAST_LANE)), 0)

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


def _unary(name: str, constraints: str, signature: Any, result: Any) -> Function:
    return instruction(signature)(lambda builder, x: _ptx(builder, result, f"{name} $0, $1;", constraints, [x]))


_extend_half = _unary("cvt.f32.f16", "=f,h", types.float32(types.uint16), ir.FloatType())
_truncate_to_half = _unary("cvt.rn.f16.f32", "=h,f", types.uint16(types.float32), ir.IntType(16))
_exp2 = _unary("ex2.approx.ftz.f32", "=f,f", types.float32(types.float32), ir.FloatType())
_rough_reciprocal = _unary("rcp.approx.ftz.f64", "=d,d", types.float64(types.float64), ir.DoubleType())


def _quotient(a: float, b: float) -> Any:
    """One cubic step takes 20 good bits to 60, in half the instructions of a division that is right for any b."""
    rough = _rough_reciprocal(b)
    error = 1.0 - b * rough
    return a * (rough + rough * (error + error * error))


def _replace(function: Function, replacement: Function) -> None:
    overload(function, target="cuda", strict=False, jit_options=INLINED)(lambda *_: replacement)


_replace(codec.widen_half, lambda bits: _extend_half(bits))
_replace(codec.narrow_to_half, lambda x: _truncate_to_half(x))
_replace(scalar.quotient, _quotient)
_replace(scalar.larger_known, lambda x, least: x)  # a GPU's maximum passes over NaN
_replace(scalar.unfused_product, lambda a, b: _multiply(a, b))
_replace(scalar.rough_exp2, lambda x: _exp2(x))
