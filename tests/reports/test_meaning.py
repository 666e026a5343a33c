"""Reports say what they mean, in the shell and in Python."""

import json
import math

import numpy as np
import pytest

import tensorcheck
from tests.files import planted, run, run_json, save, weights

W = weights((32, 32)) * 0.02


@pytest.fixture
def diff(tmp_path):
    def compare(a, b, **options):
        return tensorcheck.diff(save(tmp_path / "a.safetensors", a), save(tmp_path / "b.safetensors", b), **options)

    return compare


def test_a_tensor_that_was_zero_is_not_called_inf(diff):
    report = diff({"lora_A": W, "lora_B": W * 0}, {"lora_A": W * 1.5, "lora_B": W})
    assert [pair.name for pair in report.tensors if pair.was_zero] == ["lora_B"]
    assert "Inf" not in str(report)
    assert "50% at worst" in str(report)
    assert "1 was zero in A" in str(report)
    assert "Inf" not in str(diff({"lora_B": W * 0}, {"lora_B": W}))
    assert not diff({"x": W * 0}, {"x": planted(W, (0, 0), math.inf)}).tensors[0].was_zero


def test_a_diff_that_compared_no_floats_has_no_distance(diff):
    assert json.loads(diff({"x": W}, {"y": W}).to_json())["rel_l2"] is None
    assert diff({"x": np.arange(4)}, {"x": np.arange(4) + 1}).rel_l2 is None
    assert diff({"x": W}, {"x": W}).rel_l2 == 0


def test_the_advice_of_a_diff_follows_its_cause(diff):
    def advice(b, **options):
        return diff({"x": W}, {"x": b}, **options).findings[0].advice

    assert "says only that the two differ" in advice(W * 2)
    assert "--max-rel-l2" not in advice(W * 2, max_rel_l2=0.1)
    assert "NaN" in advice(planted(W, (1, 1), math.nan))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_fill_is_advised_only_where_repair_would_make_it(path, tmp_path, bad):
    for count in (10, 11, 1024):
        save(path, {"x": planted(W.ravel(), slice(count), bad).reshape(W.shape)})
        is_advised = "--fill zero" in tensorcheck.scan(path).findings[0].advice
        is_filled = run("repair", path, tmp_path / f"{count}.safetensors", "--fill", "zero").returncode == 0
        assert is_advised == is_filled == (count == 10)


def test_every_diff_lists_its_layers_in_the_order_of_the_model(diff):
    stacks = [f"{stack}.layers.{number}" for stack in ("encoder", "decoder") for number in (0, 2, 10)]
    layers = ["embed_tokens", *stacks, "classifier"]
    a = {f"{layer}.{part}": W for layer in layers for part in (("q", "k", "v") if layer in stacks else ("weight",))}
    report = diff(dict(sorted(a.items())), {name: x * (2 if name.endswith("10.q") else 1) for name, x in a.items()})
    assert [layer.name for layer in report.by_layer] == layers
    assert [layer.rel_l2 for layer in report.by_layer] == pytest.approx([0, 0, 0, 3**-0.5, 0, 0, 3**-0.5, 0])
    assert "encoder.layers.2 " in str(report)


def test_all_that_was_not_checked_is_listed_last(path, tmp_path):
    done = run("scan", save(path, {"x": W}), tmp_path / "absent", "--header-only")
    assert [line.split(":")[0] for line in done.stdout.splitlines()[-2:]] == ["INCOMPLETE", "not checked"]


@pytest.mark.parametrize("command", ["scan", "norm", "show", "show x", "diff", "kl", "timeline"])
def test_to_json_gives_what_the_command_writes(tmp_path, command):
    path = str(save(tmp_path / "run/step-1/model.safetensors", {"x": W}))
    name, *rest = command.split()
    arguments = {"diff": [path, path], "kl": [path, path], "timeline": [str(tmp_path / "run")]}.get(name, [path, *rest])
    report = getattr(tensorcheck, name)(*arguments)
    assert json.loads(report.to_json()) == run_json(name, *arguments)
    assert str(report) == run(name, *arguments).stdout.rstrip("\n")
    assert repr(report) == f"<{type(report).__name__}: pass, 0 findings>"


def test_seal_and_repair_from_python(tmp_path):
    model, backup = (save(tmp_path / name / "model.safetensors", {"x": W}) for name in ("model", "backup"))
    sealed = tensorcheck.seal(model.parent)
    assert json.loads(sealed.to_json())["sealed"] == ["model.safetensors"]
    with pytest.raises(tensorcheck.TensorcheckError, match="exists"):
        tensorcheck.seal(model.parent)
    save(model, {"x": planted(W, (1, 1), 0.5)})
    assert [finding.rule for finding in tensorcheck.scan(model.parent).findings] == ["checksum-mismatch"]
    repaired = tensorcheck.repair(model.parent, f"{tmp_path}/fixed/", source=backup.parent)
    assert repaired.passed
    assert [change["action"] for change in json.loads(repaired.to_json())["changes"]] == ["restored"]
    assert (tmp_path / "fixed/model.safetensors").read_bytes() == backup.read_bytes()
    with pytest.raises(tensorcheck.TensorcheckError):
        tensorcheck.repair(model.parent, model.parent, force=True)
