import tracemalloc

import numpy as np
import pytest

from tensorcheck import ops
from tests.files import NUMPY, WITH_NAN, planted, weights
from tests.ops.oracle import FLOATS


def verdicts(x, device):
    found = ops.has_nan(x, device=device), ops.has_inf(x, device=device), ops.all_finite(x, device=device)
    assert {type(verdict) for verdict in found} == {bool}
    return found


@pytest.mark.parametrize("dtype", WITH_NAN)
@np.errstate(invalid="ignore")
def test_every_kind_of_bit_pattern(device, dtype):
    width = np.dtype(NUMPY[dtype]).itemsize
    top = np.arange(2 ** min(8 * width, 16), dtype=f"u{width}") << max(8 * width - 16, 0)
    x = np.concatenate([top, top | 1]).view(NUMPY[dtype]).reshape(2, -1)
    for test, reference in ((ops.isnan, np.isnan), (ops.isinf, np.isinf), (ops.isfinite, np.isfinite)):
        np.testing.assert_array_equal(test(x, device=device), reference(x), strict=True)
    assert verdicts(x[np.isfinite(x)], device) == (False, False, True)
    assert verdicts(x, device) == (True, np.isinf(x).any(), False)


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_fault_is_found_at_every_edge(device, dtype):
    x = weights(2**21 + 77, dtype)
    assert verdicts(x, device) == (False, False, True)
    for where in (0, 1, 15, 4095, 4096, 8191, 8192, 2**20 - 1, 2**20, x.size - 2, x.size - 1):
        assert verdicts(planted(x, where, np.nan), device) == (True, False, False)
        assert verdicts(planted(x, where, -np.inf), device) == (False, True, False)


def test_only_a_views_own_values_count(device):
    x = planted(weights((300, 401)), (7, 9), np.nan)
    for view in (x.T, x[1::2, ::-1], x[:, ::2], x[8:], x[7, 9], x.ravel()[1:], np.broadcast_to(x[7], (5, 401))):
        assert ops.has_nan(view, device=device) == np.isnan(view).any()
        np.testing.assert_array_equal(ops.isnan(view, device=device), np.isnan(view), strict=True)


@pytest.mark.parametrize("x", [weights((0, 3)), np.arange(5), np.ones(3, bool), weights(8, "F4")], ids=repr)
def test_empty_and_integer_arrays_are_finite(device, x):
    assert verdicts(x, device) == (False, False, True)
    np.testing.assert_array_equal(ops.isfinite(x, device=device), np.ones(x.shape, bool), strict=True)


def test_selected_rows_are_checked_through_their_value(device):
    sparse = ops.SelectedRows([0, 7], 10, np.array([[1, 2], [np.inf, 4]], np.float32))
    assert verdicts(sparse, device) == (False, True, False)
    assert ops.isinf(sparse, device=device).tolist() == [[False, False], [True, False]]


@pytest.mark.parametrize("x", [[1.0], 1.0, None, "nan", np.array(["a"]), ops.SelectedRows([0], 1, [[1.0]])], ids=repr)
def test_other_types_are_refused(x):
    with pytest.raises(TypeError, match="cannot read x"):
        ops.all_finite(x)


def test_nothing_of_the_inputs_size_is_made():
    x = np.ones((4000, 4000), np.float32)

    def work():
        assert ops.all_finite(x[:, ::2])
        assert ops.p_norm(x, axis=0)[0] == ops.p_norm(x.T, axis=1)[0] == 4000**0.5

    work()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 50


def test_a_search_stops_early():
    assert ops.has_nan(np.broadcast_to(np.float32("nan"), (2**42,)))  # an hour of work otherwise
