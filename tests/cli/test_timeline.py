import math
import os

import numpy as np
import pytest

from tensorcheck.paths import slashed
from tests.files import assert_refused, planted, run, run_json, save, save_shards, weights

W = weights((32, 32)) * 0.02


def save_run(folder, steps):
    for step, tensors in steps.items():
        save(folder / f"checkpoint-{step}/model.safetensors", tensors)
    return folder


def turning_points(report):
    return [path and os.path.basename(path) for path in (report["last_good"], report["first_bad"])]


def test_steps_come_in_order_and_the_first_fault_is_named(tmp_path, device):
    good, bad = {"a.weight": W, "b.weight": W}, planted(W, (1, 2), math.nan)
    save_run(tmp_path, {1000: good | {"b.weight": bad}, 200: good, 1100: dict.fromkeys(good, bad), 1200: good})
    save_shards(tmp_path / "checkpoint-30", [{name: x} for name, x in good.items()])
    report = run_json("timeline", tmp_path, "--device", device, status=1)
    norm = pytest.approx(np.linalg.norm(W) * math.sqrt(2))
    assert [(step["step"], step["verdict"], step["l2"]) for step in report["checkpoints"]] == [
        (30, "pass", norm),
        (200, "pass", norm),
        (1000, "fail", "NaN"),
        (1100, "fail", "NaN"),
        (1200, "pass", norm),
    ]
    assert turning_points(report) == ["checkpoint-200", "checkpoint-1000"]
    assert [tensor["name"] for tensor in report["went_first"]] == ["b.weight"]


@pytest.mark.parametrize(
    ("name", "scales", "rules"),
    [
        ("fc.weight", [1, 2.9, 8], []),
        ("fc.weight", [1, 1, 3.1], ["error blow-up"]),
        ("fc.lora_B.weight", [0.1, 1, 10], []),
        ("gate.weight", [1e-3, 1, 10], []),
        ("gate.weight", [1e-3, 1, 1000], ["warning blow-up"]),
    ],
)
def test_a_finite_blow_up(tmp_path, name, scales, rules):
    half = {"fc.lora_A.weight": W} if "lora" in name else {}
    save_run(tmp_path, {step: {name: W * scale, "bias": W[0] * 10**step, **half} for step, scale in enumerate(scales)})
    report = run_json("timeline", tmp_path, status=int("error blow-up" in rules))
    assert [f"{f['severity']} {f['rule']}" for f in report["findings"]] == rules


def save_growing(folder, scales):
    save_run(folder, {step: {"fc.weight": W * scale, "calm.weight": W} for step, scale in scales.items()})


@pytest.mark.parametrize("growth", [1.5, 2, 2.5, 2.95])
@pytest.mark.parametrize(("first", "every", "calm"), [(1, 1, 3), (1, 1, 1), (0, 500, 1), (90_000, 100, 2)])
def test_a_norm_that_keeps_multiplying_fails_from_where_it_began(tmp_path, growth, first, every, calm):
    save_growing(tmp_path, {first + every * i: growth ** max(0, i + 1 - calm) for i in range(8)})
    report = run_json("timeline", tmp_path, status=1)
    assert [step["verdict"] for step in report["checkpoints"]] == ["pass"] * calm + ["fail"] * (8 - calm)
    assert turning_points(report) == [f"checkpoint-{first + every * i}" for i in (calm - 1, calm)]
    assert [finding["rule"] for finding in report["findings"]] == ["blow-up"] * (8 - calm)
    assert [tensor["name"] for tensor in report["went_first"]] == ["fc.weight"]


@pytest.mark.parametrize(
    "scales",
    [
        {step: step for step in range(1, 30)},
        {5000 + step: 1 + 1.9 * step for step in range(10)},
        {step: 1.05**step for step in range(60)},
        {2**i: 2**i for i in range(9)},
        {4**i: 2**i for i in range(9)},
        {100 * i: math.hypot(1, i**2 / 2) for i in range(10)},
        {100: 1, 200: 1, 300: 2.5, 400: 2.6, 500: 2.7},
    ],
    ids=["linear", "linear-resumed", "slow", "linear-doubling", "root-quadrupling", "warm-up", "one-jump"],
)
def test_steady_growth_is_no_blow_up(tmp_path, scales):
    save_growing(tmp_path, scales)
    assert run_json("timeline", tmp_path, "--strict")["findings"] == []


def test_growth_is_followed_past_a_copy_of_a_save_and_into_the_final_model(tmp_path):
    for name, scale in {"ckpt-8": 1, "ckpt-9": 2.5, "last": 2.5, "final": 6.25}.items():
        save(tmp_path / f"{name}.safetensors", {"w": W * scale})
    assert turning_points(run_json("timeline", tmp_path, status=1)) == ["ckpt-8.safetensors", "ckpt-9.safetensors"]


def test_a_larger_factor_allows_faster_growth(tmp_path):
    save_growing(tmp_path / "run", {10 + i: 2**i for i in range(6)})
    (tmp_path / "policy.toml").write_text("rules.blow-up.factor = 10")
    assert run("timeline", tmp_path / "run").returncode == 1
    assert run("timeline", tmp_path / "run", "--config", tmp_path / "policy.toml").returncode == 0


def test_the_text_and_the_policy(tmp_path):
    save_run(tmp_path / "run", {step: {"fc.weight": W * scale} for step, scale in ((1, 1), (2, 1), (10, 4))})
    done = run("timeline", "run", cwd=tmp_path)
    assert done.stdout.startswith("FAIL  run   3 checkpoints, 1 bad   L2 ▁▁█\n")
    assert "last good: run/checkpoint-2\nfirst bad: run/checkpoint-10\n" in slashed(done.stdout)
    (tmp_path / "tensorcheck.toml").write_text("rules.blow-up.factor = 5")
    done = run("timeline", "run", cwd=tmp_path)
    assert (done.returncode, "last good: run/checkpoint-10\nfirst bad: none" in slashed(done.stdout)) == (0, True)


def test_a_crashed_save_is_bad_and_an_unreadable_one_is_not_good(tmp_path):
    save_run(tmp_path, {1: {"w": W}})
    (tmp_path / "checkpoint-3").mkdir()
    assert turning_points(run_json("timeline", tmp_path, status=1)) == ["checkpoint-1", "checkpoint-3"]
    (tmp_path / "checkpoint-2").mkdir()
    (tmp_path / "checkpoint-2/tf_model.tflite").write_bytes(b"\x1c\0\0\0TFL3")
    assert turning_points(run_json("timeline", tmp_path, status=2)) == ["checkpoint-1", "checkpoint-3"]


def test_the_parts_of_a_step_go_together_and_the_final_model_comes_last(tmp_path):
    for step in (1, 2):
        save(tmp_path / f"checkpoint-{step}/unet/model.safetensors", {"w": W * 4**step})
        save(tmp_path / f"checkpoint-{step}/vae/model.safetensors", {"w": W})
        save(tmp_path / f"checkpoint-{step}/optimizer.safetensors", {"m": W * 10**step})
    save(tmp_path / "model.safetensors", {"final": W})
    report = run_json("timeline", tmp_path, status=1)
    assert [step["step"] for step in report["checkpoints"]] == [1, 2, None]
    assert [tensor["name"] for tensor in report["went_first"]] == ["unet/w"]


def test_refusals(tmp_path, path):
    assert_refused(run("timeline", tmp_path), "no .safetensors")
    assert_refused(run("timeline", save(path, {"w": W})), "is a file")
    assert_refused(run("timeline", tmp_path), "has a step")
    for name in "ab":
        save_run(tmp_path / name, {1: {"w": W}})
    assert_refused(run("timeline", tmp_path), "several runs")


def test_of_tensors_that_fail_together_the_one_that_was_growing_comes_first(tmp_path):
    scales = {1: (1, 1), 2: (1.1, 2), 3: (math.nan, math.nan)}
    save_run(tmp_path, {step: {"calm": W * a, "wild": W * b} for step, (a, b) in scales.items()})
    assert [tensor["name"] for tensor in run_json("timeline", tmp_path, status=1)["went_first"]] == ["wild", "calm"]


@pytest.mark.parametrize(
    ("files", "first_bad"),
    [
        ("ckpt-1/model:1 ckpt-2/model:9 ckpt-2/ema:1", "ckpt-2"),
        ("ckpt-1:1 ckpt-1-ema:1 ckpt-2:9 ckpt-2-ema:1", "ckpt-2.safetensors"),
        ("epoch1-step1/model:1 epoch1-step2/model:1 epoch2-step1/model:9 epoch2-step2/model:9", "epoch2-step1"),
        ("step-1/text_encoder/model:1 step-1/text_encoder_2/model:9 step-2/text_encoder/model:9", "step-2"),
        ("lora-000001:1 lora:9", "lora.safetensors"),
    ],
)
def test_a_matrix_is_followed_whatever_lies_beside_it(tmp_path, files, first_bad):
    for name, scale in (file.split(":") for file in files.split()):
        save(tmp_path / f"{name}.safetensors", {"w": W * int(scale)})
    assert turning_points(run_json("timeline", tmp_path, status=1))[1] == first_bad


def test_a_new_wrapper_hides_nothing_and_lost_tensors_are_told_of(tmp_path):
    save_run(tmp_path, {1: {"a": W, "b": W, "c": W}, 2: {"module.a": W * 9, "module.b": W[:4]}})
    messages = {f["rule"]: f["message"] for f in run_json("timeline", tmp_path, status=1)["findings"]}
    assert "blow-up" in messages
    assert messages["tensors-lost"].startswith("2 tensors gone or reshaped: b, c.")


@pytest.mark.parametrize(
    "options", ["--include model.*", "--include fc.* --include y", "--exclude *", "--skip-files *.safetensors"]
)
def test_a_save_that_was_not_read_is_not_good(tmp_path, options):
    save_run(tmp_path, {100: {"fc.weight": W}, 200: {"fc.weight": W}})
    done = run("timeline", tmp_path, "--last-good", *options.split())
    assert (done.returncode, done.stdout) == (2, "")


def test_a_sealed_save_that_has_lost_a_folder_is_bad(tmp_path):
    save_run(tmp_path, {100: {"fc.weight": W}, 200: {"fc.weight": W}})
    ema = save(tmp_path / "checkpoint-200/extra/ema.safetensors", {"fc.weight": W})
    assert run("seal", tmp_path / "checkpoint-200").returncode == 0
    assert run("timeline", tmp_path).returncode == 0
    ema.unlink()
    ema.parent.rmdir()
    assert turning_points(run_json("timeline", tmp_path, status=1)) == ["checkpoint-100", "checkpoint-200"]


def test_a_save_that_has_gone_from_a_sealed_run_is_no_fault_of_the_next(tmp_path):
    first, *_ = [save(tmp_path / f"step-{step}.safetensors", {"fc.weight": W}) for step in (100, 200, 300)]
    assert run("seal", tmp_path).returncode == 0
    first.unlink()
    assert [gap["path"] for gap in run_json("timeline", tmp_path)["not_checked"]] == [str(first)]
