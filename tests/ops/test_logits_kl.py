import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorcheck import ops
from tests.files import NUMPY, planted, weights
from tests.ops.oracle import logits_kl

INF, NAN = math.inf, math.nan
LONG = 70_001  # crosses the blocks and pieces of every device, and leaves the second row unaligned


def assert_right(x, y, device):
    result = ops.logits_kl(x, y, device=device)
    assert result.dtype == np.float64
    assert (result >= 0).all()
    np.testing.assert_allclose(result, logits_kl(x, y), rtol=1e-4, atol=1e-6)


def near(shape, spread=3.0, noise=0.1):
    x = weights(shape, "F64") * spread
    return x, x + weights(shape, "F64", 1) * noise


@pytest.mark.parametrize(
    ("x_dtype", "y_dtype"), [("BF16", "BF16"), ("F32", "F16"), ("F32", "F32"), ("F64", "F32")], ids=str
)
@pytest.mark.parametrize("shape", [(1,), (5, 2), (2, 3, 33), (3, 2049), (3, LONG)], ids=str)
def test_dtypes_and_lengths(hardware, x_dtype, y_dtype, shape):
    x, y = near(shape)
    assert_right(x.astype(NUMPY[x_dtype]), y.astype(NUMPY[y_dtype]), hardware)


@given(
    length=st.sampled_from([2, 17, 1000, 5000, LONG]),
    spread=st.sampled_from([0, 1e-3, 1, 5, 30, 300, 1e4]),
    noise=st.sampled_from([1e-6, 1e-3, 0.1, 3, 100, 1e6]),
    offset=st.sampled_from([0, 1, -100, 1e4]),
    order=st.sampled_from(["random", "rising", "falling"]),
    masked=st.sampled_from([None, -INF, -1e9, -3.4e38]),
)
@settings(max_examples=150)
def test_any_spread_offset_and_mask(hardware, length, spread, noise, offset, order, masked):
    x, y = near((2, length), spread, noise)
    if order != "random":
        places = np.argsort(x if order == "rising" else -x)
        x, y = np.take_along_axis(x, places, -1), np.take_along_axis(y, places, -1)
    y += offset
    if masked is not None:
        x[:, : length // 2] = y[:, : length // 2] = masked
    assert_right(x.astype(np.float32), y.astype(np.float32), hardware)


@pytest.mark.parametrize("dtype", ["BF16", "F32"])
def test_equal_inputs_give_exactly_zero(hardware, dtype):
    x = planted((weights((4, LONG)) * 10).astype(NUMPY[dtype]), np.s_[1, :5000], -INF)
    assert ops.logits_kl(x, x.copy(), device=hardware).tolist() == [0] * 4


@pytest.mark.parametrize("place", [0, 2047, 2048, 32768, LONG - 1])
@pytest.mark.parametrize(
    ("in_x", "in_y", "expected"),
    [(NAN, 0, NAN), (0, NAN, NAN), (-INF, NAN, NAN), (INF, 0, NAN), (0, INF, NAN), (0, -INF, INF), (-200, -INF, INF)],
)
def test_one_odd_value_settles_its_row_alone(hardware, place, in_x, in_y, expected):
    x = weights((3, LONG))
    result = ops.logits_kl(planted(x, (1, place), in_x), planted(x, (1, place), in_y), device=hardware)
    np.testing.assert_equal(result, [0, expected, 0])


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        ([0, -INF], [0, 0], math.log(2)),
        ([-INF, -INF], [0, 0], NAN),
        ([0, 0], [-INF, -INF], NAN),
        ([3e38, -3e38], [3e38, 3e38], math.log(2)),
        ([0, 0], [3e38, -3e38], 3e38),
        ([0, -90], [0, -3e38], math.exp(-90) * 3e38),
    ],
)
def test_extremes(hardware, x, y, expected):
    pad = [-INF] * 4094
    result = ops.logits_kl(np.float32(x + pad), np.float32(y + pad), device=hardware)
    np.testing.assert_allclose(result, expected, rtol=1e-4)


def test_strides_threads_and_empty_batches(hardware):
    x, y = (side.astype(np.float32) for side in near((300, 5000)))
    assert_right(x.T, y.T, hardware)
    results = [ops.logits_kl(x, y, device=hardware, threads=threads).tolist() for threads in (1, 3)]
    assert results[0] == results[1]
    assert ops.logits_kl(x[:0], y[:0], device=hardware).shape == (0,)


def test_bad_arguments():
    x = weights((2, 3))
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(3, 2\)"):
        ops.logits_kl(x, x.T)
    with pytest.raises(ValueError, match="last axis"):
        ops.logits_kl(x[:, :0], x[:, :0])
    with pytest.raises(TypeError, match="float64"):
        ops.logits_kl(x, x, device="npu")
