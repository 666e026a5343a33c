import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorcheck import ops
from tests.files import NUMPY, weights
from tests.ops.oracle import ACCURACY, TO_THE_LAST_BIT, arrays, assert_gradient, assert_rounded, kl_terms, wide

INF, NAN = math.inf, math.nan
REDUCTIONS = ["none", "sum", "mean", "batchmean"]


def assert_terms(result, x, target, log_target, device):
    """The NPU rounds ln t to float32 before it subtracts x, and e^t may underflow there."""
    exact = kl_terms(x, target, log_target)
    if device != "npu":
        return assert_rounded(result, exact, x.dtype, slack=1e-10)
    lost = 0 if log_target else 1e-7 * np.abs(kl_terms(np.zeros_like(x), target, False))
    return assert_rounded(result, exact, x.dtype, ACCURACY[device], floor=lost + 2.0**-142)


@pytest.mark.parametrize(
    ("x", "target", "log_target", "loss", "gradient"),
    [
        (-1, 1e-10, False, -2.2026e-9, -1e-10),
        (NAN, 0, False, 0, 0),
        (-INF, 0, False, 0, 0),
        (-1, -3, False, 0, 0),
        (-1, NAN, False, NAN, NAN),
        (-1, INF, False, INF, -INF),
        (NAN, 0.5, False, NAN, -0.5),
        (-INF, 0.5, False, INF, -0.5),
        (-INF, -INF, True, 0, 0),
        (NAN, -INF, True, 0, 0),
        (-1, NAN, True, NAN, NAN),
        (-INF, -2000, True, INF, 0),
        (-1, 0, True, 1, -1),
    ],
)
def test_known_terms(device, x, target, log_target, loss, gradient):
    x, target = np.array([x], np.float32), np.array([target], np.float32)
    for reduction in REDUCTIONS:
        options = {"reduction": reduction, "log_target": log_target, "device": device}
        np.testing.assert_allclose(ops.kldiv_loss(x, target, **options), loss, rtol=1e-4)
        np.testing.assert_allclose(ops.kldiv_loss_grad(x, target, 1, **options), gradient, rtol=1e-7)


def test_every_positive_f16_target(device):
    target = np.arange(1, 0x7C00, dtype=np.uint16).view(np.float16)
    x = np.full_like(target, -1)
    assert_terms(ops.kldiv_loss(x, target, "none", device=device), x, target, False, device)


@pytest.mark.parametrize("dtype", TO_THE_LAST_BIT)
@pytest.mark.parametrize("log_target", [False, True])
@settings(max_examples=50)
@given(data=st.data())
def test_the_loss_and_gradient_of_any_arrays(device, dtype, log_target, data):
    target, reduction = data.draw(arrays(dtype)), data.draw(st.sampled_from(REDUCTIONS))
    if log_target:
        target = np.asarray(-np.abs(target))
    x = np.asarray(-np.abs(weights(target.shape[::-1], dtype))).T
    terms = kl_terms(x, target, log_target)
    batch = x.shape[0] if x.ndim else 1
    divisor = max({"mean": x.size, "batchmean": batch}.get(reduction, 1), 1)
    loss, dout = ops.kldiv_loss(x, target, reduction, log_target, device=device), np.float32(0.3)
    if reduction == "none":
        assert_terms(loss, x, target, log_target, device)
        dout = weights(x.shape, dtype, seed=1)
    elif np.abs(terms).sum() < (3e38 if device == "npu" else 1e308):
        assert (loss.dtype, loss.shape) == (np.float64, ())
        floor = 2.0**-149 if device == "npu" else x.size * 5e-324
        assert abs(loss - terms.sum() / divisor) <= ACCURACY[device] * np.abs(terms).sum() / divisor + floor
    mass = np.exp(wide(target)) if log_target else np.maximum(wide(target), 0)
    gradient = ops.kldiv_loss_grad(x, target, dout, reduction, log_target, device=device)
    assert_gradient(gradient, -mass * wide(dout) / divisor, x.dtype, device)


def test_a_large_loss_with_a_target_of_another_dtype(device):
    x, target = -np.abs(weights((1500, 1001), "BF16")), np.abs(weights((1500, 1001), seed=1))
    exact = kl_terms(x, target, False).sum() / 1500
    assert ops.kldiv_loss(x, target, "batchmean", device=device) == pytest.approx(exact, rel=ACCURACY[device])
    assert ops.kldiv_loss_grad(x, target, 1, device=device).dtype == NUMPY["BF16"]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("log_target", [False, True])
def test_gradients_match_finite_differences(hardware, reduction, log_target):
    x, target, step = weights((3, 4), "F64"), weights((3, 4), "F64", seed=1), 1e-6
    dout = weights(x.shape if reduction == "none" else (), "F64", seed=2)

    def loss(x):
        return np.sum(ops.kldiv_loss(x, target, reduction, log_target, device=hardware) * dout)

    slopes = [(loss(x + nudge) - loss(x - nudge)) / (2 * step) for nudge in step * np.eye(12).reshape(12, 3, 4)]
    gradient = ops.kldiv_loss_grad(x, target, dout, reduction, log_target, device=hardware)
    np.testing.assert_allclose(gradient.ravel(), slopes, atol=1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.kldiv_loss(x, x.T), r"x has the shape \(2, 3\), but target has the shape \(3, 2\)"),
        (lambda x: ops.kldiv_loss(x, x, "max"), "unknown reduction 'max'"),
        (lambda x: ops.kldiv_loss_grad(x, x, x), "dout must be one number, but"),
        (lambda x: ops.kldiv_loss_grad(x, x, x[0], "none"), r"dout .* shape \(2, 3\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(weights((2, 3)))
