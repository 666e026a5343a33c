"""Only saves that passed may leave the machine. The Hub and the loggers are stand-ins that note what they are given."""

import fnmatch
import math
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import lightning
import pytest
import torch
import transformers
from lightning.pytorch.loggers.utilities import _scan_checkpoints
from safetensors.torch import load_file

from tensorcheck import RunStoppedError
from tensorcheck.callbacks.transformers import TensorcheckCallback
from tests.callbacks import test_lightning
from tests.callbacks.test_transformers import AfterSave, KeepTrainer, Scale, make_unreadable, spoil_optimizer, stop_of
from tests.files import save, weights
from tests.runs import HEALTHY, Faults, train

STRATEGIES = "every_save", "checkpoint", "all_checkpoints", "end"


@pytest.fixture
def commits(monkeypatch):
    """The message of each upload, which fails the test if it holds weights that are not finite."""
    messages = []

    def upload_folder(self, *, folder_path, commit_message, ignore_patterns=(), **_):
        for path in Path(folder_path).rglob("*.safetensors"):
            if not any(fnmatch.fnmatch(str(path.relative_to(folder_path)), glob) for glob in ignore_patterns):
                assert all(tensor.isfinite().all() for tensor in load_file(path).values()), path
        messages.append(commit_message.removeprefix("Training in progress, "))
        (done := Future()).set_result(None)
        return done

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.HfApi, "upload_folder", upload_folder)
    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", lambda *_, **__: SimpleNamespace(repo_id="demo/tiny"))
    monkeypatch.setattr(transformers.Trainer, "create_model_card", lambda *_, **__: None)
    return messages


def commits_of(strategy, *steps):
    endings = {"every_save": [""], "end": []}.get(strategy, ["", ", checkpoint"])
    return [f"step {step}{ending}" for step in steps for ending in endings]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_healthy_run_pushes_all_that_it_would(tmp_path, commits, strategy):
    trainer = train(tmp_path, callbacks=[TensorcheckCallback()], push_to_hub=True, hub_strategy=strategy, max_steps=10)
    trainer.save_state()
    trainer.save_model()
    trainer.push_to_hub()
    assert commits == [*commits_of(strategy, 5, 10), "Model save", "End of training"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_neither_a_bad_save_nor_the_model_of_a_stopped_run_is_pushed(tmp_path, commits, strategy):
    kept = KeepTrainer()
    stop_of(tmp_path, HEALTHY, [kept, Scale({10: math.nan})], push_to_hub=True, hub_strategy=strategy)
    for push in kept.trainer.push_to_hub, kept.trainer.save_model:
        with pytest.raises(RunStoppedError, match="does not push") as caught:
            push()
        assert caught.value.last_good == str(tmp_path / "checkpoint-5")
    assert commits == commits_of(strategy, 5)


def test_a_save_that_another_callback_spoils_is_not_pushed(tmp_path, commits):
    stop_of(tmp_path, HEALTHY, [AfterSave(10, spoil_optimizer)], push_to_hub=True, hub_strategy="checkpoint")
    assert commits == commits_of("checkpoint", 5)


@pytest.mark.parametrize("factor", [math.nan, 100])
def test_the_final_model_is_checked_when_it_is_pushed(tmp_path, commits, factor):
    trainer = train(tmp_path, callbacks=[TensorcheckCallback()], max_steps=5)
    trainer.model.lm_head.weight.data *= factor
    with pytest.raises(RunStoppedError, match=r"(?s)did not push the model.*lm_head"):
        trainer.push_to_hub()
    assert commits == []


def test_a_bad_model_that_lies_in_the_folder_is_not_carried_along(tmp_path, commits, caplog):
    save(tmp_path / "final/model.safetensors", {"w": weights((4, 4)) * math.nan})
    trainer = train(tmp_path, callbacks=[TensorcheckCallback()], push_to_hub=True, max_steps=5)
    assert "checkpoint-5 was not pushed" in caplog.text
    with pytest.raises(RunStoppedError, match="final"):
        trainer.push_to_hub()
    assert commits == []


def test_a_resumed_run_pushes_again_over_what_the_stopped_one_left(tmp_path, commits):
    kept = KeepTrainer()
    stop = stop_of(tmp_path, HEALTHY, [kept, Scale({10: math.nan})], push_to_hub=True, max_steps=10)
    with pytest.raises(RunStoppedError):
        kept.trainer.save_model()
    kept.trainer.remove_callback(Scale)
    kept.trainer.train(stop.last_good)
    kept.trainer.push_to_hub()
    assert commits == ["step 5", "step 10", "End of training"]


def test_no_model_is_written_under_an_upload_that_is_going_on(tmp_path, commits):
    trainer = train(tmp_path, callbacks=[TensorcheckCallback()], max_steps=5)
    seen = []
    trainer.push_in_progress = SimpleNamespace(
        is_done=lambda: False, wait_until_done=lambda: seen.append((tmp_path / "model.safetensors").exists())
    )
    trainer.save_model()
    assert seen == [False]


class Uploader(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_save(self, args, state, control, **_):
        self.steps.append(state.global_step)


class Integration(Uploader):
    __module__ = transformers.integrations.WandbCallback.__module__


def test_callbacks_that_come_first_are_not_given_a_bad_save(tmp_path):
    own, integration = Uploader(), Integration()
    stop_of(tmp_path, HEALTHY, [integration, own, Scale({10: math.nan})])
    assert own.steps == integration.steps == [5]


def test_a_save_that_could_not_be_read_in_full_stays_here_and_the_run_goes_on(tmp_path, commits, caplog):
    callbacks = [integration := Integration(), AfterSave(10, make_unreadable), TensorcheckCallback()]
    train(tmp_path, callbacks=callbacks, push_to_hub=True, max_steps=15)
    assert (commits, integration.steps) == (["step 5", "step 15"], [5, 15])
    assert "checkpoint-10 was not pushed: it could not be read in full" in caplog.text


class Artifacts(lightning.pytorch.loggers.CSVLogger):
    """Uploads as MLflow's logger does: after each save, or when the run ends, even in failure."""

    def __init__(self, folder, at_once):
        super().__init__(folder)
        self.at_once, self.saver, self.steps = at_once, None, set()

    def after_save_checkpoint(self, checkpoint_callback):
        assert isinstance(checkpoint_callback, lightning.pytorch.callbacks.ModelCheckpoint)
        self.saver = checkpoint_callback
        if self.at_once:
            self.finalize("running")

    def finalize(self, status):
        self.steps |= {torch.load(path)["global_step"] for _, path, _, _ in _scan_checkpoints(self.saver, {})}


@pytest.mark.parametrize("at_once", [True, False])
def test_a_logger_does_not_upload_a_bad_save(tmp_path, at_once):
    logger, saving = Artifacts(tmp_path, at_once), {"monitor": "loss", "save_last": True, "save_on_exception": True}
    test_lightning.stop_of(tmp_path, saving=saving, callbacks=[test_lightning.SpoilSave()], logger=logger)
    assert logger.steps == {5, 10}


def test_a_logger_does_not_upload_the_save_that_is_made_on_a_stop(tmp_path):
    logger = Artifacts(tmp_path, at_once=True)
    test_lightning.stop_of(tmp_path, Faults(nan=13), {"save_on_exception": True}, logger=logger)
    assert logger.steps == {5, 10}


def test_a_logger_uploads_the_best_save_from_before_the_run_resumed(tmp_path):
    saving = {"monitor": "loss", "mode": "max", "save_top_k": 1, "save_last": True}
    test_lightning.run(tmp_path, saving=saving, max_steps=15)
    logger = Artifacts(tmp_path, at_once=False)
    test_lightning.run(tmp_path, saving=saving, resume=tmp_path / "saves/last.ckpt", logger=logger)
    assert logger.steps == {5, 30}
