import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorcheck import ops
from tests.files import NUMPY, planted, weights
from tests.ops.oracle import FLOATS, arrays, assert_rounded, wide

RULE = {"incr_every": 1000, "decr_every": 2, "incr_ratio": 2, "decr_ratio": 0.8}


@settings(max_examples=60)
@given(data=st.data(), scale=st.sampled_from([1, 65536, 3, 1638.4, 0.001, 1e30]))
def test_unscaling_any_arrays(device, data, scale):
    xs = data.draw(st.lists(st.sampled_from(FLOATS[:3] if device == "npu" else FLOATS).flatmap(arrays), max_size=4))
    before = [x.copy() for x in xs]
    outs, found = ops.check_finite_and_unscale(xs, scale, device=device)
    for x, copy, out in zip(xs, before, outs, strict=True):
        assert x.tobytes() == copy.tobytes()
        assert_rounded(out, wide(x) / np.longdouble(scale), x.dtype, slack=3e-16)
    assert found is not all(np.isfinite(out).all() for out in outs)


@pytest.mark.parametrize("dtype", ["F16", "BF16"])
@pytest.mark.parametrize("scale", [2, 3, 2**10, 0.3, 1 / (1 + 2**-8 + 2**-40), 1 / (1 + 2**-11 + 2**-40)])
@np.errstate(invalid="ignore")
def test_every_16_bit_value_is_rounded_once(device, dtype, scale):
    x = np.arange(2**16, dtype=np.uint16).view(NUMPY[dtype])
    (out,), found = ops.check_finite_and_unscale([x], scale, device=device)
    assert_rounded(out, wide(x) * (1 / scale), x.dtype, slack=2**-52)
    assert found


def test_ties_go_to_even(device):
    for dtype in ("F16", "BF16"):
        x = np.arange(8, dtype=np.uint16).view(NUMPY[dtype])
        (out,), _ = ops.check_finite_and_unscale([x], 2, device=device)
        assert out.view(np.uint16).tolist() == [0, 0, 1, 2, 2, 2, 3, 4]


@pytest.mark.parametrize(
    ("value", "dtype", "scale", "found"),
    [
        (3e38, "F32", 0.5, True),
        (65504, "F16", 65536, False),
        (65504, "F16", 65504 / 65519, False),
        (65504, "F16", 65504 / 65521, True),
        (np.inf, "BF16", 1e300, True),
        (np.nan, "F64", 2, True),
    ],
)
def test_a_rounded_result_counts_too(device, value, dtype, scale, found):
    assert ops.check_finite_and_unscale([np.array([value], NUMPY[dtype])], scale, device=device)[1] is found


def test_a_fault_in_any_of_many_arrays_is_found_and_all_are_unscaled(device):
    xs = [weights(size, seed=size) for size in (*range(300), 2**20 + 1, 8193)]
    assert not ops.check_finite_and_unscale(xs, 4, device=device)[1]
    for i in (1, 150, 300, 301):
        faulty = [*xs[:i], planted(xs[i], -1, np.nan), *xs[i + 1 :]]
        outs, found = ops.check_finite_and_unscale(iter(faulty), 4, device=device)
        assert found
        np.testing.assert_array_equal(np.concatenate(outs), np.concatenate(faulty) / 4)


def test_selected_rows_keep_their_rows(device):
    sparse = ops.SelectedRows([3], 9, np.ones((1, 2), np.float32))
    (out,), _ = ops.check_finite_and_unscale([sparse], np.array([4]), device=device)
    assert (out.rows, out.height, out.value.tolist()) == ([3], 9, [[0.25, 0.25]])


@pytest.mark.parametrize("scale", [0, -1, np.inf, np.nan, 5e-324])
def test_a_bad_scale_is_refused(scale):
    with pytest.raises(ValueError, match="scale"):
        ops.check_finite_and_unscale([], scale)


@pytest.mark.parametrize(
    ("xs", "message"),
    [(np.ones((2, 2)), "list of arrays"), ({"a": np.ones(2)}, "not dict"), ([np.ones(2), np.arange(2)], r"xs\[1\]")],
)
def test_what_is_no_list_of_floats_is_refused(xs, message):
    with pytest.raises(TypeError, match=message):
        ops.check_finite_and_unscale(xs, 2)


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ((False, 2048, 999, 1), (4096, 0, 0)),
        ((True, 2048, 999, 1), (1638.4, 0, 0)),
        ((False, 2048, 5, 1), (2048, 6, 0)),
        ((True, 2048, 5, 0), (2048, 0, 1)),
        ((True, 1.1, 0, 1), (1, 0, 0)),
        ((False, 2.0**126, 999, 0), (2.0**127, 0, 0)),
        ((False, 2.0**127, 999, 0), (2.0**127, 0, 0)),
    ],
)
def test_the_next_scale(state, expected):
    assert ops.update_loss_scaling(*state, **RULE) == expected


@pytest.mark.parametrize("bad", [{"incr_every": 0}, {"decr_every": 1.5}, {"incr_ratio": 0.5}, {"decr_ratio": np.nan}])
def test_a_bad_rule_is_refused_by_name(bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        ops.update_loss_scaling(False, 1, 0, 0, **RULE | bad)
