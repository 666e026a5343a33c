"""Which save is safe to resume from."""

import json
import math
import os

import pytest
import torch

import tensorcheck
from tests.commands.timeline.saves import W, write_run, write_save
from tests.files import assert_refused, run, run_json, save, weights


def outcome(folder):
    """Gives the step of the last good save, and the rules that each bad save broke."""
    report = tensorcheck.timeline(folder)
    bad = (step for step in report.steps if step.verdict == "fail")
    rules = {step.step: {f.rule for f in step.findings if f.severity == "error"} for step in bad}
    return report.last_good and report.last_good.step, rules


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"])
@pytest.mark.parametrize("share", [None, 0, 0.5])
def test_a_file_that_is_missing_or_cut_short(tmp_path, name, share):
    path = write_run(tmp_path, [3, 2, 2])[-1] / name
    if share is None:
        path.unlink()
    else:
        os.truncate(path, int(share * path.stat().st_size))
    last_good, rules = outcome(tmp_path)
    assert (last_good, list(rules), "incomplete-save" in rules[30]) == (20, [30], True)


def test_saves_that_were_thinned_out_pass_but_are_not_for_resuming(tmp_path):
    for folder in write_run(tmp_path, [3, 2, 2, 2])[1:3]:
        (folder / "optimizer.pt").unlink()
    steps = tensorcheck.timeline(tmp_path, strict=True).steps
    assert [step.verdict for step in steps] == ["pass"] * 4
    assert [step.caveat for step in steps] == [None, *["it has no optimizer state"] * 2, None]


def test_a_run_that_went_on_after_a_save_was_cut_short(tmp_path):
    write_save(tmp_path, 10), write_save(tmp_path, 30)
    write_save(tmp_path, 20, without=["scheduler.pt", "trainer_state.json"])
    assert outcome(tmp_path) == (30, {20: {"incomplete-save"}})


def test_a_hole_in_an_old_save_says_nothing_of_the_later_ones(tmp_path):
    for step in 1, 2, 3:
        save(tmp_path / f"step-{step}.safetensors", {"fc.weight": weights((256, 256)) * 0.02})
    with open(tmp_path / "step-2.safetensors", "r+b") as file:
        file.seek(50_000)
        file.write(bytes(100_000))
    assert outcome(tmp_path) == (3, {2: {"zero-hole"}})


def test_a_save_under_its_temporary_name(tmp_path):
    write_run(tmp_path, [3, 2])[-1].rename(tmp_path / "tmp-checkpoint-20")
    assert outcome(tmp_path) == (10, {20: {"incomplete-save"}})
    write_save(tmp_path, 20)
    assert outcome(tmp_path) == (20, {})


def test_unsound_optimizer_state(tmp_path):
    first = torch.from_numpy(W) * 0.01
    write_save(tmp_path, 10)
    write_save(tmp_path, 20, moments={"exp_avg": first.half(), "exp_avg_sq": (first**2 / 100).half()})
    assert outcome(tmp_path) == (10, {})
    assert "not for resuming: its optimizer state was rounded to zero" in run("timeline", tmp_path).stdout
    write_save(tmp_path, 20, moments={"exp_avg": first * math.nan, "exp_avg_sq": first**2})
    assert outcome(tmp_path) == (10, {20: {"nan"}})


def test_every_save_after_a_divergence_fails(tmp_path):
    write_run(tmp_path, [5.5, 4.1, 3.6, 3.5, 25, 102, 66])
    save(tmp_path / "model.safetensors", {"fc.weight": W})
    assert outcome(tmp_path) == (40, {step: {"loss-diverged"} for step in (50, 60, 70, None)})


def test_a_save_during_a_spike_is_passed_over(tmp_path):
    write_run(tmp_path, [3, 3, 3, 9])
    assert outcome(tmp_path) == (30, {})
    write_run(tmp_path, [3, 3, 3, 9, 3])
    report = run_json("timeline", tmp_path, "--strict")
    assert [save["caveat"] for save in report["checkpoints"]] == [None, None, None, "the loss was high", None]
    assert [(f["severity"], f["rule"]) for f in report["findings"]] == [("note", "loss-diverged")]


@pytest.mark.parametrize(
    "policy", ["ignore = [{rule = 'loss-diverged', reason = 'a curriculum'}]", "rules.loss-diverged.factor = 4"]
)
def test_a_policy_may_allow_the_loss_to_rise(tmp_path, policy):
    write_run(tmp_path / "run", [3, 3, 3, 9, 9, 9])
    assert run("timeline", "run", "--last-good", cwd=tmp_path).stdout == "run/checkpoint-30\n"
    (tmp_path / "tensorcheck.toml").write_text(policy)
    assert run("timeline", "run", "--last-good", cwd=tmp_path).stdout == "run/checkpoint-60\n"


def test_last_good_prints_the_path_alone_and_says_what_it_passed_over(tmp_path):
    folder = tmp_path / "a run é"
    write_save(folder, 10), write_save(folder, 20, scale=math.nan)
    done = run("timeline", folder, "--last-good", "-o", tmp_path / "report.json")
    assert (done.returncode, done.stdout) == (0, f"{folder}/checkpoint-10\n")
    assert "passed over checkpoint-20 (nan)" in done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "fail"
    assert run("timeline", folder, "--last-good", "-q").stderr == ""
    assert_refused(run("timeline", folder, "--last-good", "--format", "json"), "only a path")


@pytest.mark.parametrize("text", ["[]", '{"log_history": 3}', '{"global_step": "ten"}', "{" * 10**5])
def test_a_state_that_trainer_could_not_load(tmp_path, text):
    (write_run(tmp_path, [3, 2])[-1] / "trainer_state.json").write_text(text)
    last_good, rules = outcome(tmp_path)
    assert (last_good, "bad-config" in rules[20]) == (10, True)


def test_odd_entries_in_a_log(tmp_path):
    odd = [{"step": 5, "eval_loss": 99}, {"step": 10, "loss": "2.5", "grad_norm": [1]}, {"step": 7, "loss": {}}, 8]
    write_save(tmp_path, 10, log=odd)
    report = tensorcheck.timeline(tmp_path)
    assert (report.passed, report.last_good.loss, report.last_good.grad_norm) == (True, 2.5, None)
    assert [gap.reason[:7] for gap in report.not_checked] == ["2 items"]
    write_save(tmp_path, 20, log=[{"step": 20, "loss": None}])
    assert outcome(tmp_path) == (10, {20: {"loss-diverged"}})
