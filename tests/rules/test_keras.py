"""Two Keras models with equal weights. scripts/fixtures/keras_variants.py had Keras write and run them."""

import base64
import io
import json
import marshal
import os
import shutil
import zipfile
from pathlib import Path

import h5py
import pytest
import torch
from torch import nn

import tensorcheck
from tensorcheck.formats.lambdas import fingerprint
from tests.files import alarms

SUFFIXES = ["keras", "h5"]


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    with zipfile.ZipFile(Path(__file__).parent / "fixtures/keras_variants.zip") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("variants"))
    return folder


def copy_with(source, target, members):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name, data in ({name: old.read(name) for name in old.namelist()} | members).items():
            new.writestr(name, data)
    return target


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["again", "rate", "file", "initializer"])
def test_a_model_that_gives_the_same_outputs(variants, name, suffix):
    base, new = variants / f"base.{suffix}", variants / f"same-{name}.{suffix}"
    report = tensorcheck.diff(base, new)
    assert (report.verdict, report.findings, report.documents) == ("pass", (), ("config",))
    assert alarms(new, like=base, header_only=True) == []


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("activation", "Sequential[0].Conv1D[0].activation"),
        ("epsilon", "Sequential[0].LayerNormalization[0].epsilon"),
        ("padding", "Sequential[0].Conv1D[0].padding"),
        ("wiring", "Add[0].inputs"),
        ("merge", "Add[0]"),
        ("keyword", "MultiHeadAttention[0].inputs"),
        ("code", "Lambda[0].function.code"),
        ("input", "model.input_dtype"),
        ("operation", "Array[0].dtype"),
        ("policy", "Activation[0].dtype"),
        ("seed", "RandomOrder[0].seed"),
        ("option", "RandomOrder[0].options.name"),
        ("sampling", "Dropout[0].rate"),
    ],
)
def test_a_model_that_gives_other_outputs(variants, name, key, suffix):
    base, new = variants / f"base.{suffix}", variants / f"other-{name}.{suffix}"
    report = tensorcheck.diff(base, new)
    assert (report.verdict, report.changes[0].name) == ("fail", key)
    assert set(alarms(new, like=base, header_only=True)) == {"error settings-differ"}


def test_both_formats_describe_a_model_alike(variants):
    report = tensorcheck.diff(variants / "base.keras", variants / "base.h5")
    assert (report.verdict, report.changes, report.documents) == ("pass", (), ("config",))
    assert tensorcheck.diff(variants / "same-again.h5", variants / "base.keras").verdict == "pass"
    assert alarms(variants / "base.h5", like=variants / "base.keras") == []


def legacy_copy(variants, tmp_path):
    """Opens a copy of the legacy file, and gives the names of its weights."""
    file, names = h5py.File(shutil.copy(variants / "base.h5", tmp_path / "new.h5"), "r+"), []
    file.visit(names.append)
    return file, names


def test_weights_that_were_swapped_between_the_formats(variants, tmp_path):
    file, names = legacy_copy(variants, tmp_path)
    with file:
        gamma, beta = (next(file[name] for name in names if name.endswith(end)) for end in ("gamma", "beta"))
        gamma[:], beta[:] = beta[:], gamma[:]
    report = tensorcheck.diff(variants / "base.keras", tmp_path / "new.h5")
    assert (report.verdict, report.findings[0].problem[:5]) == ("fail", "2 of ")


@pytest.mark.parametrize(
    ("edit", "verdict"),
    [
        (lambda file, name: file.move(name, f"{name}_of_a_custom_layer"), "incomplete"),
        (lambda file, name: file.attrs.pop("model_config"), "incomplete"),
        (lambda file, name: file.pop(name), "fail"),
    ],
)
def test_weights_that_cannot_be_paired_between_the_formats(variants, tmp_path, edit, verdict):
    file, names = legacy_copy(variants, tmp_path)
    with file:
        edit(file, next(name for name in names if name.endswith("beta")))
    assert tensorcheck.diff(variants / "base.keras", tmp_path / "new.h5").verdict == verdict


def wrapping(variants, target, module):
    """Writes a model with a layer as Keras describes a TorchModuleWrapper."""
    with zipfile.ZipFile(base := variants / "base.keras") as archive:
        config = json.loads(archive.read("config.json"))
    torch.save(module, saved := io.BytesIO())
    settings = {"name": "wrapper", "trainable": True, "module": base64.b64encode(saved.getvalue()).decode()}
    config["config"]["layers"].append(
        {"module": "keras.layers", "class_name": "TorchModuleWrapper", "config": settings}
    )
    return copy_with(base, target, {"config.json": json.dumps(config)})


def torch_module(activation=None, stride=1, factor=1.0):
    module = nn.Sequential(nn.Conv1d(2, 2, 1, stride), activation or nn.LeakyReLU(0.1), nn.BatchNorm1d(2))
    module.register_buffer("factor", torch.tensor(factor), persistent=False)
    return module


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({}, None),
        ({"activation": nn.Tanh()}, "1"),
        ({"activation": nn.LeakyReLU(0.2)}, "1.negative_slope"),
        ({"stride": 2}, "0.stride"),
        ({"factor": 2.0}, "factor.arguments.0"),
    ],
)
def test_a_wrapped_torch_module_counts_but_for_its_mode_and_its_stored_weights(variants, tmp_path, options, key):
    a = wrapping(variants, tmp_path / "a.keras", torch_module())
    b = wrapping(variants, tmp_path / "b.keras", torch_module(**options).eval())
    report = tensorcheck.diff(a, b)
    assert [change.name for change in report.changes] == ([f"TorchModuleWrapper[0].module.{key}"] if key else [])
    assert report.passed == (key is None)


def test_a_wrapped_pickle_is_not_run(variants, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    a = wrapping(variants, tmp_path / "a.keras", torch_module())
    b = wrapping(variants, tmp_path / "b.keras", MakesAFolder())
    assert (tensorcheck.diff(a, b).verdict, (tmp_path / "made").exists()) == ("fail", False)


@pytest.mark.parametrize(
    ("layer", "key", "values", "counts"),
    [
        (0, "dtype", ["float32", "float16"], False),
        (1, "dtype", ["float32", {"class_name": "DTypePolicy", "config": {"name": "mixed_bfloat16"}}], False),
        (1, "seed", [0, 1], True),
    ],
)
def test_a_custom_dense_counts_in_its_seed_but_not_in_its_precision(variants, tmp_path, layer, key, values, counts):
    with zipfile.ZipFile(base := variants / "base.keras") as archive:
        config = json.loads(archive.read("config.json"))
    config["config"]["layers"][1]["module"] = "my_layers"
    for name, value in zip("ab", values, strict=True):
        config["config"]["layers"][layer]["config"][key] = value
        copy_with(base, tmp_path / f"{name}.keras", {"config.json": json.dumps(config)})
    assert tensorcheck.diff(tmp_path / "a.keras", tmp_path / "b.keras").passed != counts


@pytest.mark.parametrize(("version", "severity"), [(None, "error"), ("3.0.0", "note")])
def test_only_another_version_explains_a_lost_setting(variants, tmp_path, version, severity):
    with zipfile.ZipFile(base := variants / "base.keras") as archive:
        config = json.loads(archive.read("config.json"))
    del config["config"]["layers"][1]["config"]["use_bias"]
    members = {"metadata.json": json.dumps({"keras_version": version})} if version else {}
    new = copy_with(base, tmp_path / "new.keras", members | {"config.json": json.dumps(config)})
    assert [(c.name, c.severity) for c in tensorcheck.diff(base, new).changes] == [("Dense[0].use_bias", severity)]


def test_another_vocabulary_in_the_assets(variants, tmp_path):
    name = "assets/layers/string_lookup/vocabulary.txt"
    a, b = (copy_with(variants / "base.keras", tmp_path / f"{n}.keras", {name: f"[UNK]\n{n}"}) for n in "ab")
    assert [change.name for change in tensorcheck.diff(a, b).changes] == ["assets"]
    assert tensorcheck.diff(a, a).changes == ()


def test_the_code_of_a_lambda_is_known_by_what_it_computes():
    def of(text, file="a.py"):
        return base64.b64encode(marshal.dumps(compile(text, file, "eval"))).decode()

    texts = "x + 1", "x + 2", "x - 1", "y + 1", "x + 1.5", "x + 10**30", "x + -10**30", "x in {1, 2}", "x[1:], 'é', ..."
    assert len({fingerprint(of(text)) for text in texts} - {None}) == len(texts)
    assert all(fingerprint(of(text)) == fingerprint(of(f"\n{text}", "b.py")) for text in texts)
    assert fingerprint(of("x + 1")[:40]) is None
