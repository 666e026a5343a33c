"""The KL divergence loss with its gradient, and the divergence between logits."""

from typing import Any

from tensorcheck.devices import Choice
from tensorcheck.dtypes import F64
from tensorcheck.ops.calls import Argument, OperatorCall, upstream, values_of

REDUCTIONS = ("none", "sum", "mean", "batchmean")


def kldiv_loss(
    x: Any,
    target: Any,
    reduction: str = "mean",
    log_target: bool = False,
    *,
    device: Choice | None = None,
    threads: int | None = None,
) -> Any:
    """target * (ln target - x) for log-probabilities x, and 0 where target <= 0.

    With `log_target`, the target holds logarithms too. A reduced loss is float64, and `none` gives x's dtype.
    """
    x, target = _pair(x, target)
    divisor = _divisor(reduction, x)
    result, out = x.elementwise_result() if divisor is None else x.result(F64, ())
    with OperatorCall(device, threads, x, target) as calculator:
        calculator.kl(x.array, target.arranged(x.order), bool(log_target), divisor, out)
    return x.library.finished(result)


def kldiv_loss_grad(
    x: Any,
    target: Any,
    dout: Any,
    reduction: str = "mean",
    log_target: bool = False,
    *,
    device: Choice | None = None,
    threads: int | None = None,
) -> Any:
    """The gradient by x, in x's dtype: -target * dout over the reduction's divisor, and 0 where target <= 0."""
    x, target = _pair(x, target)
    divisor = _divisor(reduction, x)
    dout = upstream(dout, x.shape if divisor is None else ())
    factors = dout.arranged(x.order) if isinstance(dout, Argument) and dout.shape == x.shape else values_of(dout)
    result, out = x.elementwise_result()
    with OperatorCall(device, threads, x, target, dout) as calculator:
        calculator.kl_gradient(target.arranged(x.order), bool(log_target), factors, divisor or 1, out)
    return x.library.finished(result)


def logits_kl(reference: Any, other: Any, *, device: Choice | None = None, threads: int | None = None) -> Any:
    """KL(softmax(reference) || softmax(other)) along the last axis, in nats, as one float64 for each row."""
    x, y = Argument("reference", reference, floats_only=True), Argument("other", other, floats_only=True)
    if x.shape != y.shape:
        raise ValueError(f"reference has the shape {x.shape}, but other has the shape {y.shape}")
    if not x.shape or not x.shape[-1]:
        raise ValueError(f"reference must have logits along its last axis, but has the shape {x.shape}")
    result, out = x.result(F64, x.shape[:-1])
    with OperatorCall(device, threads, x, y) as calculator:
        calculator.logits_kl(x.arranged(None), y.arranged(None), x.shape[-1], out)
    return x.library.finished(result)


def _pair(x: Any, target: Any) -> tuple[Argument, Argument]:
    x, target = Argument("x", x, floats_only=True), Argument("target", target, floats_only=True)
    if x.shape != target.shape:
        raise ValueError(f"x has the shape {x.shape}, but target has the shape {target.shape}")
    return x, target


def _divisor(reduction: str, x: Argument) -> int | None:
    """Gives what the sum is divided by, or None for no reduction. The mean of nothing is 0, like its sum."""
    if reduction not in REDUCTIONS:
        raise ValueError(f"unknown reduction {reduction!r}; choose from {', '.join(REDUCTIONS)}")
    batch = x.shape[0] if x.shape else 1
    return {"none": None, "sum": 1, "mean": x.array.count or 1, "batchmean": batch or 1}[reduction]
