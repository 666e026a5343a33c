"""What the NPU can run. A primitive checks its arguments when it is queued, and returns the work to be done later."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

from tensorcheck.devices.cpu.device import densely, fill
from tensorcheck.devices.cpu.loader import call
from tensorcheck.devices.cpu.threads import share
from tensorcheck.devices.npu.memory import allocate
from tensorcheck.devices.runtime.kernel import Kernel
from tensorcheck.devices.workspace import Variant
from tensorcheck.dtypes import BF16, BOOL, F16, F32, DType, dtype_named
from tensorcheck.formulas import Formula, finiteness
from tensorcheck.formulas import primitives as formulas
from tensorcheck.storage.arrays import Array

FLOATS = (F16, BF16, F32)
DTYPES = (*FLOATS, BOOL)
JOB_VALUES = 1 << 20  # for one of the host's threads
Shape = tuple[int, ...]


class Unit(NamedTuple):
    """The settings under which work is done."""

    saturates: bool
    threads: int

    def share(self, work: Callable[[int, int], None], count: int) -> None:
        """Calls `work(first, stop)` on each part of `count` values, on the host's threads."""
        share(work, [*range(0, count, JOB_VALUES), count], self.threads)


class Work(NamedTuple):
    """`do(unit)` fills `out`, and says whether that sets the status register."""

    out: Array
    do: Callable[[Unit], bool]


def _map(formula: Formula, xs: Sequence[Array], dtype: DType, *attributes: float, is_arithmetic: bool = True) -> Work:
    """An input of one value stands for all. Only arithmetic saturates, and sets the register."""
    shapes = {x.shape for x in xs if x.count != 1}
    if len(shapes) > 1:
        raise ValueError(f"the shapes {' and '.join(str(x.shape) for x in xs)} differ; BroadcastTo can match them")
    out = allocate(dtype, shapes.pop() if shapes else max((x.shape for x in xs), key=len))
    kernel = Kernel("npu.kernels:elementwise", (Variant(formula, tuple(x.dtype for x in xs), dtype),))

    def do(unit: Unit) -> bool:
        inputs = [x if x.count == out.count else densely(x.repeated(out.count)) for x in xs]
        addresses = [inputs[min(i, len(xs) - 1)].address for i in range(3)]
        arguments = *addresses, out.address, int(unit.saturates and is_arithmetic), *(*attributes, 0.0, 0.0)[:2]
        flags: list[int] = []
        unit.share(lambda first, stop: flags.append(call(kernel, first, stop, *arguments)), out.count)
        return is_arithmetic and any(flags)

    return Work(out, do)


def _reduce(formula: Formula, xs: Sequence[Array], axes: Any, keep_dims: bool, divisor: int = 1) -> Work:
    dtype, shape = _common(*xs), xs[0].shape
    reduced = list(range(len(shape))) if axes is None else _integers("axes", axes)
    if not all(-len(shape) <= axis < len(shape) for axis in reduced):
        raise ValueError(f"the axes {reduced} are out of range for the shape {shape}")
    reduced = sorted({axis % len(shape) for axis in reduced})
    kept, length = [axis for axis in range(len(shape)) if axis not in reduced], math.prod(shape[a] for a in reduced)
    if not length and formula.start:
        raise ValueError(f"the shape {shape} has no values along the axes {reduced}")
    out = allocate(F32, tuple(n if a in kept else 1 for a, n in enumerate(shape) if keep_dims or a in kept))
    kernel = Kernel("npu.kernels:reduction", (Variant(formula, (dtype,) * len(xs), F32),))

    def do(unit: Unit) -> bool:
        rows = [x if x.is_dense else densely(x) for x in (x.permuted(kept + reduced) for x in xs)]
        addresses = rows[0].address, rows[-1].address, out.address
        return bool(call(kernel, out.count, length, *addresses, int(unit.saturates), float(divisor)))

    return Work(out, do)


def _common(*xs: Array) -> DType:
    if xs[0].dtype not in FLOATS:
        raise TypeError(f"it takes F16, BF16 or F32, not {xs[0].dtype.name}")
    if any(x.dtype is not xs[0].dtype for x in xs):
        raise TypeError(f"the dtypes {' and '.join(x.dtype.name for x in xs)} differ; Cast can match them")
    return xs[0].dtype


def _number(name: str, value: Any) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def _integers(name: str, value: Any) -> list[int]:
    values = value if isinstance(value, Sequence) else [value]
    if not all(isinstance(item, Integral) for item in values):
        raise TypeError(f"{name} must be integers, not {value!r}")
    return list(map(int, values))


def unary(formula: Formula) -> Callable[..., Work]:
    return lambda x, /: _map(formula, [x], _common(x))


def binary(formula: Formula) -> Callable[..., Work]:
    return lambda x, y, /: _map(formula, [x, y], _common(x, y))


def reducing(formula: Formula) -> Callable[..., Work]:
    return lambda x, /, *, axes=None, keep_dims=False: _reduce(formula, [x], axes, keep_dims)


def _test(formula: Formula, *xs: Array) -> Work:
    _common(*xs)
    return _map(formula, xs, BOOL, is_arithmetic=False)


def muls(x: Array, /, *, value: float) -> Work:
    return _map(formulas.MULS, [x], _common(x), _number("value", value))


def relative_pow(x: Array, y: Array, /, *, exponent: float) -> Work:
    return _map(formulas.RELATIVE_POW, [x, y], _common(x, y), _number("exponent", exponent))


def clip_by_value(x: Array, /, *, min: float = -math.inf, max: float = math.inf) -> Work:
    if not _number("min", min) <= _number("max", max):
        raise ValueError(f"min must be at most max, but they are {min} and {max}")
    return _map(formulas.CLIP, [x], _common(x), float(min), float(max))


def cast(x: Array, /, *, dtype: Any) -> Work:
    if (wanted := dtype_named(getattr(dtype, "__name__", None) or str(dtype))) not in FLOATS:
        raise TypeError(f"dtype must be F16, BF16 or F32, not {wanted.name if wanted else repr(dtype)}")
    return _map(formulas.CAST, [x], wanted)


def select(condition: Array, x: Array, y: Array, /) -> Work:
    if condition.dtype is not BOOL:
        raise TypeError(f"the condition must be BOOL, not {condition.dtype.name}")
    return _map(formulas.SELECT, [condition, x, y], _common(x, y), is_arithmetic=False)


def ones_like(x: Array, /) -> Work:
    return _map(formulas.ONE, [x], _common(x), is_arithmetic=False)


def broadcast_to(x: Array, /, *, shape: Any) -> Work:
    wanted = tuple(_integers("shape", shape))
    added = len(wanted) - len(x.shape)
    if (
        added < 0
        or min(wanted, default=0) < 0
        or any(n not in (1, m) for n, m in zip(x.shape, wanted[added:], strict=True))
    ):
        raise ValueError(f"the shape {x.shape} does not broadcast to {wanted}")
    strides = (0,) * added + tuple(0 if n == 1 else stride for n, stride in zip(x.shape, x.strides, strict=True))
    out = allocate(x.dtype, wanted)

    def do(_: Unit) -> bool:
        fill(out.address, replace(x, shape=wanted, strides=strides), 0, out.dtype.size(out.count))
        return False

    return Work(out, do)


def kl_div(x: Array, target: Array, /, *, reduction: str = "mean", log_target: bool = False) -> Work:
    if x.shape != target.shape:
        raise ValueError(f"the shapes {x.shape} and {target.shape} differ")
    divisors = {"sum": 1, "mean": x.count, "batchmean": x.shape[0] if x.shape else 1}
    if reduction not in divisors:
        raise ValueError(f"unknown reduction {reduction!r}; choose from {', '.join(divisors)}")
    return _reduce(formulas.KL_DIV[bool(log_target)], [x, target], None, False, divisors[reduction] or 1)


PRIMITIVES: dict[str, Callable[..., Work]] = {
    "Add": binary(formulas.ADD),
    "Sub": binary(formulas.SUB),
    "Mul": binary(formulas.MUL),
    "Div": binary(formulas.DIV),
    "Pow": binary(formulas.POW),
    "RelativePow": relative_pow,
    "Muls": muls,
    "Log": unary(formulas.LOG),
    "Log1p": unary(formulas.LOG1P),
    "Exp": unary(formulas.EXP),
    "Abs": unary(formulas.ABS),
    "Sign": unary(formulas.SIGN),
    "Cast": cast,
    "ClipByValue": clip_by_value,
    "ReduceSumD": reducing(formulas.SUM),
    "ReduceMax": reducing(formulas.MAX),
    "ReduceMin": reducing(formulas.MIN),
    "SquareSumV1": reducing(formulas.SQUARE_SUM),
    "KLDiv": kl_div,
    "Select": select,
    "OnesLike": ones_like,
    "BroadcastTo": broadcast_to,
    "GreaterEqual": lambda x, y, /: _test(formulas.GREATER_EQUAL, x, y),
    "Equal": lambda x, y, /: _test(formulas.EQUAL, x, y),
    "IsNan": lambda x, /: _test(finiteness.IS_NAN, x),
    "IsInf": lambda x, /: _test(finiteness.IS_INF, x),
    "IsFinite": lambda x, /: _test(finiteness.IS_FINITE, x),
}
