"""The callback in real runs of transformers' Trainer."""

import contextlib
import inspect
import logging
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import tensorcheck
from tensorcheck import RunStoppedError
from tensorcheck.callbacks.transformers import TensorcheckCallback
from tests.runs import HEALTHY, STEPS, Faults, counting, spoil_gradient_in_mlp, train


class AfterSave(transformers.TrainerCallback):
    def __init__(self, step, spoil):
        self.step, self.spoil = step, spoil

    def on_save(self, args, state, control, **_):
        if state.global_step == self.step and args.should_save:
            self.spoil(Path(args.output_dir, f"checkpoint-{self.step}"))


class Scale(transformers.TrainerCallback):
    """Multiplies a matrix after some steps."""

    def __init__(self, factors):
        self.factors = factors

    def on_optimizer_step(self, args, state, control, model, **_):
        model.model.embed_tokens.weight.data *= self.factors.get(state.global_step + 1, 1)


class KeepTrainer(transformers.TrainerCallback):
    """Gives a test the Trainer of a run that raises."""

    def on_init_end(self, *_, **__):
        callers = (caller.frame.f_locals.get("self") for caller in inspect.stack(0))
        self.trainer = next(caller for caller in callers if isinstance(caller, transformers.Trainer))


def make_unreadable(save):
    (save / "ema.safetensors").mkdir()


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
    assert str(stop).startswith("tensorcheck stopped the run at step 3: the gradients of lm_head.weight")
    assert (str(stop).endswith("No save is known to be good."), stop.last_good) == (True, None)
    assert tensorcheck.scan(models[0]).passed


def test_with_a_trace_the_message_names_where_the_gradients_went_bad(tmp_path):
    class Spoil(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 11:
                spoil_gradient_in_mlp(model)

    stop = stop_of(tmp_path, HEALTHY, [Spoil()], {"trace": True}, gradient_accumulation_steps=2)
    assert "at step 12" in str(stop)
    assert "It began in model.layers.0.mlp.up_proj.\n" in str(stop)
    assert stop.last_good == str(tmp_path / "checkpoint-10")


@pytest.mark.parametrize("faults", [HEALTHY, Faults(nan=3), Faults(killed=5)])
def test_a_trace_ends_with_its_run(tmp_path, faults):
    call = torch.nn.Module.__call__
    with contextlib.suppress(RunStoppedError):
        train(tmp_path, faults, callbacks=[TensorcheckCallback(trace=True)], max_steps=6)
    assert torch.nn.Module.__call__ is call


def test_what_a_trace_cannot_see_stops_no_run(tmp_path):
    class Average(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            torch.compile(lambda: model.lm_head.weight.mean(), backend="eager")()

    trainer = train(tmp_path, HEALTHY, callbacks=[Average(), TensorcheckCallback(trace=True)], max_steps=3)
    assert trainer.state.global_step == 3


def test_a_policy_can_let_the_loss_be(tmp_path):
    assert train(tmp_path, Faults(forgets=18), callbacks=[TensorcheckCallback(ignore="loss-diverged")]).state.epoch


def test_bad_options_are_refused_before_the_run():
    with pytest.raises(tensorcheck.PolicyError):
        TensorcheckCallback(ignore="no-such-rule")
    with pytest.raises(ValueError, match="patience"):
        TensorcheckCallback(patience=0)


def test_the_callback_has_no_public_attribute_but_the_trainers_hooks():
    assert {name for name in dir(TensorcheckCallback()) if name[0] != "_"} <= set(dir(transformers.TrainerCallback))


def test_weights_that_keep_growing_stop_the_run_and_its_restart(tmp_path):
    growing = Scale(dict.fromkeys(range(15, STEPS, 5), 2.5))
    options = {"ignore": "loss-diverged"}
    stop = stop_of(tmp_path, HEALTHY, [growing], options, save_total_limit=1)
    assert ("over 2 saves" in str(stop), stop.last_good) == (True, str(tmp_path / "checkpoint-10"))
    left = steps_in(tmp_path)
    again = stop_of(tmp_path, HEALTHY, [], options, resume=get_last_checkpoint(tmp_path), save_total_limit=1)
    assert (again.last_good, steps_in(tmp_path)) == (stop.last_good, left)


@pytest.fixture(scope="module")
def earlier_run(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("earlier"), max_steps=10)
    return folder


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("old/checkpoint-10", str),
        ("old/checkpoint-10", "{}/".format),
        ("hub/last-checkpoint", Path),
        ("new/checkpoint-10", bool),
    ],
)
def test_a_resumed_save_is_checked_wherever_it_lies(tmp_path, earlier_run, name, given):
    spoil_optimizer(save := shutil.copytree(earlier_run / "checkpoint-10", tmp_path / name))
    trainer = train(tmp_path / "new", max_steps=1, save_strategy="no")
    trainer.args.max_steps = STEPS
    trainer.add_callback(TensorcheckCallback())
    with pytest.raises(RunStoppedError, match=f"{save} is bad"):
        trainer.train(given(save))
    assert trainer.state.global_step == 10


def test_the_save_that_is_checked_is_the_one_that_is_resumed(tmp_path, earlier_run):
    spoil_optimizer(shutil.copytree(earlier_run / "checkpoint-10", tmp_path / "checkpoint-10"))
    stop = stop_of(tmp_path, Faults(nan=13), resume=earlier_run / "checkpoint-10")
    assert stop.last_good == str(earlier_run / "checkpoint-10")


def test_a_run_may_save_less_than_the_one_that_it_resumes(tmp_path, earlier_run):
    resume = earlier_run / "checkpoint-10"
    stop = stop_of(tmp_path, Faults(nan=23), resume=resume, save_only_model=True, save_total_limit=1)
    assert (stop.last_good, steps_in(earlier_run)) == (str(tmp_path / "checkpoint-20"), [5, 10])


def test_a_resumed_save_is_not_compared_with_another_runs(tmp_path, earlier_run):
    train(tmp_path, callbacks=[Scale({1: 0.01})], max_steps=5)
    resume = shutil.copytree(earlier_run / "checkpoint-10", tmp_path / "checkpoint-10")
    assert train(tmp_path, resume=resume, callbacks=[TensorcheckCallback()], max_steps=12).state.global_step == 12


@pytest.mark.parametrize("error", [RunStoppedError, ZeroDivisionError])
def test_the_limit_on_saves_is_the_users_throughout(tmp_path, error):
    class Break(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            assert args.save_total_limit == 2
            if error is ZeroDivisionError and state.global_step == 12:
                raise error

    kept, rmtree = KeepTrainer(), shutil.rmtree
    with pytest.raises(error):
        train(tmp_path, Faults(nan=14), callbacks=[kept, Break(), TensorcheckCallback()], save_total_limit=2)
    saved = torch.load(tmp_path / "checkpoint-10/training_args.bin", weights_only=False)
    assert (kept.trainer.args.save_total_limit, saved.save_total_limit, shutil.rmtree) == (2, 2, rmtree)


def test_saves_that_cannot_be_read_do_not_cost_the_good_one(tmp_path):
    unreadable = [AfterSave(step, make_unreadable) for step in (10, 15, 20)]
    train(tmp_path, callbacks=[*unreadable, TensorcheckCallback()], save_total_limit=1, max_steps=20)
    assert steps_in(tmp_path) == [5, 20]


def test_another_callback_may_complete_each_save(tmp_path):
    def add_average(save):
        shutil.copy(save / "model.safetensors", save / "ema.safetensors")

    averages = [AfterSave(step, add_average) for step in (5, 10, 15)]
    train(tmp_path, callbacks=[TensorcheckCallback(), *averages], save_total_limit=1, max_steps=15)
    assert steps_in(tmp_path) == [15]


def test_a_callback_that_was_removed_checks_nothing(tmp_path):
    trainer = train(tmp_path, callbacks=[TensorcheckCallback()], max_steps=5, save_total_limit=1)
    trainer.remove_callback(TensorcheckCallback)
    trainer.add_callback(Scale({8: math.nan}))
    trainer.args.max_steps = 10
    trainer.train(True)
    assert steps_in(tmp_path) == [10]


def test_without_a_trainer_it_is_refused(tmp_path):
    with pytest.raises(tensorcheck.TensorcheckError, match="Supervisor"):
        TensorcheckCallback().on_train_begin(None, transformers.TrainerState(), None)
