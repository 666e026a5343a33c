"""What the pass measures beyond the report's fields, and how work is shared out."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorcheck import devices
from tensorcheck.checkpoints.find import find_weights
from tensorcheck.checkpoints.load import load
from tensorcheck.checkpoints.select import Selection
from tensorcheck.devices.runtime.threads import in_order
from tensorcheck.dtypes import DTYPES
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.measure import Measurer, Wanted
from tensorcheck.execution.pools import Threads
from tensorcheck.execution.run import Reader
from tests.files import NUMPY, save, weights
from tests.oracle import widen, zero_runs


def measure(path, device, tensors, wants_rows=lambda tensor: False):
    wanted = Wanted(lambda every: list(filter(wants_rows, every)), {})
    measurer = Measurer(Reader(devices.select(device), 2), Cache(None), Selection(), wanted)
    groups, _ = find_weights([str(save(path, tensors, misalign=5))])
    ((_, statistics),) = measurer.measure(load(groups, Selection()))
    table = statistics.files[0].table
    return {name: table.measurement(row) for row, name in enumerate(table.names)}


def assert_runs(measured, x):
    runs = zero_runs(x)
    assert measured.leading_zeros == (len(runs[0]) if runs and runs[0].start == 0 else 0)
    assert measured.trailing_zeros == (len(runs[-1]) if runs and runs[-1].stop == x.size else 0)
    longest = max(runs, key=len, default=range(0))
    assert measured.longest_zeros == (
        longest if DTYPES[measured.statistics.dtype].size(len(longest)) >= 32768 else range(0)
    )


@settings(max_examples=80)
@given(
    dtype=st.sampled_from(["BF16", "F32", "U8", "F4", "I64"]),
    lengths=st.lists(st.sampled_from([0, 1, 5, 4095, 4096, 8192, 16_383, 16_384, 32_768, 70_001]), max_size=7),
)
def test_zero_runs_are_exact(path, device, dtype, lengths):
    x = np.concatenate([np.zeros(0), *(np.full(n, i % 2) for i, n in enumerate(lengths))]).astype(NUMPY[dtype])
    x = x[: x.size // 2 * 2]
    assert_runs(measure(path, device, {"x": x})["x"], x)


def test_a_zero_run_across_tasks_may_hold_negative_zeros(path, device):
    x = np.ones(11_000_000, np.float32)
    x[:9], x[4_000_001:8_500_000], x[5_000_000], x[-70_000:] = 0, 0, -0.0, 0
    assert_runs(measure(path, device, {"x": x})["x"], x)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("BF16", (20_000, 577)), ("F32", (7, 65_536)), ("F64", (3, 65_536)), ("F16", (100, 1)), ("F4", (999, 330))],
)
def test_row_norms(path, device, dtype, shape):
    x = weights(shape, dtype)
    x[1] = 0
    tensors = {
        "before": weights((4, 4), dtype),
        "x": x,
        "other": weights((4, 4), dtype),
        "after": weights((2, 8), dtype),
    }
    measured = measure(path, device, tensors, wants_rows=lambda tensor: tensor.name != "other")
    assert not measured.pop("other").row_norms
    for name, result in measured.items():
        np.testing.assert_allclose(result.row_norms, np.sqrt(np.square(widen(tensors[name])).sum(1)), rtol=1e-6)


def test_row_norms_of_extreme_and_non_finite_rows(path, device):
    x = np.array([[3e200, 4e200], [3e-200, 4e-200], [1e300, 1e-300], [np.nan, 1e300], [np.nan, 0], [1, -np.inf]])
    norms = measure(path, device, {"x": x}, wants_rows=lambda tensor: True)["x"].row_norms
    np.testing.assert_allclose(norms, [5e200, 5e-200, 1e300, np.nan, np.nan, np.inf], rtol=1e-12)


def test_rows_past_the_limits_are_scanned_without_norms(path):
    tensors = {"long": weights((2, 65_537)), "many": weights((2**21 + 1, 1)), "split byte": weights((2, 3), "F4")}
    for name, measured in measure(path, "cpu", tensors, wants_rows=lambda tensor: True).items():
        assert not measured.row_norms
        assert measured.statistics.count == tensors[name].size


def test_results_keep_the_order_of_jobs_that_finish_out_of_order():
    second_is_done = threading.Event()

    def work(job):
        assert second_is_done.wait(30) if job == 0 else not second_is_done.set()
        return job

    assert list(in_order(work, range(50), workers=2)) == list(range(50))


def test_jobs_grow_only_while_each_thread_has_several_left():
    assert [Threads(2, growth=4).job_bytes(10, left) for left in (9999, 320, 200, 80, 0, -5)] == [
        40,
        40,
        25,
        10,
        10,
        10,
    ]
    assert Threads(2).job_bytes(10, 9999) == 10


def test_only_a_few_jobs_are_taken_ahead():
    jobs = iter(range(1000))
    results = in_order(abs, jobs, workers=2)
    assert next(results) == 0
    assert next(jobs) < 20
