"""complex128, the one dtype that safetensors lacks, and the only one whose values are wider than a register."""

import json
import struct

import numpy as np
import pytest
import torch

import tensorcheck
from tensorcheck import devices, ops
from tensorcheck.devices.base import MAX_ROW, Segment, Task
from tensorcheck.interop.arrays import as_array
from tensorcheck.storage.arrays import Memory
from tests.files import alarms, frame, planted, run, run_json, weights
from tests.oracle import assert_statistics, widen
from tests.saves import assert_holds, tensors_of

X = weights((700, 900), "C128")  # more than one of any piece or tile that is counted in values
LARGEST = np.finfo(np.float64).max


def statistics(x, device):
    return tensors_of(tensorcheck.scan({"x": x}, device=device))["x"]


def stored(path, x):
    np.savez(path, w=x)
    return path


@pytest.mark.long_double
@pytest.mark.parametrize("scale", [1e-300, 1e-160, 1e-120, 1, 1e120, 1e160, 1e300])
def test_statistics_and_norms_at_any_magnitude(device, scale):
    x = X[:40] * scale
    assert_statistics(statistics(x, device), x)
    sizes = widen(x)
    for p in 1, 2, 3, 2.5:
        expected = ((sizes**p).sum(1) ** (1 / np.longdouble(p))).astype(float)
        assert ops.p_norm(x, p, 1, device=device) == pytest.approx(expected, rel=1e-12, abs=0)
    live = torch.from_numpy(x).to(device)
    assert tensorcheck.Guard([live, live.T[::2]]).check().norms["0"] == pytest.approx(
        float(np.sqrt((sizes**2).sum())), rel=1e-12, abs=0
    )


def test_only_a_part_that_is_not_finite_makes_a_value_so(device):
    finite = [complex(a, b) for a in (LARGEST, -LARGEST) for b in (LARGEST, -LARGEST)] + [5e-324j, 0]
    bad = [complex(1, np.nan), complex(np.inf, np.nan), complex(np.inf, -np.inf), complex(-np.inf, LARGEST)]
    x = np.array(finite + bad)
    found = statistics(x, device)
    assert (found.nan, found.posinf, found.neginf, found.zeros, found.min, found.max) == (2, 1, 1, 1, 0, LARGEST)
    assert ops.isfinite(x, device=device).tolist() == np.isfinite(x).tolist()
    assert (ops.all_finite(x[:6], device=device), ops.has_nan(x, device=device)) == (True, True)
    assert tensorcheck.Guard({"a": torch.from_numpy(x[:6]).to(device), "b": x}).check().bad == ["b"]


def test_strided_arrays_where_they_lie(device):
    views = {"rows": X[::3], "columns": X[:, ::2], "turned": X.T[1:]}
    on_device = torch.from_numpy(X).to(device)
    live = {"rows": on_device[::3], "columns": on_device[:, ::2], "turned": on_device.T[1:].conj()}
    assert_holds(tensorcheck.scan(live, device=device), views)
    assert_holds(tensorcheck.scan(views, device=device), views)


@pytest.mark.parametrize("arranged", [np.array, np.asfortranarray, lambda x: x.astype(">c16")])
def test_every_command(tmp_path, device, arranged):
    good = stored(tmp_path / "good.npz", X)
    bad = stored(tmp_path / "bad.npz", arranged(planted(X, (650, 3), complex(1, np.nan))))
    moved = stored(tmp_path / "moved.npz", arranged(planted(X, (650, 3), X[650, 3] + 2j)))
    on = "--device", device
    (finding,) = run_json("scan", bad, *on, status=1)["findings"]
    assert (finding["rule"], finding["index"]) == ("nan", [650, 3])
    assert alarms(good) == []
    (pair,) = run_json("diff", good, moved, *on, status=1)["tensors"]
    assert (pair["changed"], pair["max_abs"]) == (1, pytest.approx(2))
    assert run_json("norm", good, *on)["total"] == pytest.approx(np.linalg.norm(X), rel=1e-12)
    assert "650" in run("show", bad, "w", *on).stdout
    huge = stored(tmp_path / "huge.npz", arranged(planted(X, (650, 3), 1e9j)))
    assert [finding["index"] for finding in run_json("scan", huge, *on, "--strict", status=1)["findings"]] == [[650, 3]]


def test_diff_beside_complex64(tmp_path):
    narrow = X.astype(np.complex64)
    a, b = stored(tmp_path / "a.npz", X), stored(tmp_path / "b.npz", narrow)
    (pair,) = run_json("diff", a, b, status=1)["tensors"]
    assert pair["rel_l2"] == pytest.approx(np.linalg.norm(X - narrow) / np.linalg.norm(X), rel=1e-9)


@pytest.mark.parametrize("turned", [False, True])
def test_repair(tmp_path, turned):
    def saved(name, x):
        torch.save({"w": torch.from_numpy(np.asfortranarray(x) if turned else x)}, tmp_path / name)
        return tmp_path / name

    bad, out = saved("bad.pt", planted(X, (650, 3), complex(1, np.inf))), tmp_path / "out.pt"
    assert run("repair", bad, out, "--fill", "zero").returncode == 0
    assert np.array_equal(torch.load(out)["w"], planted(X, (650, 3), 0))
    assert run("repair", bad, out := tmp_path / "again.pt", "--from", saved("good.pt", X)).returncode == 0
    assert np.array_equal(torch.load(out)["w"], X)


def test_the_npu_leaves_a_scan_to_the_cpu_and_refuses_an_operator():
    report = tensorcheck.scan({"x": planted(X[0], 5, np.nan)}, device="npu")
    assert (report.verdict, report.npu.left_to_cpu) == ("fail", ("C128",))
    with pytest.raises(TypeError, match="it has no C128"):
        ops.p_norm(X, device="npu")


def test_paddles_inference_format(tmp_path):
    description = bytes([0x08, 24, 0x10, 100])  # the type COMPLEX128, and one axis
    start = struct.pack("<LQLl", 0, 0, 0, len(description))
    (tmp_path / "model.pdiparams").write_bytes(start + description + X[0, :100].tobytes())
    assert_holds(tensorcheck.scan(tmp_path / "model.pdiparams"), {"0": X[0, :100]})


@pytest.mark.parametrize("tensors", [1, 5000])
@pytest.mark.parametrize("name", ["C128", "complex128"])
def test_safetensors_has_no_such_dtype(path, tensors, name):
    header = {f"t{i}": {"dtype": name, "shape": [1], "data_offsets": [16 * i, 16 * i + 16]} for i in range(tensors)}
    path.write_bytes(frame(json.dumps(header, separators=(",", ":")).encode(), X.tobytes()[: 16 * tensors]))
    finding = tensorcheck.scan(path).findings[0]
    assert (finding.rule, "unknown dtype" in finding.message, "only as" in finding.message) == (
        "bad-header",
        True,
        False,
    )


@pytest.mark.long_double
@pytest.mark.parametrize("dtype", ["F64", "C128"])
@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_row_norms_at_any_magnitude(device, dtype, scale):
    x = weights((5, MAX_ROW), dtype) * scale
    x[1], x[2, 7], x[3, 9] = 0, np.nan, np.inf
    array = as_array(x)
    task = Task(Memory(None, x), array.dtype, [Segment(array.address, 0, x.size, MAX_ROW)], ["x"])
    (partial,) = devices.select(device).summarise(task)
    expected = np.sqrt((widen(x) ** 2).sum(1)).astype(float)
    assert list(partial.row_norms) == pytest.approx(expected, rel=1e-12, abs=0, nan_ok=True)
