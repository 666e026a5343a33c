"""The callback in real runs of transformers' Trainer."""

import logging
import math
from pathlib import Path

import pytest
import torch
import transformers

import tensorcheck
from tensorcheck import RunStoppedError
from tensorcheck.callbacks.transformers import TensorcheckCallback
from tests.runs import HEALTHY, STEPS, Faults, counting, train


class AfterSave(transformers.TrainerCallback):
    def __init__(self, step, spoil):
        self.step, self.spoil = step, spoil

    def on_save(self, args, state, control, **_):
        if state.global_step == self.step and args.should_save:
            self.spoil(Path(args.output_dir, f"checkpoint-{self.step}"))


def steps_in(folder):
    return sorted(int(save.name.removeprefix("checkpoint-")) for save in folder.glob("checkpoint-*"))


def stop_of(folder, faults, callbacks=(), options=None, **arguments):
    with pytest.raises(RunStoppedError) as caught:
        train(folder, faults, callbacks=[*callbacks, TensorcheckCallback(**options or {})], **arguments)
    return caught.value


def spoil_optimizer(save):
    state = torch.load(save / "optimizer.pt")
    state["state"][1]["exp_avg"][0, 0] = math.nan
    torch.save(state, save / "optimizer.pt")


def test_a_healthy_run_ends_as_it_would_without_the_callback(tmp_path, caplog):
    plain = train(tmp_path / "plain", save_total_limit=2)
    with caplog.at_level(logging.INFO, "tensorcheck"):
        watched = train(tmp_path / "watched", callbacks=[TensorcheckCallback(gradients=True)], save_total_limit=2)
    assert tensorcheck.diff(plain.model, watched.model, atol=0).passed
    assert steps_in(tmp_path / "watched") == steps_in(tmp_path / "plain") == [25, 30]
    assert watched.args.save_total_limit == 2
    lines = [(record.levelname, record.message.split()[1]) for record in caplog.records if record.name == "tensorcheck"]
    assert lines == [("INFO", "PASS")] * 6


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_rotation_keeps_the_best_and_needs_no_more_room_than_the_trainers(tmp_path, limit):
    class Worse(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_loss"] = abs(state.global_step - 10)

    def run(folder, *callbacks):
        before_saves = []

        class Look(transformers.TrainerCallback):
            def on_evaluate(self, *_, **__):
                before_saves.append(steps_in(folder))

        best = {"eval_strategy": "steps", "eval_steps": 5, "metric_for_best_model": "loss"}
        train(folder, callbacks=[Worse(), *callbacks, Look()], evaluated=counting()[:2], save_total_limit=limit, **best)
        return before_saves

    assert run(tmp_path / "watched", TensorcheckCallback()) == run(tmp_path / "plain")
    assert {10, 30} <= set(steps_in(tmp_path / "watched"))


@pytest.mark.parametrize(
    ("faults", "good"),
    [(Faults(diverges=13), 10), (Faults(forgets=18), 15), (Faults(nan=14), 10), (Faults(forgets=16), 10)],
)
def test_a_run_that_goes_wrong_stops_and_resumes_from_the_save_that_is_named(tmp_path, faults, good):
    """The loss of step 16 comes of the weights that were saved at step 15, which looked good then."""
    stop = stop_of(tmp_path, faults, save_total_limit=1)
    assert stop.last_good == str(tmp_path / f"checkpoint-{good}")
    assert str(stop).endswith(f"\nResume from {stop.last_good}")
    resumed = train(tmp_path, resume=stop.last_good, callbacks=[TensorcheckCallback()], save_total_limit=1)
    assert (resumed.state.global_step, steps_in(tmp_path)) == (STEPS, [STEPS])
    assert tensorcheck.timeline(tmp_path).passed


def test_a_bad_save_does_not_cost_the_good_one(tmp_path):
    stop = stop_of(tmp_path, HEALTHY, [AfterSave(15, spoil_optimizer)], save_total_limit=1)
    assert "at step 15" in str(stop)
    assert "state.1.exp_avg" in str(stop)
    assert (stop.last_good, steps_in(tmp_path)) == (str(tmp_path / "checkpoint-10"), [10, 15])


def test_a_save_is_held_to_those_before_it(tmp_path):
    lose = AfterSave(10, lambda save: (save / "scheduler.pt").unlink())
    assert "It lacks scheduler.pt" in str(stop_of(tmp_path, HEALTHY, [lose]))


def test_a_run_that_is_killed_while_saving_leaves_the_good_save(tmp_path):
    train(tmp_path, Faults(killed=15), callbacks=[TensorcheckCallback()], save_total_limit=1)
    good = tensorcheck.timeline(tmp_path).last_good
    assert good.step == 10
    assert train(tmp_path, resume=good.path, callbacks=[TensorcheckCallback()]).state.global_step == STEPS


def test_resuming_from_a_bad_save_stops_at_once_and_names_an_earlier_one(tmp_path):
    train(tmp_path, max_steps=15)
    spoil_optimizer(tmp_path / "checkpoint-15")
    stop = stop_of(tmp_path, HEALTHY, resume=tmp_path / "checkpoint-15")
    assert ("at step 15" in str(stop), stop.last_good) == (True, str(tmp_path / "checkpoint-10"))


def test_the_saves_of_an_earlier_try_do_not_count(tmp_path):
    train(tmp_path, Faults(nan=12))
    stop = stop_of(tmp_path, Faults(nan=23), resume=tmp_path / "checkpoint-5")
    assert stop.last_good == str(tmp_path / "checkpoint-20")


def test_bad_gradients_stop_the_run_before_they_reach_the_weights(tmp_path):
    models = []

    class Keep(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            models.append(model)

    stop = stop_of(tmp_path, Faults(nan=3), [Keep()], {"gradients": True})
    assert str(stop).startswith("tensorcheck stopped the run at step 3: the gradients of model.embed_tokens.weight")
    assert (str(stop).endswith("No save is known to be good."), stop.last_good) == (True, None)
    assert tensorcheck.scan(models[0]).passed


def test_a_policy_can_let_the_loss_be(tmp_path):
    assert train(tmp_path, Faults(forgets=18), callbacks=[TensorcheckCallback(ignore="loss-diverged")]).state.epoch


def test_bad_options_are_refused_before_the_run():
    with pytest.raises(tensorcheck.PolicyError):
        TensorcheckCallback(ignore="no-such-rule")
    with pytest.raises(ValueError, match="patience"):
        TensorcheckCallback(patience=0)


def test_the_callback_has_no_public_attribute_but_the_trainers_hooks():
    assert {name for name in dir(TensorcheckCallback()) if name[0] != "_"} <= set(dir(transformers.TrainerCallback))
