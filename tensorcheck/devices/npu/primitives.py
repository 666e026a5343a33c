"""What the NPU can run. A primitive checks its arguments when it is queued, and returns the work to be done later."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

from tensorcheck.devices.cpu.device import densely, fill
from tensorcheck.devices.cpu.loader import call
from tensorcheck.devices.cpu.threads import share
from tensorcheck.devices.cpu.workspace import JOB_VALUES, CpuWorkspace
from tensorcheck.devices.npu.memory import allocate
from tensorcheck.devices.runtime.cache import Kernel
from tensorcheck.devices.workspace import Box, Variant
from tensorcheck.dtypes import BF16, BOOL, F16, F32, F64, DType, dtype_named
from tensorcheck.formulas import COPY, Formula, finiteness, kl, pnorm
from tensorcheck.formulas.elementary import add, exp, log, log1p, wide
from tensorcheck.storage.arrays import Array

FLOATS = (F16, BF16, F32)
DTYPES = (*FLOATS, BOOL)
Shape = tuple[int, ...]

CLIP = Formula("ClipByValue", lambda x, low, high: low if x < low else high if x > high else x)
RELATIVE_POW = Formula("RelativePow", pnorm.relative_power)
ONE = Formula("OnesLike", lambda _x: 1.0)
SELECT = Formula("Select", lambda condition, x, y: x if condition else y)
GREATER_EQUAL = Formula("GreaterEqual", lambda x, y: x >= y)
EQUAL = Formula("Equal", lambda x, y: x == y)


class NpuSettings(NamedTuple):
    """The settings under which work is done."""

    saturates: bool
    threads: int


class Work(NamedTuple):
    """`do(settings)` fills `out`, and says whether that sets the status register."""

    out: Array
    do: Callable[[NpuSettings], bool]


def _map(formula: Formula, xs: Sequence[Array], dtype: DType, *attributes: float, is_arithmetic: bool = True) -> Work:
    """Elementwise work. An input of one value stands for all. Only arithmetic saturates, and sets the register."""
    shapes = {x.shape for x in xs if x.count != 1}
    if len(shapes) > 1:
        raise ValueError(f"the shapes {' and '.join(str(x.shape) for x in xs)} differ; BroadcastTo can match them")
    out = allocate(dtype, shapes.pop() if shapes else max((x.shape for x in xs), key=len))
    kernel = Kernel("npu.kernels:elementwise", (Variant(formula, tuple(x.dtype for x in xs), dtype),))

    def do(settings: NpuSettings) -> bool:
        inputs = [x if x.count == out.count else densely(x.repeated(out.count)) for x in xs]
        addresses = [inputs[min(i, len(xs) - 1)].address for i in range(3)]
        arguments = *addresses, out.address, int(settings.saturates and is_arithmetic), *(*attributes, 0.0, 0.0)[:2]
        flags: list[int] = []
        share(lambda *part: flags.append(call(kernel, *part, *arguments)), out.count, JOB_VALUES, settings.threads)
        return is_arithmetic and any(flags)

    return Work(out, do)


def _reduce(formula: Formula, xs: Sequence[Array], axes: Any, keep_dims: bool, divisor: int = 1) -> Work:
    """Reduces in float64, and rounds the results to F32."""
    _common(*xs)
    shape = xs[0].shape
    reduced = list(range(len(shape))) if axes is None else _integers("axes", axes)
    if not all(-len(shape) <= axis < len(shape) for axis in reduced):
        raise ValueError(f"the axes {reduced} are out of range for the shape {shape}")
    reduced = sorted({axis % len(shape) for axis in reduced})
    kept, length = [axis for axis in range(len(shape)) if axis not in reduced], math.prod(shape[a] for a in reduced)
    if not length and formula.start:
        raise ValueError(f"the shape {shape} has no values along the axes {reduced}")
    totals = allocate(F64, tuple(n if a in kept else 1 for a, n in enumerate(shape) if keep_dims or a in kept))
    rounding = _map(COPY, [totals], F32)

    def do(settings: NpuSettings) -> bool:
        host, rows = CpuWorkspace(settings.threads), [x.permuted(kept + reduced) for x in xs]
        host.apply(formula, rows, Box(totals.count, length, 1), totals, [divisor])
        return rounding.do(settings) or any(host.search(finiteness.ANY_NOT_FINITE, x) for x in xs)

    return Work(rounding.out, do)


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
    return _map(finiteness.SCALE, [x], _common(x), _number("value", value))


def relative_pow(x: Array, y: Array, /, *, exponent: float) -> Work:
    return _map(RELATIVE_POW, [x, y], _common(x, y), _number("exponent", exponent))


def clip_by_value(x: Array, /, *, min: float = -math.inf, max: float = math.inf) -> Work:
    if not _number("min", min) <= _number("max", max):
        raise ValueError(f"min must be at most max, but they are {min} and {max}")
    return _map(CLIP, [x], _common(x), float(min), float(max))


def cast(x: Array, /, *, dtype: Any) -> Work:
    wanted = dtype_named(getattr(dtype, "__name__", None) or str(dtype))
    if wanted not in FLOATS:
        raise TypeError(f"dtype must be F16, BF16 or F32, not {wanted.name if wanted else repr(dtype)}")
    return _map(COPY, [x], wanted)


def select(condition: Array, x: Array, y: Array, /) -> Work:
    if condition.dtype is not BOOL:
        raise TypeError(f"the condition must be BOOL, not {condition.dtype.name}")
    return _map(SELECT, [condition, x, y], _common(x, y), is_arithmetic=False)


def ones_like(x: Array, /) -> Work:
    return _map(ONE, [x], _common(x), is_arithmetic=False)


def broadcast_to(x: Array, /, *, shape: Any) -> Work:
    wanted = tuple(_integers("shape", shape))
    added = len(wanted) - len(x.shape)
    fits = added >= 0 and all(n in (1, m) for n, m in zip(x.shape, wanted[added:], strict=True))
    if not fits or min(wanted, default=0) < 0:
        raise ValueError(f"the shape {x.shape} does not broadcast to {wanted}")
    strides = (0,) * added + tuple(0 if n == 1 else stride for n, stride in zip(x.shape, x.strides, strict=True))
    out = allocate(x.dtype, wanted)

    def do(_: NpuSettings) -> bool:
        fill(out.address, replace(x, shape=wanted, strides=strides), 0, out.dtype.size(out.count))
        return False

    return Work(out, do)


def kl_div(x: Array, target: Array, /, *, reduction: str = "mean", log_target: bool = False) -> Work:
    if x.shape != target.shape:
        raise ValueError(f"the shapes {x.shape} and {target.shape} differ")
    divisors = {"sum": 1, "mean": x.count, "batchmean": x.shape[0] if x.shape else 1}
    if reduction not in divisors:
        raise ValueError(f"unknown reduction {reduction!r}; choose from {', '.join(divisors)}")
    return _reduce(
        kl.loss(bool(log_target), is_narrow=True, reduced=True), [x, target], None, False, divisors[reduction] or 1
    )


PRIMITIVES: dict[str, Callable[..., Work]] = {
    "Add": binary(Formula("Add", lambda x, y: x + y)),  # rounding to float32 first does not change how a sum rounds
    "Sub": binary(Formula("Sub", lambda x, y: x - y)),
    "Mul": binary(Formula("Mul", lambda x, y: wide(x) * y)),
    "Div": binary(Formula("Div", lambda x, y: wide(x) / y)),
    "Pow": binary(Formula("Pow", lambda x, y: math.pow(wide(x), wide(y)))),
    "RelativePow": relative_pow,
    "Muls": muls,
    "Log": unary(Formula("Log", lambda x: math.nan if x < 0 else log(abs(x)))),
    "Log1p": unary(Formula("Log1p", log1p)),
    "Exp": unary(Formula("Exp", exp)),
    "Abs": unary(Formula("Abs", pnorm.magnitude)),
    "Sign": unary(Formula("Sign", lambda x: 1.0 if x > 0 else -1.0 if x < 0 else x)),
    "Cast": cast,
    "ClipByValue": clip_by_value,
    "ReduceSumD": reducing(Formula("ReduceSumD", None, add)),
    "ReduceMax": reducing(Formula("ReduceMax", None, pnorm.largest, -math.inf)),
    "ReduceMin": reducing(Formula("ReduceMin", None, pnorm.smallest, math.inf)),
    "SquareSumV1": reducing(pnorm.SQUARES),
    "KLDiv": kl_div,
    "Select": select,
    "OnesLike": ones_like,
    "BroadcastTo": broadcast_to,
    "GreaterEqual": lambda x, y, /: _test(GREATER_EQUAL, x, y),
    "Equal": lambda x, y, /: _test(EQUAL, x, y),
    "IsNan": lambda x, /: _test(finiteness.IS_NAN, x),
    "IsInf": lambda x, /: _test(finiteness.IS_INF, x),
    "IsFinite": lambda x, /: _test(finiteness.IS_FINITE, x),
}
