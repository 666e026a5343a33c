import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import tensorcheck
from tensorcheck.devices.npu import device
from tests.files import assert_refused, planted, run, run_json, save, weights

NPU = "--device", "npu"
SATURATE = *NPU, "--npu-mode", "saturate"


@pytest.fixture
def damaged(path):
    tensors = {"fine": weights(9), "zeros": np.zeros(4, "f4"), "bad": planted(weights((3, 4)), (2, 1), np.inf)}
    return save(path, tensors)


@pytest.mark.parametrize("mode", ["inf-nan", "saturate"])
def test_a_scan_gives_the_cpus_report(path, mode):
    tensors = {dtype: planted(weights(99, dtype), 7, np.nan) for dtype in ("F16", "F64", "F8_E4M3")}
    tensors |= {"late": planted(weights(9_000_000, "BF16"), -1, -np.inf), "huge": np.full(9, 3e38, "f4")}
    save(path, tensors | {"empty": weights(0), "step": weights((), "I64")}, misalign=1)
    report = run_json("scan", path, *NPU, "--npu-mode", mode, status=1)
    npu = report.pop("npu")
    assert report == run_json("scan", path, status=1)
    assert (npu["register_set"], npu["left_to_cpu"]) == (["late", "F16"], ["F64", "F8_E4M3", "I64"])
    assert npu["looked_finite"] == (npu["register_set"] if mode == "saturate" else [])
    assert (npu["first_set"]["operation"], npu["first_set"]["label"]) == ("Muls", "late")


def test_arrays_are_scanned_too():
    x = planted(weights((50, 60)), (3, 4), np.nan)
    arrays = {"dense": x, "strided": x[1::2], "clean": x[::2]}
    report = tensorcheck.scan(arrays, device="npu")
    assert (report.findings, set(report.npu.register_set)) == (tensorcheck.scan(arrays).findings, {"dense", "strided"})


def test_a_register_that_misses_a_fault_gives_no_pass(damaged, monkeypatch):
    monkeypatch.setattr(device.Npu, "was_set", lambda *_: False)
    with pytest.raises(tensorcheck.DeviceError, match="disagree on whether bad"):
        tensorcheck.scan(damaged, device="npu")


@pytest.mark.parametrize("command", [["scan"], ["norm"], ["norm", "-p", "1", "--axis", "0"], ["unscale"]], ids=" ".join)
def test_saturation_hides_nothing_from_a_command(damaged, tmp_path, command):
    more = [tmp_path / "out", "--scale", 2] if command == ["unscale"] else []
    done = run(*command, damaged, *more, *SATURATE, "--trace", tmp_path / "trace.json")
    assert done.returncode == 1
    assert "the register was set while the values look finite, in bad\n" in done.stdout
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["label"] for event in events if event["ph"] == "i"] == ["bad"]
    if more:
        assert load_file(tmp_path / "out")["bad"][2, 1] == np.finfo("f4").max
        assert "1 NaN or Inf in the input, at [2, 1]" in done.stdout


def test_norm_and_unscale_agree_with_the_cpu(path, tmp_path):
    save(path, {"a": weights((3, 800_000), "BF16"), "zeros": np.zeros((2, 2), "f2"), "ids": weights((5, 2), "I8")})
    ours, cpus = (run_json("norm", path, "--axis", 1, *options) for options in (SATURATE, ()))
    assert ours["npu"]["register_set"] == []
    for mine, theirs in zip(ours["tensors"], cpus["tensors"], strict=True):
        np.testing.assert_allclose(mine["norm"], theirs["norm"], rtol=1e-5)
    for name in ("npu", "cpu"):
        run_json("unscale", path, tmp_path / name, "--scale", 3, "--device", name)
    assert (tmp_path / "npu").read_bytes() == (tmp_path / "cpu").read_bytes()


def test_the_trace_as_a_table(damaged):
    lines = run("scan", damaged, *NPU, "--trace", "-").stdout.splitlines()
    (culprit,) = (line.split() for line in lines if line.endswith("SETS THE FLAG"))
    assert (culprit[1], culprit[-4]) == ("Muls", "bad")
    assert f"The flag was first set by #{culprit[0]} Muls(F32 [12]) in bad." in lines


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("scan model.safetensors --npu-mode saturate", ["--npu-mode", "--device npu"]),
        ("scan model.safetensors --trace t.json", ["--trace", "--device npu"]),
        ("scan model.safetensors --device npu --trace model.safetensors", ["checkpoint"]),
        ("scan model.safetensors --device npu --trace t.json -o t.json", ["same file"]),
        ("scan model.safetensors --device npu --trace - --format json", ["JSON"]),
        ("norm model.safetensors --device npu --trace t.json", ["wide", "F64", "--exclude"]),
        ("unscale model.safetensors out --scale 2 --device npu", ["wide", "F64"]),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(path, tmp_path, arguments, words):
    before = save(path, {"wide": weights(4, "F64")}).read_bytes()
    assert_refused(run(*arguments.split(), cwd=tmp_path), *words)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: before}


def test_devices_says_that_it_is_a_model():
    (npu,) = (row for row in run_json("devices")["devices"] if row["name"] == "npu")
    assert npu["available"]
    assert "a model" in npu["description"]
