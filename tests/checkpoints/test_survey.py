"""Folders as training runs and downloads leave them."""

import json

import numpy as np
import pytest
import torch

import tensorcheck
from tensorcheck.paths import below
from tests.files import save, save_shards, weights

W = {"fc.weight": weights((4, 4))}


def verdicts(top, names):
    for path in (top / name for name in names.split()):
        save(path, W)
        if path.suffix in (".pt", ".pth", ".bin") and not path.name.startswith(("train.", "llama.")):
            torch.save({"fc.weight": torch.from_numpy(W["fc.weight"])}, path)
        elif path.suffix in (".engine", ".bin", ".msgpack", ".tflite"):
            path.write_bytes(weights(100).tobytes())
        elif path.suffix != ".safetensors":
            path.write_text("{}")
    report = tensorcheck.scan(top)
    return report, {below(checkpoint.path, str(top)): checkpoint.verdict for checkpoint in report.checkpoints}


@pytest.mark.parametrize(
    "names",
    [
        "checkpoint-9/config.json",
        "tmp-checkpoint-9/optimizer.pt tmp-checkpoint-9/training_args.bin tmp-checkpoint-9/rng_state_0.pth",
        "b/trainer_state.json",
        "b/adapter_config.json b/checkpoint-1/adapter_model.safetensors",
        "checkpoint-9/optimizer-00001-of-00001.safetensors checkpoint-9/optim.safetensors",
        "b/adapter_config.json b/README.md",
    ],
)
def test_a_save_without_weights(tmp_path, names):
    report, _ = verdicts(tmp_path, f"a/model.safetensors {names}")
    crashed = tmp_path / names.split("/")[0]
    assert [(finding.rule, finding.path) for finding in report.findings] == [("missing-weights", str(crashed))]
    assert report.verdict == tensorcheck.scan(crashed).verdict == "fail"


def test_an_empty_save_and_one_with_only_an_optimizer(tmp_path, monkeypatch):
    (tmp_path / "checkpoint-1").mkdir()
    report, _ = verdicts(tmp_path, "checkpoint-2/optimizer.safetensors")
    assert [finding.rule for finding in report.findings] == ["missing-weights"] * 2
    monkeypatch.chdir(tmp_path / "checkpoint-1")
    assert tensorcheck.scan(".").verdict == "fail"


@pytest.mark.parametrize(
    ("names", "left_out"),
    [
        ("trainer_state.json checkpoint-1/model.safetensors", 0),
        ("checkpoint-1/adapter_config.json checkpoint-1/default/adapter_model.safetensors", 0),
        ("model.safetensors pytorch_model.bin optimizer.pt model.tflite flax_model.msgpack", 2),
        ("model.safetensors original/consolidated.00.pth tflite/config.json tflite/model.tflite", 1),
        ("checkpoint-1/model.safetensors checkpoint-1/global_step1/mp_rank_00_model_states.pt", 0),
        ("pytorch_model.bin model.tflite", 1),
        ("a/model.safetensors data/train.bin stats.pt", 1),
        ("a/model.safetensors .venv/lib/site-packages/lpips/alex.pth", 1),
        ("snapshots/a/model.safetensors blobs/0123.incomplete", 1),
    ],
)
def test_unread_formats_beside_weights_are_only_listed(tmp_path, names, left_out):
    report, _ = verdicts(tmp_path, names)
    assert (report.verdict, report.findings, len(report.not_checked)) == ("pass", (), left_out)


def test_a_list_of_paths_among_installed_packages_is_not_listed(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/hook.pth").write_text("import hook\n")
    report, _ = verdicts(tmp_path, "a/model.safetensors")
    assert (report.verdict, report.not_checked) == ("pass", ())


@pytest.mark.parametrize(
    "names",
    [
        "a/model.safetensors b/tf_model.tflite",
        "a/model.safetensors b/model.safetensors.part",
        "model.safetensors b/flax_model.tflite",
        "model.safetensors checkpoint-2/model.engine",
        "checkpoint-5/ema/model.safetensors checkpoint-5/model.engine",
        "lora/adapter_model.safetensors weights.engine config.json",
        "model.safetensors b/weights.engine b/config.json",
        "a/model.safetensors b/llama.q4_0.bin b/config.json",
        "value_head.safetensors model.safetensors.part",
        "a/model.safetensors models--b/blobs/0123.incomplete models--b/snapshots/c/config.json",
        "a/model.safetensors b/model.tflite b/optimizer.safetensors b/optimizer.pt",
    ],
)
def test_a_checkpoint_in_another_format_alone_is_incomplete(tmp_path, names):
    report, _ = verdicts(tmp_path, names)
    (gap,) = report.not_checked
    assert (report.verdict, report.findings) == ("incomplete", ())
    assert names.split()[1].split("/")[-1] in gap.reason


def test_a_pipeline_has_a_verdict_for_each_model(tmp_path):
    configs = "model_index.json scheduler/scheduler_config.json unet/config.json vae/config.json"
    assert verdicts(tmp_path, configs)[0].findings == ()
    _, found = verdicts(tmp_path, "unet/diffusion_pytorch_model.safetensors")
    assert found == {"unet": "pass", "vae": "fail"}


def test_a_pipeline_that_lacks_a_component(tmp_path):
    save(tmp_path / "vae/diffusion_pytorch_model.safetensors", W)
    index = dict.fromkeys(["vae", "unet", "safety_checker"], ("diffusers", "Model")) | {"image_encoder": [None, None]}
    (tmp_path / "model_index.json").write_text(json.dumps(index | {"_class_name": "Pipeline"}))
    (tmp_path / "vae/config.json").write_text("{}")
    (finding,) = tensorcheck.scan(tmp_path).findings
    assert (finding.severity, finding.rule, finding.path) == ("error", "missing-weights", str(tmp_path / "unet"))


def test_checkpoints_are_named_and_ordered_as_people_know_them(tmp_path):
    save_shards(tmp_path / "checkpoint-200", [W, {"x": np.full(2, np.nan)}])
    save_shards(tmp_path / "z", [W, {"x": weights(2)}], index=None)
    _, found = verdicts(tmp_path, "checkpoint-1000/model.safetensors lora/style.safetensors z/model.fp16.safetensors")
    assert list(found.items()) == [
        ("checkpoint-200", "fail"),
        ("checkpoint-1000", "pass"),
        ("lora/style.safetensors", "pass"),
        ("z/model-*-of-00002.safetensors", "pass"),
        ("z/model.fp16.safetensors", "pass"),
    ]


def test_an_unreadable_shard_makes_its_checkpoint_incomplete(tmp_path):
    first, _ = save_shards(tmp_path, [W, {"x": weights(2)}])
    first.unlink()
    first.symlink_to("gone")
    assert [checkpoint.verdict for checkpoint in tensorcheck.scan(tmp_path).checkpoints] == ["incomplete"]


def test_an_index_that_is_only_inexact_gives_notes(tmp_path):
    first, second = save_shards(tmp_path, [W, {"x": weights(2), "y": weights(2)}])
    index = {"metadata": {"total_size": 80}, "weight_map": {"fc.weight": first.name, "x": second.name}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert [(f.severity, f.problem[:22]) for f in tensorcheck.scan(tmp_path).findings] == [
        ("note", "The index leaves out 1")
    ]
    index["metadata"]["total_size"] = 81
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "81 bytes, and the tensors take 80" in tensorcheck.scan(tmp_path).findings[1].problem


@pytest.mark.parametrize(("blobs", "is_shared"), [("models--a/blobs", False), ("blobs/ab", True)])
def test_a_blob_of_the_hub_without_a_link_is_listed(tmp_path, blobs, is_shared):
    for name in "linked", "orphan":
        save(tmp_path / blobs / "new.safetensors", W).rename(tmp_path / blobs / name)
    if is_shared:
        (tmp_path / "blobs/.huggingface-shared-blobs").touch()
    (snapshot := tmp_path / "models--a/snapshots/1").mkdir(parents=True)
    (snapshot / "model.safetensors").symlink_to(tmp_path / blobs / "linked")
    report = tensorcheck.scan(tmp_path)
    assert (report.verdict, [gap.path for gap in report.not_checked]) == ("pass", [str(tmp_path / blobs / "orphan")])


def test_weights_of_any_name_in_a_folder_of_code_are_listed(tmp_path):
    for name in "model.safetensors", "node_modules/a/blob", f".git/lfs/objects/{'0' * 64}":
        save(tmp_path / name, W)
    assert [gap.path for gap in tensorcheck.scan(tmp_path).not_checked] == [str(tmp_path / "node_modules/a/blob")]


def test_a_tree_of_arrays_in_a_folder_of_code_is_listed(tmp_path):
    save(tmp_path / "model.safetensors", W)
    (store := tmp_path / "site-packages/a.zarr").mkdir(parents=True)
    (store / ".zgroup").write_text("{}")
    assert [gap.path for gap in tensorcheck.scan(tmp_path).not_checked] == [str(store / ".zgroup")]


MODEL_CONFIG = json.dumps({"architectures": ["Net"], "transformers_version": "5.0.0"})
TEMPORARY_NAMES = [
    ".tmpAb3xYz",
    ".model.safetensors.Xy12ab",
    "model.safetensors.part",
    "model.safetensors.incomplete",
    "model.safetensors.6eF5b5da",
    "model.safetensors_.gstmp",
    "model.safetensors.1a2b3c4d.partial",
    "model.safetensors.tmp.4242",
    "model.tmp.safetensors",
    "Unconfirmed 123.crdownload",
    "tmpab3x_yz9",
    "tmpab3x_yz9.safetensors",
]


def described(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(MODEL_CONFIG)
    return folder


@pytest.mark.parametrize("name", TEMPORARY_NAMES)
def test_a_save_that_was_killed_before_its_rename(tmp_path, name):
    save(described(tmp_path / "checkpoint-1") / "model.safetensors", W)
    leftover = save(described(killed := tmp_path / "checkpoint-2") / name, W)
    report = tensorcheck.scan(tmp_path)
    assert [(finding.rule, finding.path) for finding in report.findings] == [("missing-weights", str(killed))]
    assert [checkpoint.verdict for checkpoint in report.checkpoints] == ["pass", "fail"]
    run_so_far = tensorcheck.timeline(tmp_path)
    assert run_so_far.last_good.path == str(tmp_path / "checkpoint-1")
    assert [finding.rule for finding in run_so_far.findings] == ["missing-weights"]
    assert tensorcheck.scan(leftover).passed

    save(killed / "model.safetensors", W)
    report = tensorcheck.scan(tmp_path)
    assert report.passed
    assert str(leftover) in [entry.path for entry in (*report.not_checked, *report.checkpoints)]


@pytest.mark.parametrize("name", [".tmpAb3xYz", ".weights", "ema.tmp.safetensors", "ema.safetensors.6eF5b5da"])
def test_other_weights_of_a_temporary_name_are_read_beside_the_model(tmp_path, name):
    save(described(tmp_path) / "model.safetensors", W)
    spoilt = save(tmp_path / name, {key: values * float("nan") for key, values in W.items()})
    assert [(finding.rule, finding.path) for finding in tensorcheck.scan(tmp_path).findings] == [("nan", str(spoilt))]


@pytest.mark.parametrize(("other", "verdict"), [("value_head", "incomplete"), ("pytorch_model", "pass")])
def test_a_copy_that_stopped_beside_other_weights(tmp_path, other, verdict):
    save(described(tmp_path) / ".model.safetensors.Xy12ab", W)
    save(tmp_path / f"{other}.safetensors", W)
    assert tensorcheck.scan(tmp_path).verdict == verdict


@pytest.mark.parametrize("name", ["consolidated.safetensors", "tmp_best.safetensors", ".a.safetensors", "net.ckpt-500"])
def test_weights_may_have_another_name_beside_a_config(tmp_path, name):
    save(described(tmp_path) / name, W)
    (tmp_path / ".tmpAb3xYz").write_text("notes")
    report = tensorcheck.scan(tmp_path)
    assert (report.verdict, [one.path for one in report.checkpoints]) == ("pass", [str(tmp_path / name)])


@pytest.mark.parametrize(
    ("folder", "names", "outcome"),
    [
        ("b", "b/tokenizer.json b/generation_config.json", "listed"),
        ("b", "b/training_args.bin b/checkpoint-1/model.safetensors", "listed"),
        ("models--b/snapshots/1", "models--b/snapshots/1/training_args.bin", "listed"),
        ("b", "b/training_args.bin", "failed"),
        ("b", "b/.tmpAb3xYz", "failed"),
        ("b", "b/.cache/huggingface/download/x=.0123.incomplete", "failed"),
        ("b", "b/fp16/model.safetensors", "silent"),
        ("a/original", "a/original/consolidated.00.pth", "silent"),
        ("site-packages/b", "", "silent"),
    ],
)
def test_a_config_without_weights(tmp_path, folder, names, outcome):
    path = str(described(tmp_path / folder))
    report, _ = verdicts(tmp_path, f"a/model.safetensors {names}")
    assert [(f.rule, f.path) for f in report.findings] == [("missing-weights", path)] * (outcome == "failed")
    assert any(gap.path == path for gap in report.not_checked) == (outcome == "listed")
    assert report.verdict == ("fail" if outcome == "failed" else "pass")


def test_a_config_that_is_not_a_models_is_not_listed(tmp_path):
    assert verdicts(tmp_path, "model.safetensors 1_Pooling/config.json")[0].not_checked == ()
