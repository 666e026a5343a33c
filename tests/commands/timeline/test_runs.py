"""Real runs, which know nothing of tensorcheck, resumed from the save that it names."""

import json
import math
import shutil

import peft
import pytest
import torch

import tensorcheck
from tests.files import run, run_json
from tests.runs import STEPS, Faults, fit, train


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A healthy Trainer's folder and its final weights."""
    folder = tmp_path_factory.mktemp("trainer")
    trainer = train(folder)
    trainer.save_model()
    trainer.save_state()
    return folder, trainer.model.state_dict()


def last_good(folder):
    done = run("timeline", folder, "--last-good")
    assert done.returncode == 0, done.stderr
    return done.stdout.removesuffix("\n")


def verdicts(report):
    return {save["step"]: save["verdict"] for save in report["checkpoints"]}


def errors(report):
    return {finding["rule"] for finding in report["findings"] if finding["severity"] == "error"}


def test_a_healthy_trainer_run_shows_its_log_and_resumes_from_a_save_and_not_from_the_export(trained):
    folder, _ = trained
    report = run_json("timeline", folder, "--strict")
    assert (report["findings"], report["not_checked"]) == ([], [])
    log = json.loads((folder / "checkpoint-30/trainer_state.json").read_text())["log_history"]
    fields = "step", "loss", "grad_norm", "learning_rate"
    assert [[save[field] for field in fields] for save in report["checkpoints"]] == [
        [log[step - 1][field] for field in fields] for step in (5, 10, 15, 20, 25, 30, 30)
    ]
    assert [save["resumable"] for save in report["checkpoints"]] == [True] * 6 + [False]
    assert last_good(folder) == str(folder / "checkpoint-30")
    heading, row = (line.split() for line in run("timeline", folder).stdout.splitlines()[1:3])
    assert heading[-5:] == ["loss", "grad", "norm", "learning", "rate"]
    assert list(map(float, row[-3:])) == pytest.approx([log[4][field] for field in fields[1:]], rel=1e-2)


@pytest.mark.parametrize(
    ("faults", "arguments", "rule"),
    [
        (Faults(diverges=18), {}, "blow-up"),
        (Faults(forgets=18), {}, "loss-diverged"),
        (Faults(forgets=18), {"logging_steps": 5}, "loss-diverged"),
        (Faults(nan=18), {}, "loss-diverged"),
        (Faults(nan=18), {"logging_steps": 5}, "loss-diverged"),
        (Faults(nan=18), {"logging_nan_inf_filter": False}, "loss-diverged"),
        (Faults(killed=20), {}, "incomplete-save"),
    ],
)
def test_a_trainer_that_went_wrong_resumes_to_the_weights_of_a_healthy_run(tmp_path, trained, faults, arguments, rule):
    train(tmp_path, faults, **arguments)
    report = run_json("timeline", tmp_path, status=1)
    assert rule in errors(report)
    assert all(verdict == ("pass" if step < 18 else "fail") for step, verdict in verdicts(report).items())
    save = last_good(tmp_path)
    assert save == str(tmp_path / "checkpoint-15")
    resumed = train(tmp_path, resume=save, **arguments)
    torch.testing.assert_close(resumed.model.state_dict(), trained[1])
    assert run_json("timeline", tmp_path, "--strict")["last_good"] == str(tmp_path / "checkpoint-30")


def test_the_newest_save_of_a_killed_trainer_really_does_not_resume(tmp_path):
    train(tmp_path, Faults(killed=5))
    with pytest.raises((OSError, RuntimeError)):
        train(tmp_path, resume=tmp_path / "checkpoint-5")
    done = run("timeline", tmp_path, "--last-good")
    assert (done.returncode, done.stdout, "is safe to resume from" in done.stderr) == (1, "", True)


@pytest.mark.parametrize("written", range(7))
def test_a_trainer_killed_between_any_two_files(tmp_path, trained, written):
    for step in 25, 30:
        shutil.copytree(trained[0] / f"checkpoint-{step}", tmp_path / f"checkpoint-{step}")
    in_order = sorted((tmp_path / "checkpoint-30").iterdir(), key=lambda path: (path.stat().st_mtime_ns, path.name))
    for path in {*in_order[written:], tmp_path / "checkpoint-30/trainer_state.json"}:
        path.unlink()
    assert verdicts(run_json("timeline", tmp_path, status=1)) == {25: "pass", 30: "fail"}
    if (tmp_path / "checkpoint-30/training_args.bin").exists():  # which tells it from a model that was only exported
        shutil.rmtree(tmp_path / "checkpoint-25")
        assert run("timeline", tmp_path, "--last-good").stdout == ""


def test_a_trainer_that_saves_only_models_or_rotates_is_healthy(tmp_path):
    train(tmp_path, save_only_model=True, save_total_limit=2)
    assert verdicts(run_json("timeline", tmp_path, "--strict")) == {25: "pass", 30: "pass"}


@pytest.mark.parametrize("step", [1, 18, STEPS])
def test_a_loss_that_trainer_filtered_out_is_no_alarm(tmp_path, step):
    trainer = train(tmp_path, Faults(unlabelled=step))
    assert trainer.state.log_history[step - 1]["loss"] == 0
    report = run_json("timeline", tmp_path, "--strict")
    assert (report["findings"], report["last_good"]) == ([], str(tmp_path / "checkpoint-30"))


@pytest.mark.parametrize("has_lora", [False, True])
def test_a_healthy_warm_up_is_no_blow_up_however_the_saves_are_spaced(has_lora):
    """Labels that are hard to learn make the norms grow as fast as a sound run's do."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32))
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0", "2"]))
    optimizer, inputs, labels = torch.optim.Adam(model.parameters()), torch.randn(512, 32), torch.randint(32, (512,))
    states = {}
    for step in range(1, 513):
        optimizer.param_groups[0]["lr"] = 0.03 * min(step / 400, 1)
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        states[step] = {name: x.detach().clone() for name, x in model.named_parameters() if x.requires_grad}
    for steps in range(32, 513, 32), range(100, 513, 100), [2**i for i in range(10)]:
        report = tensorcheck.timeline({step: states[step] for step in steps})
        assert report.steps[-1].l2 > 1.5 * report.steps[0].l2
        assert (report.passed, report.last_good.step) == (True, steps[-1])


def saves_of(folder):
    return folder / "lightning_logs/version_0/checkpoints"


def test_a_lightning_run_that_keeps_only_its_best_and_its_last(tmp_path):
    fit(tmp_path, saving={"save_last": True, "save_top_k": 1, "monitor": "loss", "mode": "max", "filename": "best"})
    report = run_json("timeline", saves_of(tmp_path), "--strict")
    recorded = [torch.load(saves_of(tmp_path) / name)["global_step"] for name in ("best.ckpt", "last.ckpt")]
    assert [save["step"] for save in report["checkpoints"]] == recorded
    assert torch.load(last_good(tmp_path))["global_step"] == max(recorded)


def test_a_healthy_lightning_run_with_a_metric_in_its_names(tmp_path):
    fit(tmp_path, saving={"save_last": True, "filename": "{epoch}-{loss:.3f}"})
    report = run_json("timeline", tmp_path, "--strict")
    assert [save["step"] for save in report["checkpoints"]] == [5, 10, 15, 20, 25, 30, 30]
    assert report["checkpoints"][-1]["path"] == str(saves_of(tmp_path) / "last.ckpt")
    assert torch.load(last_good(tmp_path))["global_step"] == STEPS


@pytest.mark.parametrize(
    ("faults", "rule"), [(Faults(diverges=18), "blow-up"), (Faults(nan=18), "nan"), (Faults(killed=20), "truncated")]
)
def test_lightning_resumes_after_it_went_wrong(tmp_path, faults, rule):
    fit(tmp_path, faults, saving={"save_last": True})
    assert rule in errors(run_json("timeline", tmp_path, status=1))
    save = last_good(tmp_path)
    assert save == str(saves_of(tmp_path) / "epoch=3-step=15.ckpt")
    resumed = fit(tmp_path / "again", resume=save)
    assert (resumed.global_step, resumed.callback_metrics["loss"] < math.log(2)) == (STEPS, True)
    assert list(verdicts(run_json("timeline", tmp_path / "again", "--strict"))) == [20, 25, 30]
