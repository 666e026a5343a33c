import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorcheck import ops
from tests.files import NUMPY, planted, weights
from tests.ops import oracle
from tests.ops.oracle import ACCURACY, FLOATS, TO_THE_LAST_BIT, arrays, assert_close, assert_gradient

INF, NAN = math.inf, math.nan
POWERS = [0, 1, 2, 3, 4, INF, -INF, 0.5, 2.5, 7, 1000, -1, -2.5]


def f32(values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("values", "dtype", "p", "expected"),
    [
        ([300, 400], "F16", 2, 500),
        ([3e20, 4e20], "F32", 2, 5e20),
        ([3e-30, 4e-30], "F32", 2, 5e-30),
        ([3e200, 4e200], "F64", 2, 5e200),
        ([3e-200, 4e-200], "F64", 2, 5e-200),
        ([3, 4], "F32", 1000, 4),
        ([1, -2, 4], "F32", -1, 4 / 7),
        ([1, 0, 4], "F32", -1, 0),
        ([1, INF], "F32", -1, 1),
        ([0, -0.0, 5, NAN], "F32", 0, 2),
        ([1, -INF], "F32", 2.5, INF),
        ([1, -INF], "F64", 2, INF),
    ],
)
def test_known_norms(device, values, dtype, p, expected):
    assert ops.p_norm(np.array(values, NUMPY[dtype]), p, device=device) == pytest.approx(
        expected, rel=max(ACCURACY[device], 1e-7), abs=0
    )


def test_long_sums_do_not_drift(device):
    x = np.full(2**24, 0.1, np.float32)
    assert_close(ops.p_norm(x, device=device), 4096 * float(x[0]), device)
    assert_close(ops.p_norm(x.reshape(-1, 4), axis=0, device=device), [2048 * float(x[0])] * 4, device)
    assert_close(ops.squared_l2_norm(x, device=device), 2**24 * float(x[0]) ** 2, device)


@pytest.mark.parametrize("p", [p for p in POWERS if p])
def test_a_nan_is_never_dropped(device, p):
    assert np.isnan(ops.p_norm(f32([1, NAN, 2]), p, device=device))
    for where in (0, 4095, 4096, 65_536, 199_999):
        x = planted(weights(200_000), where, NAN)
        assert np.isnan(ops.p_norm(x, p, device=device))
        assert np.flatnonzero(np.isnan(ops.p_norm(x.reshape(-1, 8), p, 0, device=device))) == [where % 8]


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([[3, 4], [6, 8]], {"axis": -1}, [[0.6, 0.8], [0.6, 0.8]]),
        ([0, 3, -4], {"p": 1}, [0, 1, -1]),
        ([3e-5, 4e-5], {"p": 4}, [27 / 337**0.75, 64 / 337**0.75]),
        ([1, -2, 4], {"p": -1}, [16 / 49, -4 / 49, 1 / 49]),
        ([4, -4, 1], {"p": INF}, [1, -1, 0]),
        ([4, -1, 1], {"p": -INF}, [0, -1, 1]),
        ([0, 0], {}, [0, 0]),
        ([0, 2], {"p": -1}, [0, 0]),
        ([0, 2], {"p": 0.5}, [0, 1]),
        ([1, 2], {"p": 0}, [0, 0]),
        ([1, NAN], {}, [NAN, NAN]),
        ([1, NAN], {"p": INF}, [NAN, NAN]),
    ],
)
def test_known_gradients(device, values, options, expected):
    np.testing.assert_allclose(ops.p_norm_grad(f32(values), 1, **options, device=device), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", TO_THE_LAST_BIT)
@pytest.mark.parametrize("powers", [POWERS[:3], POWERS[3:5], POWERS[5:7], POWERS[7:]], ids=str)
@settings(max_examples=60)
@given(data=st.data())
def test_norms_and_gradients_of_any_array(device, dtype, powers, data):
    x, p, keepdim = data.draw(arrays(dtype)), data.draw(st.sampled_from(powers)), data.draw(st.booleans())
    axis = data.draw(st.sampled_from([None, *range(-x.ndim, x.ndim)]))
    result = ops.p_norm(x, p, axis, keepdim, device=device)
    assert_close(result, oracle.norm(x, p, axis, keepdim), device)
    dout = weights(result.shape, data.draw(st.sampled_from(["F32", "F64"])))
    gradient = ops.p_norm_grad(x, dout, p, axis, keepdim, device=device)
    assert_gradient(gradient, oracle.norm_gradient(x, dout, p, axis), x.dtype, device)


@pytest.mark.parametrize("dtype", FLOATS)
@settings(max_examples=40)
@given(data=st.data())
def test_the_squared_norm_of_any_array(device, dtype, data):
    x, dout = data.draw(arrays(dtype)), data.draw(st.sampled_from([0.3, np.float32(-7), np.ones((1, 1))]))
    with np.errstate(over="ignore", under="ignore"):
        exact = np.square(oracle.wide(x)).sum().astype(np.float64)
    np.testing.assert_allclose(
        ops.squared_l2_norm(x, device=device), exact, rtol=ACCURACY[device], atol=x.size * 5e-324
    )
    exact = 2 * oracle.wide(x) * oracle.wide(dout).reshape(())
    assert_gradient(ops.squared_l2_norm_grad(x, dout, device=device), exact, x.dtype, device)


@pytest.mark.parametrize("shape", [(3, 70_001), (70_001, 3), (530, 4100), (5, 1030, 24), (300_000, 1)], ids=str)
def test_arrays_of_many_pieces_along_each_axis(device, shape):
    x = weights(shape, "BF16")
    for axis in (None, *range(x.ndim)):
        norms = np.sqrt(np.square(oracle.wide(x)).sum(axis, keepdims=True))
        dout = weights(norms.shape)
        assert_close(ops.p_norm(x, 2, axis, True, device=device), norms, device)
        assert_gradient(
            ops.p_norm_grad(x, dout, 2, axis, True, device=device), oracle.wide(x) / norms * dout, x.dtype, device
        )


@pytest.mark.parametrize("dtype", [name for name in NUMPY if name not in FLOATS])
def test_norms_take_every_dtype(device, dtype):
    x = weights((37, 64), dtype)
    assert_close(ops.p_norm(x, axis=1, device=device), oracle.norm(x, 2, 1), device)


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F8_E4M3", "F8_E8M0"])
def test_each_bit_pattern_of_a_narrow_float_has_its_power(dtype):
    width = np.dtype(NUMPY[dtype]).itemsize
    x = np.arange(256**width, dtype=f"u{width}").view(NUMPY[dtype]).repeat(2).reshape(-1, 2)
    for p in (0.5, 2.5, 6.7, 37.4):  # the last two are near the limits of BF16's and F16's tables
        with np.errstate(invalid="ignore"):
            assert_close(ops.p_norm(x, p, axis=1), oracle.norm(x, p, 1))


def test_the_least_integer_has_a_magnitude(hardware):
    assert ops.p_norm(np.array([-(2**63), 1]), INF, device=hardware) == 2.0**63


@pytest.mark.parametrize("p", [p for p in POWERS if p])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_gradients_match_finite_differences(hardware, p, axis):
    x, step = weights((3, 4), "F64"), 1e-7
    dout = weights(x.sum(axis).shape, "F64", seed=1)

    def loss(x):
        return np.sum(ops.p_norm(x, p, axis, device=hardware) * dout)

    slopes = [(loss(x + nudge) - loss(x - nudge)) / (2 * step) for nudge in step * np.eye(12).reshape(12, 3, 4)]
    np.testing.assert_allclose(ops.p_norm_grad(x, dout, p, axis, device=hardware).ravel(), slopes, rtol=1e-5, atol=1e-6)


def test_the_number_of_threads_changes_no_bit():
    x = weights((3001, 2003), "F64")
    for axis in (None, 0, 1):
        assert len({ops.p_norm(x, 2.5, axis, threads=threads).tobytes() for threads in (1, 2, 5)}) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.p_norm(x, axis=2), ValueError, r"axis 2 is out of range for the shape \(2, 3\)"),
        (lambda x: ops.p_norm(x, axis=-3), ValueError, "axis -3"),
        (lambda x: ops.p_norm(x, axis=(0, 1)), TypeError, "axis must be an integer"),
        (lambda x: ops.p_norm(x, axis=np.array(1.5)), TypeError, "axis must be an integer"),
        (lambda x: ops.p_norm_grad(x, np.complex64(-3)), TypeError, "dout must be real"),
        (lambda x: ops.p_norm(x, NAN), ValueError, "p must"),
        (lambda x: ops.p_norm(x, "2"), TypeError, "p must"),
        (lambda x: ops.p_norm(x, 10**400), ValueError, "p is too large"),
        (lambda x: ops.p_norm(x, device="tpu"), ValueError, "unknown device"),
        (lambda x: ops.p_norm(x, threads=0), ValueError, "threads"),
        (lambda x: ops.p_norm(x.tolist()), TypeError, "cannot read x.*list"),
        (lambda x: ops.p_norm_grad(x, x[0], axis=1), ValueError, r"dout .* shape \(2,\), but .* \(3,\)"),
        (lambda x: ops.p_norm_grad(x.astype(int), 1), TypeError, "x must be F16, BF16, F32 or F64, not I64"),
        (lambda x: ops.squared_l2_norm_grad(x, x), ValueError, "dout must be one number"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(weights((2, 3)))
