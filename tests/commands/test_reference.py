import os

import numpy as np
import pytest

import tensorcheck
from tests.files import alarms, save, save_shards, weights

A, B, C = ({name: weights((4, 6))} for name in "abc")
UNLIKE = ["error unlike-reference"]


def test_missing_extra_and_reshaped(tmp_path):
    save_shards(tmp_path / "good", [A, B, C])
    new = {"a": weights((4, 6), "BF16"), "b": weights((6, 4)), "d": weights(2)}
    for target in (new, save(tmp_path / "new.safetensors", new)):
        findings = tensorcheck.scan(target, like=tmp_path / "good").findings
        assert {finding.tensor: finding.problem for finding in findings} == {
            "b": "Its shape is [6, 4], but [4, 6] in the reference",
            "c": "It is missing; the reference has it as [4, 6]",
            "d": "It is extra: the reference has no such tensor",
        }


def test_only_the_references_header_is_read(path):
    save(path, {"a": np.full((4, 6), np.nan)})
    os.truncate(path, path.stat().st_size - 4 * 6 * 8)
    assert alarms(A, like=path) == []


def test_a_selection_applies_to_both(tmp_path, path):
    new = save(tmp_path / "new.safetensors", A | C)
    assert alarms(new, like=save(path, A | B), exclude=["b", "c"]) == []
    assert alarms(new, like=path, exclude="c") == alarms(A | C, like=path, exclude="c") == UNLIKE


def test_one_shard_cannot_show_what_is_missing(tmp_path, path):
    first, _ = save_shards(tmp_path / "new", [A, B])
    report = tensorcheck.scan(first, like=save(path, A | B))
    assert report.passed
    assert "whether a tensor is missing" in report.not_checked[1].reason


def test_a_pipelines_components_are_paired(tmp_path):
    for top, parts in {"good": (A, B, C), "new": (A, C)}.items():
        for name, tensors in zip(("unet", "vae", "text_encoder"), parts, strict=False):
            save(tmp_path / top / name / "diffusion_pytorch_model.safetensors", tensors)
    report = tensorcheck.scan(tmp_path / "new", like=tmp_path / "good")
    assert [checkpoint.verdict for checkpoint in report.checkpoints] == ["pass", "fail", "fail"]
    assert report.checkpoints[2].path == str(tmp_path / "new/text_encoder")
    part = tensorcheck.scan(tmp_path / "new/unet", like=tmp_path / "good")
    assert (part.verdict, len(part.not_checked)) == ("pass", 2)
    assert tensorcheck.scan(A, like=tmp_path / "good").verdict == "incomplete"


def test_an_optimizers_state_is_not_held_to_the_model(tmp_path, path):
    save(tmp_path / "new/model.safetensors", A)
    save(tmp_path / "new/optimizer.safetensors", B)
    assert alarms(tmp_path / "new", like=save(path, A)) == []


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "no such file"), ("empty", "no .safetensors"), ("page", "web page"), ("part", "shards is missing")],
)
def test_a_reference_that_cannot_be_used(tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "page").write_text("<html>")
    save_shards(tmp_path / "part", [A, B])[0].unlink()
    with pytest.raises(tensorcheck.PolicyError, match=message):
        tensorcheck.scan(A, like=tmp_path / name)
