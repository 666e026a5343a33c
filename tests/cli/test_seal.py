"""`tensorcheck seal`"""

import hashlib
import json
import os

import numpy as np
import onnx
import pytest
import xxhash

import tensorcheck
from tensorcheck.commands.scan.scanner import Scanner
from tests.files import (
    assert_refused,
    mismatches,
    planted,
    run,
    run_json,
    run_process,
    save,
    save_shards,
    seal,
    weights,
)
from tests.saves import flip

SEAL = "tensorcheck.seal"


@pytest.fixture
def model(tmp_path):
    save_shards(top := tmp_path / "model", [{f"{i}.weight": weights((100, 300), seed=i)} for i in range(2)])
    for name in "config.json", "parts/ünï code.txt", ".hidden", ".git/HEAD":
        (top / name).parent.mkdir(exist_ok=True)
        (top / name).write_text("{}")
    (top / "empty").touch()
    return top


def assert_right(place):
    """Holds a seal to its files, as the docs describe it. Gives their names."""
    entries = json.loads(place.read_text())["files"]
    for entry in entries:
        data, step = (place.parent / entry["name"]).read_bytes(), entry["block_bytes"]
        hashes = "".join(xxhash.xxh3_128_hexdigest(data[at : at + step]) for at in range(0, len(data), step))
        assert (entry["size"], entry["xxh3_128"]) == (len(data), hashes)
    return [entry["name"] for entry in entries]


def test_a_folder_is_sealed_with_all_that_is_not_hidden(model):
    report = run_json("seal", model)
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    names = ["config.json", "empty", *shards, "model.safetensors.index.json", "parts/ünï code.txt"]
    assert assert_right(model / SEAL) == report["sealed"] == names
    assert (report["verdict"], report["findings"], report["written"]) == ("pass", [], str(model / SEAL))
    assert "the seal: 5 files" in run("scan", "--strict", model).stdout


@pytest.mark.parametrize("options", [("--threads", 1), ("--threads", 3), ("--device", "npu")])
def test_blocks_that_straddle_tensors_and_jobs(path, options):
    tensors = {"b": weights(3), "w": weights(5_000_001), "ids": weights(70_001, "I64"), "x": weights(900_001, "F16")}
    seal(save(path, tensors, misalign=3), *options)
    assert assert_right(path.with_name(f"{path.name}.{SEAL}")) == [path.name]


def test_on_each_device(model, device):
    assert len(assert_right(seal(model, "--device", device) / SEAL)) == 6


@pytest.mark.parametrize("spelling", [".", "./", "../model", "parts/.."])
def test_any_spelling_of_a_folder(model, spelling):
    assert run("seal", spelling, cwd=model).returncode == 0
    assert len(assert_right(model / SEAL)) == 6


def test_names_are_the_same_in_any_locale(model):
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    (model / "SHA256SUMS").write_bytes(f"{hashlib.sha256(b'{}').hexdigest()}  parts/ünï code.txt".encode())
    assert run_process("seal", model, env=plain).returncode == 0
    assert "parts/ünï code.txt" in assert_right(model / SEAL)
    done = run_process("scan", model, "--verify", "--strict", env=plain)
    assert (done.returncode, "not here" in done.stdout) == (0, False), done.stderr


def test_a_file_is_sealed_with_those_that_it_loads(model):
    index = seal(model / "model.safetensors.index.json")
    assert len(assert_right(model / f"{index.name}.{SEAL}")) == 3
    graph = onnx.helper.make_graph([], "graph", [], [], [onnx.numpy_helper.from_array(weights((50, 50)), "w")])
    onnx.save(onnx.helper.make_model(graph), model / "m.onnx", save_as_external_data=True, location="values")
    assert assert_right(model / f"{seal(model / 'm.onnx').name}.{SEAL}") == ["m.onnx", "values"]
    flip(model / "values", 0)
    assert mismatches(model / "m.onnx") == mismatches(model) == [("values", "w")]


def test_what_fails_is_sealed_only_by_force(path):
    save(path, {"w": planted(weights((8, 8)), (1, 2), np.nan)})
    refused = run("seal", path.parent)
    assert (refused.returncode, refused.stdout.splitlines()[-1]) == (1, "not sealed; --force would seal it as it is")
    assert (run_json("seal", path, status=1)["written"], os.listdir(path.parent)) == (None, [path.name])
    forced = run("seal", path.parent, "--force", "-q")
    assert (forced.returncode, "sealed anyway: 1 file" in forced.stdout) == (1, True)
    assert [finding.rule for finding in tensorcheck.scan(path.parent).findings] == ["nan"]
    assert run("seal", path, "--ignore", "nan").returncode == 0


@pytest.mark.parametrize("is_named", [False, True])
def test_a_format_that_is_not_read_is_sealed_by_force(tmp_path, is_named):
    (path := tmp_path / "model.tflite").write_bytes(b"\x1c\0\0\0TFL3" + bytes(range(256)) * 200)
    target = path if is_named else tmp_path
    assert run_json("seal", target, status=2)["written"] is None
    assert run_json("seal", target, "--force", status=2)["sealed"] == ["model.tflite"]
    assert mismatches(target) == []
    flip(path, 40_000)
    assert mismatches(target) == [("model.tflite", None)]


def test_a_seal_is_replaced_only_by_force(model):
    older = (seal(model) / SEAL).read_bytes()
    (model / "config.json").write_text('{"meant": true}')
    assert_refused(run("seal", model), f"{SEAL} exists", "--force")
    assert (model / SEAL).read_bytes() == older
    (model / SEAL).write_bytes(older[:50])
    assert run("seal", model, "--force", "--strict").returncode == 0
    assert tensorcheck.scan(model, strict=True).passed


def test_damage_that_an_inner_seal_shows_is_not_sealed(model):
    flip(next(seal(model).glob("*.safetensors")), -4)
    assert [finding["rule"] for finding in run_json("seal", model.parent, status=1)["findings"]] == [
        "checksum-mismatch"
    ]
    assert not (model.parent / SEAL).exists()


@pytest.mark.parametrize(
    ("name", "words"), [("config.json", "changed while"), ("late.txt", "files were added or removed")]
)
def test_a_folder_that_changes_meanwhile_is_not_sealed(model, monkeypatch, name, words):
    report = Scanner.report

    def report_and_write(*arguments):
        done = report(*arguments)
        (model / name).write_text("{  }")
        return done

    monkeypatch.setattr(Scanner, "report", report_and_write)
    assert_refused(run("seal", model, "--force"), words)
    assert not (model / SEAL).exists()


def test_what_cannot_be_sealed_is_refused(model, tmp_path):
    (tmp_path / "bare").mkdir()
    assert_refused(run("seal", "https://me:secret@127.0.0.1/m.safetensors"), "https://127.0.0.1/m", "a local copy")
    assert_refused(run("seal", tmp_path / "none"), "none: no such file")
    assert_refused(run("seal", tmp_path / "bare", "--force"), "no .safetensors files")
    assert_refused(run("seal", model / SEAL), "is a seal")
    assert_refused(run("seal", model, "-o", model / "parts/report.json"), "-o must lie outside")
    assert_refused(run("seal", model, "--device", "npu", "--trace", model / "trace.json"), "--trace must lie outside")
    assert_refused(run("scan", model, "-o", model / SEAL), "names a seal")
    if hasattr(os, "mkfifo"):
        os.mkfifo(model / "pipe")
        assert_refused(run("seal", model, "--force"), "pipe: not a regular file")
    assert list(tmp_path.rglob("*.seal")) == []
