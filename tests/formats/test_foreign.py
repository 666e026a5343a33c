"""No file of weights is passed over in silence."""

import pytest
import torch

import tensorcheck
from tests.files import alarms, assert_refused, pack, run, save, weights

W = {"fc.weight": weights((4, 4))}
NOISE = weights(200).tobytes()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 100\n"
FOREIGN = {
    "model.msgpack": (b"\x81\xa6params" + NOISE, "no other msgpack is read"),
    "model.tflite": (b"\x1c\0\0\0TFL3" + NOISE, "a TFLite file"),
    "model.engine": (b"ftrt" + NOISE, "a TensorRT engine"),
    "model.nemo": (NOISE, "named as an archive"),
    "old.ocdbt": (b"\x0c\xdb\x3a\x2a" + NOISE, "a stray part of an Orbax checkpoint"),
    "openvino_model.bin": (NOISE, "OpenVINO's weights"),
    "model.ckpt.data-00000-of-00001": (NOISE, "a part of a TensorFlow checkpoint"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_format_that_is_not_read_is_named(tmp_path, name):
    data, kind = FOREIGN[name]
    (path := tmp_path / name).write_bytes(data)
    assert_refused(run("scan", path), kind)
    assert_refused(run("scan", tmp_path), kind)
    assert_refused(run("norm", path), kind)
    save(tmp_path / "model.safetensors", W)
    report = tensorcheck.scan(tmp_path)
    assert (report.verdict, [kind in gap.reason for gap in report.not_checked]) == ("pass", [True])


@pytest.mark.parametrize("ending", [".1", ".gz", ".filepart", ".bak", "~"])
def test_a_leftover_is_listed(tmp_path, ending):
    save(tmp_path / "model.safetensors", W)
    leftover = save(tmp_path / f"model.safetensors{ending}", W)
    report = tensorcheck.scan(tmp_path)
    assert (report.verdict, [gap.path for gap in report.not_checked]) == ("pass", [str(leftover)])
    assert len(tensorcheck.scan(leftover).files[0].tensors) == 1


@pytest.mark.parametrize("name", ["model.sft", "MODEL.SFT", "model.pt", "pytorch_model.bin", "model.onnx"])
def test_safetensors_are_read_under_another_suffix(tmp_path, name):
    (tmp_path / name).write_bytes(pack(W))
    report = tensorcheck.scan(tmp_path)
    assert (report.verdict, report.files[0].tensors[0].count) == ("pass", 16)


@pytest.mark.parametrize("name", ["model.safetensors", "model.sft"])
def test_a_pickle_that_is_named_as_safetensors_does_not_load(tmp_path, name):
    torch.save({"w": torch.ones(2)}, tmp_path / name)
    assert alarms(tmp_path) == ["error not-safetensors"]


@pytest.mark.parametrize("name", ["pytorch_model.bin", "last.ckpt", "model.pt", "model.onnx", "model.pdparams"])
@pytest.mark.parametrize("data", [POINTER, b"<!DOCTYPE html><html></html>", b'{"error": "Not found"}', b""])
def test_a_pointer_or_a_reply_in_the_place_of_weights(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert alarms(tmp_path) == alarms(tmp_path / name) == ["error not-safetensors"]
