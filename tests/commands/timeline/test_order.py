"""Which files make a save, and in which order the saves come."""

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from tensorcheck.paths import below
from tests.files import assert_refused, run, run_json, save, weights

W = weights((32, 32)) * 0.02


def lay_out(folder, files):
    """`files` are names. One may end in `:9` for a matrix that is so many times larger."""
    for name, _, scale in (file.partition(":") for file in files.split()):
        x = W * float(scale or 1)
        if name.endswith((".ckpt", ".pt")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            torch.save({"w": torch.from_numpy(x)}, folder / name)
        else:
            save(folder / f"{name}.safetensors", {"w": x})
    return folder


def steps_of(report):
    return [save["step"] for save in report["checkpoints"]]


def name_in(folder, path):
    return path and below(path, str(folder)).removesuffix(".safetensors")


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("global_step1000/model", 1000),
        ("epoch=3-step=250", 250),
        ("iter_0000500/model", 500),
        ("llama-7b-step-2k", 2000),
        ("step-1.2k", 1200),
        ("step-1.5M", 1_500_000),
        ("STEP_20", 20),
        ("style-000012", 12),
        ("40/adapter_model", 40),
        ("5000_steps", 5000),
        ("ep2-ba300-rank0", 300),
        ("step-100-ab3f/model", 100),
        ("step=70-val_loss=0.25", 70),
        ("lr1e-4-bs32-step8", 8),
    ],
)
def test_the_step_in_a_name(tmp_path, name, step):
    assert steps_of(run_json("timeline", lay_out(tmp_path, name))) == [step]


@pytest.mark.parametrize("name", ["llama-7b.fp16", "model-v2", "version_0/model", "model_0.91", "model-4bit", "rank_3"])
def test_a_number_that_is_no_step(tmp_path, name):
    assert_refused(run("timeline", lay_out(tmp_path, name)), "has a step")


@pytest.mark.parametrize(
    ("files", "steps", "last_good", "first_bad"),
    [
        ("lora_32-step00000500 lora_32-step00001000 lora_32:45", [500, 1000, None], "lora_32-step00001000", "lora_32"),
        ("model_8_0.91 model_9_0.90 model_10_0.89:45", [8, 9, 10], "model_9_0.90", "model_10_0.89"),
        ("step-900k step-1M step-1.5M:45", [900_000, 10**6, 1_500_000], "step-1M", "step-1.5M"),
        (
            "step-100-ab3f/model step-100-ab3f/ema step-200-9c1d/model:45 step-200-9c1d/ema",
            [100, 200],
            "step-100-ab3f",
            "step-200-9c1d",
        ),
        ("e1-s500 e1-s900 e2-s100 e2-s500:45", [500, 900, 100, 500], "e2-s100", "e2-s500"),
        ("epoch_2/step_1 epoch_2/step_3 epoch_10/step_1:45", [1, 3, 1], "epoch_2/step_3", "epoch_10/step_1"),
        ("epoch=8-acc=0.7.ckpt epoch=10-acc=0.1.ckpt:45", [8, 10], "epoch=8-acc=0.7.ckpt", "epoch=10-acc=0.1.ckpt"),
        ("version_0/step=5.ckpt version_0/last.ckpt:45", [5, None], "version_0/step=5.ckpt", "version_0/last.ckpt"),
        ("sd-15-000009 sd-15-000010:45", [9, 10], "sd-15-000009", "sd-15-000010"),
    ],
)
def test_a_run_that_diverged_at_its_end(tmp_path, files, steps, last_good, first_bad):
    report = run_json("timeline", lay_out(tmp_path, files), status=1)
    assert steps_of(report) == steps
    assert [name_in(tmp_path, report[key]) for key in ("last_good", "first_bad")] == [last_good, first_bad]
    assert {finding["rule"] for finding in report["findings"]} == {"blow-up"}


@pytest.mark.parametrize(
    ("files", "steps"),
    [
        ("step_100_rank0 step_100_rank1:10 step_200_rank0 step_200_rank1:10", [100, 200]),
        ("step_100_0 step_100_1:10 step_200_0 step_200_1:10", [100, 200]),
        ("ckpt-1/model ckpt-1/2_Dense/model:10 ckpt-3/model ckpt-3/2_Dense/model:10", [1, 3]),
        ("checkpoint-1/model checkpoint-1/2_Dense/model:10 model 2_Dense/model:10", [1, None]),
        (
            "0100/model 0100/policy_step_3_normalizer:10 0200/model 0200/policy_step_3_normalizer:10",
            [100, 200],
        ),
        ("model_100.pt optimizer_100.pt:10 model_200.pt optimizer_200.pt:90", [100, 200]),
    ],
)
def test_the_parts_of_a_healthy_save_are_not_taken_for_steps(tmp_path, files, steps):
    report = run_json("timeline", lay_out(tmp_path, files), "--strict")
    assert (steps_of(report), report["findings"]) == (steps, [])


@pytest.mark.parametrize("export", ["fp8/model", "model-fp8", "checkpoint-200-fp8/model", "checkpoint-200/fp8/model"])
def test_an_fp8_export_is_no_blow_up_and_nothing_to_resume_from(tmp_path, export):
    for step in 100, 200:
        save(tmp_path / f"checkpoint-{step}/model.safetensors", {"fc.weight": W})
        torch.save({"state": {0: {"exp_avg": torch.ones(4)}}}, tmp_path / f"checkpoint-{step}/optimizer.pt")
    scale = np.abs(W).max() / 448
    codes = (W / scale).astype(ml_dtypes.float8_e4m3fn)
    save(tmp_path / f"{export}.safetensors", {"fc.weight": codes, "fc.weight_scale": np.array(scale)})
    report = run_json("timeline", tmp_path, "--strict")
    assert name_in(tmp_path, report["last_good"]) == "checkpoint-200"


def test_the_step_that_a_save_records_wins_over_its_name(tmp_path):
    for name, step, scale in ("ckpt-3", 100, 1), ("ckpt-1", 200, 1), ("ckpt-2", 300, 45):
        save_file({"w": W * scale}, tmp_path / f"{name}.safetensors", {"global_step": str(step)})
    report = run_json("timeline", tmp_path, status=1)
    assert (steps_of(report), name_in(tmp_path, report["last_good"])) == ([100, 200, 300], "ckpt-1")


def test_saves_that_record_their_steps_need_none_in_their_names(tmp_path):
    for name, step in ("last", 30), ("best", 10), ("warm", 20):
        torch.save({"global_step": step, "state_dict": {"w": torch.from_numpy(W)}}, tmp_path / f"{name}.ckpt")
    report = run_json("timeline", tmp_path)
    assert (steps_of(report), name_in(tmp_path, report["last_good"])) == ([10, 20, 30], "last.ckpt")


def test_a_record_that_was_copied_into_every_save_is_not_believed(tmp_path):
    for step, scale in (9, 1), (10, 45):
        save_file({"w": W * scale}, tmp_path / f"step-{step}.safetensors", {"global_step": "470000"})
    assert steps_of(run_json("timeline", tmp_path, status=1)) == [9, 10]


@pytest.mark.parametrize("files", ["model_1_30 model_2_20 model_3_10", "epoch-1 epoch-2 step-500"])
def test_an_ambiguous_order_is_neither_passed_nor_guessed(tmp_path, files):
    done = run("timeline", lay_out(tmp_path, files))
    assert_refused(done, "the order of the saves is ambiguous", files.split()[0], "as in step-1000")
    assert "last good: none" in done.stdout
    done = run("timeline", tmp_path, "--last-good")
    assert (done.returncode, done.stdout) == (2, "")


def test_each_version_of_a_lightning_log_is_a_run(tmp_path):
    lay_out(tmp_path, "version_0/checkpoints/step=5.ckpt version_1/checkpoints/step=9.ckpt")
    assert_refused(run("timeline", tmp_path), "several runs", "version_0", "version_1")


@pytest.mark.parametrize("pattern", ["checkpoint-{}", "step_{}", "{:06}", "global_step{}"])
def test_an_empty_folder_with_the_name_of_a_save_is_a_bad_save(tmp_path, pattern):
    lay_out(tmp_path, f"{pattern.format(1)}/model {pattern.format(2)}/model")
    for name in pattern.format(3), "logs", "samples_3":
        (tmp_path / name).mkdir()
    report = run_json("timeline", tmp_path, status=1)
    assert [save["verdict"] for save in report["checkpoints"]] == ["pass", "pass", "fail"]
    assert name_in(tmp_path, report["last_good"]) == pattern.format(2)
