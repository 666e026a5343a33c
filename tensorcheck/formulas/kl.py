"""The KL divergence loss and its gradient. `x` is a log-probability, and `t` is the target."""

import math
from functools import cache

from tensorcheck.formulas import Formula
from tensorcheck.formulas.elementary import add, exp, log, normal_log, wide


def term(x: float, t: float) -> float:
    loss = t * (log(t) - x)
    return 0.0 if t <= 0 else loss


def narrow_term(x: float, t: float) -> float:
    """`term` for a target that is not F64. If that is NaN or Inf, so is the product, whatever the logarithm gives."""
    loss = t * (normal_log(wide(t)) - x)
    return 0.0 if t <= 0 else loss


def log_target_term(x: float, t: float) -> float:
    gap = wide(t) - x
    loss = exp(t) * gap
    return 0.0 if t == -math.inf else gap if abs(gap) == math.inf else loss  # e^t is not 0, even if it rounds to that


def divide(total: float, divisor: float) -> float:
    return total / divisor


def slope(t: float, dout: float, share: float) -> float:
    return 0.0 if t <= 0 else t * (-dout * share)


def log_target_slope(t: float, dout: float, share: float) -> float:
    return 0.0 if t == -math.inf else exp(t) * (-dout * share)


@cache
def loss(log_target: bool, is_narrow: bool, reduced: bool) -> Formula:
    lift = log_target_term if log_target else narrow_term if is_narrow else term
    name = f"KL {lift.__name__}"
    return Formula(f"{name}, reduced", lift, add, finish=divide) if reduced else Formula(name, lift)


@cache
def gradient(log_target: bool) -> Formula:
    return Formula("KL gradient of logarithms", log_target_slope) if log_target else Formula("KL gradient", slope)
