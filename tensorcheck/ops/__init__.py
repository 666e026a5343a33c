"""Operators on arrays, with their gradients, as compiled kernels. docs/operators.md is the reference."""

from tensorcheck.ops.calls import SelectedRows
from tensorcheck.ops.finiteness import all_finite, has_inf, has_nan, isfinite, isinf, isnan
from tensorcheck.ops.kl import kldiv_loss, kldiv_loss_grad, logits_kl
from tensorcheck.ops.norms import p_norm, p_norm_grad, squared_l2_norm, squared_l2_norm_grad
from tensorcheck.ops.scaling import check_finite_and_unscale, update_loss_scaling

__all__ = [
    "SelectedRows",
    "all_finite",
    "check_finite_and_unscale",
    "has_inf",
    "has_nan",
    "isfinite",
    "isinf",
    "isnan",
    "kldiv_loss",
    "kldiv_loss_grad",
    "logits_kl",
    "p_norm",
    "p_norm_grad",
    "squared_l2_norm",
    "squared_l2_norm_grad",
    "update_loss_scaling",
]
