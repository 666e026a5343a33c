"""Two Keras models with equal weights. scripts/fixtures/keras_variants.py had Keras write and run them."""

import base64
import json
import marshal
import zipfile
from pathlib import Path

import pytest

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
    assert (report.changes, report.documents) == ((), ("config",))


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
