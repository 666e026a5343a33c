"""The p-norm and the squared L2 norm, and their gradients."""

from numbers import Integral
from typing import Any

from tensorcheck.devices import Choice
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import F64
from tensorcheck.formulas.pnorm import checked_p
from tensorcheck.ops.calls import Argument, OperatorCall, real, upstream, values_of


def p_norm(
    x: Any,
    p: float = 2,
    axis: int | None = None,
    keepdim: bool = False,
    *,
    device: Choice | None = None,
    threads: int | None = None,
) -> Any:
    """(sum |x|^p)^(1/p) in float64, of all values or along an axis.

    p = 0 counts the values that are not zero, and p = inf and -inf give the largest and the smallest magnitude.
    """
    x, p = Argument("x", x), checked_p(real("p", p))
    reduction = _Reduction(x, axis)
    result, out = x.result(F64, reduction.shape(keepdim), reduction.order(keepdim))
    with OperatorCall(device, threads, x) as calculator:
        calculator.norm(x.array, reduction.box, p, out)
    return x.library.finished(result)


def p_norm_grad(
    x: Any,
    dout: Any,
    p: float = 2,
    axis: int | None = None,
    keepdim: bool = False,
    *,
    device: Choice | None = None,
    threads: int | None = None,
) -> Any:
    """dout * sign(x) * (|x| / norm)^(p - 1), in x's dtype. It is 0 where x or the norm is, and for p = 0."""
    x, p = Argument("x", x, floats_only=True), checked_p(real("p", p))
    reduction = _Reduction(x, axis)
    dout = upstream(dout, reduction.shape(keepdim))
    factors = values_of(dout)
    if isinstance(dout, Argument) and dout.array.count == 1:
        factors = dout.array.repeated(reduction.box.slots)
    elif isinstance(dout, Argument):
        factors = dout.arranged(reduction.order(keepdim))
    result, out = x.elementwise_result()
    with OperatorCall(device, threads, x, dout) as calculator:
        calculator.norm_gradient(x.array, reduction.box, p, factors, out)
    return x.library.finished(result)


def squared_l2_norm(x: Any, *, device: Choice | None = None, threads: int | None = None) -> Any:
    """The sum of all squares, in float64."""
    x = Argument("x", x)
    result, out = x.result(F64, ())
    with OperatorCall(device, threads, x) as calculator:
        calculator.squares(x.array, Box.whole(x.array), out)
    return x.library.finished(result)


def squared_l2_norm_grad(x: Any, dout: Any, *, device: Choice | None = None, threads: int | None = None) -> Any:
    """2 * x * dout, in x's dtype."""
    x, dout = Argument("x", x, floats_only=True), upstream(dout)
    result, out = x.elementwise_result()
    with OperatorCall(device, threads, x, dout) as calculator:
        calculator.squares_gradient(x.array, values_of(dout), out)
    return x.library.finished(result)


class _Reduction:
    """Along one axis of an argument, or along all of them."""

    def __init__(self, x: Argument, axis: Any) -> None:
        self.x, rank = x, len(x.shape)
        if axis is None:
            self.axis, self.box = None, Box.whole(x.array)
            return
        if not isinstance(axis, Integral) or isinstance(axis, bool):
            raise TypeError(f"axis must be an integer or None, not {type(axis).__name__}")
        if not -rank <= int(axis) < rank:
            raise ValueError(f"axis {axis} is out of range for the shape {x.shape}")
        self.axis = int(axis) % rank
        self.box = Box.along(x.array.shape, x.order.index(self.axis) if x.order else self.axis)

    def shape(self, keepdim: bool) -> tuple[int, ...]:
        return Box.reduced_shape(self.x.shape, self.axis, keepdim)

    def order(self, keepdim: bool) -> list[int] | None:
        """Of the result's axes, in memory."""
        if self.axis is None or not self.x.order:
            return None
        return self.x.order if keepdim else [axis - (axis > self.axis) for axis in self.x.order if axis != self.axis]
