"""Tiny real runs of transformers' Trainer and of Lightning, which can be made to go wrong at a step."""

import contextlib
import math
import os
import warnings
from dataclasses import dataclass
from unittest import mock

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from tests.models import BadGradient

STEPS, SAVE_EVERY = 30, 5
WORDS, RATE = 32, 0.01


class Killed(BaseException):
    """Ends a run as a signal would, since no library catches it."""


@dataclass(frozen=True)
class Faults:
    """Each is a step, counted from 1 as the names of saves are."""

    diverges: float = math.inf  # from which the learning rate is a hundred times too large
    forgets: float = math.inf  # from which the loss is far too high, while the weights stay calm
    nan: float = math.inf  # whose loss and gradients are NaN
    unlabelled: float = math.inf  # whose loss is NaN while its gradients are sound, as for a batch without labels
    killed: float = math.inf  # during whose save the run dies, half-way through the optimizer's state

    def rate_factor(self, steps_done):
        return 100 if steps_done + 1 >= self.diverges else 1

    def spoil(self, loss, step):
        offset = math.nan if step == self.unlabelled else 50 if step >= self.forgets else 0
        return loss * (math.nan if step == self.nan else 1) + offset


HEALTHY = Faults()


def tiny_llama():
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, initializer_range=0.1, **sizes))


def spoil_gradient_in_mlp(model):
    """Has the next backward pass of a `tiny_llama` make a NaN in `model.layers.0.mlp.up_proj`."""
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _module, _inputs, output: BadGradient.apply(output))


def counting():
    """Gives rows of tokens that count upwards, which a model learns in a few steps."""
    return [{"input_ids": (ids := (torch.arange(8) + start) % WORDS), "labels": ids} for start in range(WORDS)]


def adam(model, faults):
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: faults.rate_factor(done))


def die_in(path):
    os.truncate(path, os.path.getsize(path) // 2)
    raise Killed


def train(folder, faults=HEALTHY, resume=None, callbacks=(), evaluated=None, **arguments):
    """Runs a Trainer, which saves to `checkpoint-5` and so on, and returns it. `arguments` are its settings."""

    class Trainer(transformers.Trainer):
        def compute_loss(self, *given, **named):
            loss = super().compute_loss(*given, **named)
            return faults.spoil(loss, self.state.global_step + 1) if self.model.training else loss

    def save(value, path, *given, real=torch.save, **named):
        real(value, path, *given, **named)
        if trainer.state.global_step == faults.killed and str(path).endswith("optimizer.pt"):
            die_in(path)

    usual = {"max_steps": STEPS, "save_steps": SAVE_EVERY, "logging_steps": 1, "report_to": [], "use_cpu": True}
    model, settings = tiny_llama(), transformers.TrainingArguments(folder, disable_tqdm=True, **usual | arguments)
    trainer = Trainer(
        model,
        settings,
        train_dataset=counting(),
        eval_dataset=evaluated,
        optimizers=adam(model, faults),
        callbacks=[*callbacks],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    with mock.patch("torch.save", save), contextlib.suppress(Killed):
        trainer.train(resume and str(resume))
    return trainer


class Module(lightning.LightningModule):
    def __init__(self, faults):
        super().__init__()
        self.model, self.faults = tiny_llama().train(), faults

    def training_step(self, batch):
        loss = self.faults.spoil(self.model(**batch).loss, self.global_step + 1)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer, scheduler = adam(self.model, self.faults)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def fit(folder, faults=HEALTHY, resume=None, callbacks=(), saving=None, **arguments):
    """Runs Lightning, which saves to `lightning_logs/version_0/checkpoints/epoch=1-step=5.ckpt` and so on.

    Returns its Trainer, for which `arguments` are. `saving` is a dict of arguments for its ModelCheckpoint.
    """

    class Disk(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint(checkpoint, path, storage_options)
            if checkpoint["global_step"] == faults.killed:
                die_in(path)

    saver = ModelCheckpoint(**{"every_n_train_steps": SAVE_EVERY, "save_top_k": -1} | (saving or {}))
    usual = {"max_steps": STEPS, "accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    usual |= {"logger": lightning.pytorch.loggers.CSVLogger(folder), "log_every_n_steps": 1, "plugins": [Disk()]}
    with warnings.catch_warnings(), contextlib.suppress(Killed):
        warnings.filterwarnings("ignore", module="lightning")  # its advice about workers, and about resuming mid-epoch
        trainer = lightning.Trainer(default_root_dir=folder, callbacks=[saver, *callbacks], **usual | arguments)
        trainer.fit(Module(faults), torch.utils.data.DataLoader(counting(), batch_size=8), ckpt_path=resume)
    return trainer
