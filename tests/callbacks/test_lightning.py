"""The callback in real runs of Lightning."""

import math
import os
import pickle

import lightning
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision

import tensorcheck
from tensorcheck import RunStoppedError
from tensorcheck.callbacks.lightning import TensorcheckCallback
from tests.runs import HEALTHY, STEPS, Faults, fit, spoil_gradient_in_mlp

NEWEST = {"save_top_k": 1}
ONLY_LAST = {"save_top_k": 0, "save_last": True}
ONE_NAME = {"save_top_k": 1, "filename": "model"}
SAVINGS = NEWEST, ONLY_LAST, ONE_NAME, NEWEST | {"save_last": True}, {"save_top_k": 2, "monitor": "loss"}


def run(folder, faults=HEALTHY, saving=NEWEST, options=None, callbacks=(), **arguments):
    callbacks = [*callbacks, TensorcheckCallback(**options or {})]
    return fit(folder, faults, callbacks=callbacks, saving=saving | {"dirpath": folder / "saves"}, **arguments)


def stop_of(*arguments, **named):
    with pytest.raises(RunStoppedError) as caught:
        run(*arguments, **named)
    return caught.value


def step_of(path):
    return torch.load(path)["global_step"]


@pytest.mark.parametrize("saving", SAVINGS, ids=str)
def test_a_healthy_run_leaves_what_it_would_without_the_callback(tmp_path, saving):
    plain = fit(tmp_path, saving=saving | {"dirpath": tmp_path / "plain"})
    watched = run(tmp_path, saving=saving, options={"gradients": True})
    assert sorted(os.listdir(tmp_path / "saves")) == sorted(os.listdir(tmp_path / "plain"))
    assert tensorcheck.diff(plain.model, watched.model, atol=0).passed
    assert "save_checkpoint" not in vars(watched)


@pytest.mark.parametrize("saving", SAVINGS[:4], ids=str)
@pytest.mark.parametrize(("faults", "good"), [(Faults(diverges=13), 10), (Faults(forgets=16), 10)])
def test_a_run_that_goes_wrong_stops_and_resumes_from_the_save_that_is_named(tmp_path, saving, faults, good):
    stop = stop_of(tmp_path, faults, saving)
    assert step_of(stop.last_good) == good
    assert run(tmp_path, saving=saving, resume=stop.last_good).global_step == STEPS


class SpoilSave(lightning.Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        if trainer.global_step == 15:
            checkpoint["state_dict"]["model.lm_head.weight"] = torch.full((32, 32), math.nan)


@pytest.mark.parametrize("saving", SAVINGS[:4], ids=str)
def test_a_bad_save_neither_deletes_nor_overwrites_the_good_one(tmp_path, saving):
    stop = stop_of(tmp_path, saving=saving | {"save_on_exception": True}, callbacks=[SpoilSave()])
    assert "at step 15" in str(stop)
    assert "model.lm_head.weight" in str(stop)
    assert step_of(stop.last_good) == 10


def test_a_save_on_exception_does_not_overwrite_the_good_one(tmp_path):
    stop = stop_of(tmp_path, Faults(nan=13), ONLY_LAST | {"save_on_exception": True}, {"gradients": True})
    assert "at step 13: the gradients of model.lm_head.weight" in str(stop)
    assert (os.path.basename(stop.last_good), step_of(stop.last_good)) == ("last.ckpt", 10)


@pytest.mark.parametrize("saving", [NEWEST, ONLY_LAST], ids=str)
def test_a_run_that_is_killed_while_saving_leaves_the_good_save(tmp_path, saving):
    run(tmp_path, Faults(killed=15), saving)
    good = tensorcheck.timeline(tmp_path / "saves").last_good
    assert step_of(good.path) == 10
    assert run(tmp_path, saving=saving, resume=good.path).global_step == STEPS


def test_weights_alone_are_not_named_for_resuming(tmp_path):
    export = lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path / "export", every_n_train_steps=4, save_weights_only=True
    )
    assert step_of(stop_of(tmp_path, Faults(nan=14), callbacks=[export]).last_good) == 10


def test_a_loss_scaler_may_skip_steps_but_not_all(tmp_path):
    def scaled(**named):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
        return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)], "options": {"gradients": True} | named}

    trainer = run(tmp_path / "a", Faults(nan=22), **scaled())
    assert (trainer.global_step, trainer.precision_plugin.scaler.get_scale() < 2.0**22) == (STEPS, True)
    assert "as they have for 3 steps" in str(stop_of(tmp_path / "b", **scaled(patience=3)))


def test_saves_in_the_background_are_refused(tmp_path):
    with pytest.raises(tensorcheck.TensorcheckError, match="in the background"):
        run(tmp_path, plugins=[AsyncCheckpointIO()])


def test_the_package_under_its_other_name(tmp_path):
    import pytorch_lightning
    from pytorch_lightning.demos import boring_classes

    from tensorcheck.callbacks.pytorch_lightning import TensorcheckCallback

    model, callback = boring_classes.BoringModel(), TensorcheckCallback(gradients=True)
    model.layer.bias.data[0] = math.nan
    trainer = pytorch_lightning.Trainer(default_root_dir=tmp_path, accelerator="cpu", max_steps=2, callbacks=callback)
    with pytest.raises(RunStoppedError, match="at step 1: the gradients of layer"):
        trainer.fit(model)


def test_a_loss_that_stays_nan_under_a_scaler_stops_the_run(tmp_path):
    class Lasting(Faults):
        def spoil(self, loss, step):
            return loss * (math.nan if step > 15 else 1)

    scaled = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]
    assert "not finite" in str(stop_of(tmp_path, Lasting(), plugins=scaled, max_steps=60))


def test_a_glob_that_matches_nothing_is_refused_at_the_first_save(tmp_path):
    with pytest.raises(ValueError, match=r"include 'encoder.*' matches no tensor"):
        run(tmp_path, options={"include": "encoder.*"})


class Grow(lightning.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step >= 15 and trainer.global_step % 5 == 0:
            module.model.model.embed_tokens.weight.data *= 2.5


@pytest.mark.parametrize("saving", [ONLY_LAST, NEWEST | {"save_last": True}], ids=str)
@pytest.mark.parametrize(("faults", "callbacks"), [(HEALTHY, [Grow()]), (Faults(forgets=15), [])], ids=["norm", "loss"])
def test_a_restart_from_last_stops_as_the_run_did_and_destroys_nothing(tmp_path, saving, faults, callbacks):
    rarely = {"log_every_n_steps": 50, "options": {"ignore": "loss-diverged" if callbacks else ()}}
    stop = stop_of(tmp_path, faults, saving, callbacks=callbacks, **rarely)
    assert step_of(stop.last_good) == 10
    newest = max((tmp_path / "saves").iterdir(), key=step_of)
    assert stop_of(tmp_path, faults, saving, resume=newest, **rarely).last_good == stop.last_good
    assert step_of(stop.last_good) == 10


def test_a_resumed_save_is_not_lost_under_another_spelling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(tmp_path, saving=ONLY_LAST, max_steps=10)
    stop = stop_of(tmp_path, saving=ONLY_LAST, resume="saves/./last.ckpt", callbacks=[SpoilSave()])
    assert step_of(stop.last_good) == 10


def test_a_run_that_resumed_from_a_link_names_the_save_itself(tmp_path):
    saving = NEWEST | {"save_last": "link"}
    run(tmp_path, saving=saving, max_steps=10)
    stop = stop_of(tmp_path, Faults(forgets=16), saving, resume=tmp_path / "saves/last.ckpt")
    assert step_of(stop.last_good) == 10


def test_a_save_on_any_other_exception_does_not_cost_the_good_one(tmp_path):
    class Crash(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 13:
                module.model.lm_head.weight.data *= math.nan
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run(tmp_path, saving=ONLY_LAST | {"save_on_exception": True}, callbacks=[Crash()])
    assert step_of(tensorcheck.timeline(tmp_path / "saves").last_good.path) == 10


def test_the_copy_of_last_replaces_no_file(tmp_path):
    (tmp_path / "saves").mkdir()
    (theirs := tmp_path / "saves/last-step=10.ckpt").write_text("theirs")
    assert step_of(stop_of(tmp_path, saving=ONLY_LAST, callbacks=[SpoilSave()]).last_good) == 10
    assert theirs.read_text() == "theirs"


def test_a_run_that_resumes_from_another_folder_deletes_nothing_there(tmp_path):
    stop_of(tmp_path / "old", Faults(nan=13), ONLY_LAST)
    left = sorted(os.listdir(tmp_path / "old/saves"))
    run(tmp_path / "new", saving=ONLY_LAST, resume=tmp_path / "old/saves/last.ckpt")
    assert sorted(os.listdir(tmp_path / "old/saves")) == left == ["last-step=5.ckpt", "last.ckpt"]


def test_a_trainer_can_be_pickled_for_a_worker_while_it_runs(tmp_path):
    class Pickle(lightning.Callback):
        def __reduce__(self):
            return lightning.Callback, ()

        def on_train_batch_end(self, trainer, *_):
            self.copy = pickle.loads(pickle.dumps(trainer))

    callbacks = [pickled := Pickle(), TensorcheckCallback(gradients=True)]
    trainer = lightning.Trainer(default_root_dir=tmp_path, accelerator="cpu", max_steps=2, callbacks=callbacks)
    trainer.fit(BoringModel())
    pickled.copy.save_checkpoint(tmp_path / "copy.ckpt")
    assert step_of(tmp_path / "copy.ckpt") == 2


def test_a_resumed_save_is_checked_even_if_no_training_is_left(tmp_path):
    stop = stop_of(tmp_path, saving=ONLY_LAST, callbacks=[SpoilSave()], max_steps=15)
    again = stop_of(tmp_path, saving=ONLY_LAST, resume=tmp_path / "saves/last.ckpt", max_steps=15)
    assert again.last_good == stop.last_good


def test_with_a_trace_the_message_names_where_the_gradients_went_bad(tmp_path):
    class Spoil(lightning.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.global_step == 11:
                spoil_gradient_in_mlp(module.model)

    call = torch.nn.Module.__call__
    run(tmp_path / "healthy", options={"trace": True})
    stop = stop_of(tmp_path, callbacks=[Spoil()], options={"trace": True})
    assert "It began in model.model.layers.0.mlp.up_proj.\n" in str(stop)
    assert (step_of(stop.last_good), torch.nn.Module.__call__) == (10, call)
