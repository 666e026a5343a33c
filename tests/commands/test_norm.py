"""Streaming gives the norms that the whole tensor has, wherever the tiles' edges fall."""

import math
import tracemalloc

import numpy as np
import pytest

from tensorcheck.checkpoints.combine import load_all
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands import norm as command
from tensorcheck.commands.norm import NormOptions
from tensorcheck.errors import TensorcheckError
from tensorcheck.execution import plan
from tensorcheck.execution.run import reading
from tests.files import NUMPY, planted, save, save_sparse, weights
from tests.ops import oracle


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(plan, "TILE_BYTES", 512)
    monkeypatch.setattr(plan, "MAX_SLOTS", 7)
    monkeypatch.setattr(command, "MAX_PARTS", 20)


def norms(path, device="cpu", threads=None, progress=None, **wanted):
    with reading([], device, threads, progress) as reader:
        return command.norm(load_all([str(path)], Selection()), NormOptions(**wanted), Selection(), reader)


def values(norm):
    return np.asarray(norm.norm)


def assert_right(report, tensors, p, axis):
    assert [norm.tensor.name for norm in report.tensors] == list(tensors)
    for norm, x in zip(report.tensors, tensors.values(), strict=True):
        oracle.assert_close(values(norm), oracle.norm(x, p, axis))
    everything = np.concatenate([oracle.wide(x).ravel() for x in tensors.values()])
    assert report.total == pytest.approx(float(oracle.norm(everything, p)), rel=1e-12)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("p", [0, 1, 2, 2.5, -1, math.inf, -math.inf])
def test_every_axis_and_power(path, device, p):
    shapes = (3, 300, 2), (300, 3, 1), (2, 3, 300), (1, 1, 1), (2, 0, 3), (40, 9, 15)
    tensors = {str(shape): weights(shape, seed=seed) for seed, shape in enumerate(shapes)}
    for axis in (None, 0, 1, -1):
        assert_right(norms(save(path, tensors, misalign=1), device, p=p, axis=axis), tensors, p, axis)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("dtype", ["F4", "F6_E2M3", "F8_E4M3", "I64", "BOOL", "C64"])
def test_rows_that_start_anywhere_in_any_dtype(path, dtype):
    tensors = {"x": weights((76, 15), dtype), "y": weights((2, 3 if dtype == "F4" else 2), dtype)}
    for axis in (None, 0, 1):
        assert_right(norms(save(path, tensors), axis=axis), tensors, 2, axis)


def test_tiles_of_the_real_size_on_any_number_of_threads(path, device):
    tensors = {"x": weights((70, 70_001), "BF16")}
    for axis in (None, 0, 1):
        one, three = (norms(save(path, tensors), device, threads, axis=axis) for threads in (1, 3))
        assert_right(one, tensors, 2, axis)
        assert (one.total, values(one.tensors[0]).tobytes()) == (three.total, values(three.tensors[0]).tobytes())


@pytest.mark.usefixtures("small_tiles")
def test_extreme_magnitudes_survive_the_join(path):
    for size in (1e200, 1e-200):
        tensors = {"a": np.full(900, size), "b": np.full(1600, size)}
        assert norms(save(path, tensors)).total == pytest.approx(50 * size, rel=1e-12, abs=0)
    report = norms(save(path, {"a": np.array([1.5e308]), "b": np.array([1.5e308])}))
    assert (report.total, [finding.tensor for finding in report.findings]) == (math.inf, [None])


@pytest.mark.usefixtures("small_tiles")
def test_the_slices_that_are_not_finite_are_named(path):
    x = planted(planted(weights((300, 20)), (299, 9), np.nan), (0, 18), np.inf)
    report = norms(save(path, {"x": x}), axis=0, keepdim=True)
    ((finding,), (norm,)) = report.findings, report.tensors
    assert (finding.index, finding.problem) == ((0, 9), "2 of its 20 norms are not finite, first at [0, 9]")
    assert (norm.low, norm.high) == (np.nanmin(values(norm)), math.inf)
    assert math.isnan(report.total)


def test_memory_holds_neither_the_tensor_nor_its_norms(path):
    save(path, {"x": np.ones((4_000_000, 2), NUMPY["BF16"])})
    norms(path, axis=1)
    tracemalloc.start()
    report = norms(path, threads=2, axis=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24e6
    assert np.array_equal(values(report.tensors[0]), np.full(4_000_000, 2**0.5))


def test_a_file_that_changes_gives_no_result(path):
    save_sparse(path, "F32", 1 << 26)
    with pytest.raises(TensorcheckError, match="changed while it was being read"):
        norms(path, progress=lambda *_: path.write_bytes(b""))
