"""What Python cannot say to LLVM. Kernels take addresses as integers, so they need nothing of Numba's runtime.

Numba calls each definition here with the types of the arguments; it returns a signature and a code generator.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.extending import intrinsic as numba_intrinsic
from numba.extending import lower_builtin, type_callable

from tensorcheck.devices.jit import Function
from tensorcheck.formulas import scalar

Definition = tuple[Any, Function]
intrinsic = cast(Callable[[Callable[..., Definition]], Function], numba_intrinsic)


def instruction(signature: Any) -> Callable[[Function], Function]:
    """Makes an intrinsic of fixed types from `emit(builder, *arguments)`, which gives its result, if it has one."""

    def decorate(emit: Function) -> Function:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if result is None else result

        return intrinsic(wraps(emit)(lambda *_: (signature, generate)))  # Numba counts the parameters of `emit`

    return decorate


def _named(like: Any) -> Any:
    """The type that `like` stands for: it is a NumPy scalar class, or a value of the type."""
    return getattr(like, "instance_type", like)


def _element(builder: Any, address: Any, index: Any, element_type: Any) -> Any:
    return builder.gep(builder.inttoptr(address, element_type.as_pointer()), [index])


def _on_gpu(builder: Any) -> bool:
    return bool(builder.module.triple.startswith("nvptx"))


def _alignment(builder: Any) -> int | None:
    """A host array may start at any byte. On a GPU values are aligned, and saying less would split every access."""
    return None if _on_gpu(builder) else 1


@intrinsic
def load(_: Any, address: Any, index: Any, like: Any) -> Definition:
    """Element `index` of the array of numbers or records that lies at `address`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _element(builder, arguments[0], arguments[1], context.get_value_type(signature.return_type))
        return builder.load(pointer, align=_alignment(builder))

    return _named(like)(types.int64, types.int64, like), generate


@intrinsic
def store(_: Any, address: Any, index: Any, value: Any) -> Definition:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _element(builder, arguments[0], arguments[1], arguments[2].type)
        builder.store(arguments[2], pointer, align=_alignment(builder))
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, value), generate


@intrinsic
def reinterpret(_: Any, value: Any, like: Any) -> Definition:
    """The same bits as another type of the same width."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return _named(like)(value, like), generate


def unrolled(times: int) -> Function:
    """`repeat(step, state, context)` does `state = step(state, k, context)` for each k below `times`, with no loop.

    LLVM unrolls only loops that it finds cheap, and vectorises only the innermost of those that are left.
    """

    @intrinsic
    def repeat(typing: Any, step: Any, state: Any, context: Any) -> Definition:
        step_signature = typing.resolve_function_type(step, (state, types.int64, context), {})
        assert step_signature.return_type == state

        def generate(target: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            call, (_, value, context_value) = target.get_function(step, step_signature), arguments
            for k in range(times):
                value = call(builder, (value, target.get_constant(types.int64, k), context_value))
            return value

        return state(step, state, context), generate

    return repeat


def tabulated(size: int) -> Function:
    """`tabulate(item, context)` is the tuple of `item(k, context)` for each k below `size`. It lives in registers."""

    @intrinsic
    def tabulate(typing: Any, item: Any, context: Any) -> Definition:
        item_signature = typing.resolve_function_type(item, (types.int64, context), {})

        def generate(target: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            call = target.get_function(item, item_signature)
            items = [call(builder, (target.get_constant(types.int64, k), arguments[1])) for k in range(size)]
            return target.make_tuple(builder, signature.return_type, items)

        return types.UniTuple(item_signature.return_type, size)(item, context), generate

    return tabulate


@intrinsic
def number_at(_: Any, given: Any, index: Any) -> Definition:
    """A float is the number itself. An integer is the address of an array of float64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if isinstance(given, types.Float):
            return arguments[0]
        return builder.load(_element(builder, arguments[0], arguments[1], ir.DoubleType()))

    return types.float64(given, types.int64), generate


def _replace_extremum(function: Function, comparison: str, float_instruction: str, keeps_nan: bool = False) -> None:
    """LLVM vectorises a running float minimum only as one of these instructions, with a promise if it drops NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        common = signature.return_type
        a, b = (context.cast(builder, *argument, common) for argument in zip(arguments, signature.args, strict=True))
        if isinstance(common, types.Integer):
            compare = builder.icmp_signed if common.signed else builder.icmp_unsigned
            return builder.select(compare(comparison, a, b), a, b)
        if keeps_nan and _on_gpu(builder):
            wins = builder.or_(builder.fcmp_ordered(comparison, a, b), builder.fcmp_unordered("uno", a, a))
            return builder.select(wins, a, b)
        callee = builder.module.declare_intrinsic(float_instruction, [a.type], ir.FunctionType(a.type, [a.type] * 2))
        promises = () if _on_gpu(builder) else ("nsz",) if keeps_nan else ("nnan", "nsz")
        return builder.call(callee, (a, b), fastmath=promises)

    type_callable(function)(lambda typing: lambda a, b: typing.unify_types(a, b))
    lower_builtin(function, types.Number, types.Number)(generate)


def _replace_cast(function: Function, source: Any, result: Any) -> None:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    type_callable(function)(lambda typing: lambda x: result(source))
    lower_builtin(function, source)(generate)


_replace_extremum(scalar.smaller, "<", "llvm.minnum")
_replace_extremum(scalar.larger, ">", "llvm.maxnum")
_replace_extremum(scalar.smaller_or_nan, "<", "llvm.minimum", keeps_nan=True)
_replace_extremum(scalar.larger_or_nan, ">", "llvm.maximum", keeps_nan=True)
_replace_cast(scalar.bits_of, types.float64, types.int64)
_replace_cast(scalar.from_bits, types.int64, types.float64)
