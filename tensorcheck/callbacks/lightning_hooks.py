"""What the callback for Lightning does, under either name of that package.

Lightning has no hook after a save or before a deletion, so two of its methods are wrapped while a run lasts.
"""

import math
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from fsspec.core import url_to_fs

from tensorcheck.callbacks import ranks
from tensorcheck.callbacks.options import Options, Settings
from tensorcheck.callbacks.supervisor import SCALED_PATIENCE, Supervisor
from tensorcheck.errors import RunStoppedError, TensorcheckError
from tensorcheck.records.documents import Logged

LONGEST_ENTRY = 50  # steps whose losses are averaged, where Lightning is told to log less often or never


class Hooks(Options):
    def on_train_start(self, trainer: Any, module: Any) -> None:
        if "Async" in type(trainer.strategy.checkpoint_io).__name__:
            raise TensorcheckError("a save that is written in the background cannot be checked when it is made")
        self._fit = Fit(self._settings, trainer, module)
        trainer.save_checkpoint, trainer.strategy.remove_checkpoint = self._fit.save, self._fit.discard
        if trainer.ckpt_path:
            self._fit.supervisor.check_save(os.fspath(trainer.ckpt_path), trainer.global_step, is_resumed=True)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self._fit.supervisor.check_gradients(trainer.global_step + 1)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._fit.take(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        if hasattr(self, "_fit"):  # unless no training was left to do
            self._fit.check_losses()
            self._fit.delete_discarded(math.inf)
            self._unwrap(trainer)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        """A ModelCheckpoint may now save once more, and perhaps on one rank alone."""
        if isinstance(exception, RunStoppedError):
            self._fit.stop = exception
        elif hasattr(self, "_fit"):
            self._unwrap(trainer)

    def _unwrap(self, trainer: Any) -> None:
        del trainer.save_checkpoint, trainer.strategy.remove_checkpoint, self._fit


class Fit:
    """One call of `fit`, on one rank."""

    def __init__(self, settings: Settings, trainer: Any, module: Any) -> None:
        self.trainer, strategy = trainer, trainer.strategy
        self.write = partial(type(trainer).save_checkpoint, trainer)
        self.delete = partial(type(strategy).remove_checkpoint, strategy)
        self.scales_loss = trainer.precision == "16-mixed"
        self.supervisor = Supervisor(settings, module, strategy.root_device, trainer.is_global_zero, self.scales_loss)
        self.losses: list[Any] = []  # which stay on their device until an entry is due
        self.overflows = 0  # of the loss, in a row
        self.logged_step = trainer.global_step
        self.discarded: list[str] = []
        self.stop: RunStoppedError | None = None

    def take(self, loss: Any) -> None:
        if self.supervisor.logbook and torch.is_tensor(loss):
            self.losses.append(loss.detach())
        every = min(self.trainer.log_every_n_steps or LONGEST_ENTRY, LONGEST_ENTRY)
        if self.trainer.global_step - self.logged_step >= every:
            self.check_losses()

    def check_losses(self) -> None:
        self.log_losses()
        self.supervisor.check_losses(self.trainer.global_step)

    def log_losses(self) -> None:
        if self.trainer.global_step > self.logged_step:
            if losses := list(filter(self.counts, (float(loss.mean()) for loss in self.losses))):
                self.supervisor.log(Logged(self.trainer.global_step, sum(losses) / len(losses), None, None))
            self.losses, self.logged_step = [], self.trainer.global_step

    def counts(self, loss: float) -> bool:
        """A scaler skips the step of a loss that has overflowed, which does no harm unless it goes on."""
        self.overflows = 0 if math.isfinite(loss) else self.overflows + 1
        return not (self.scales_loss and 0 < self.overflows < SCALED_PATIENCE)

    def save(self, filepath: Any, *arguments: Any, **named: Any) -> None:
        path = os.fspath(filepath)
        if self.stop:
            if path != self.stop.last_good:
                self.write(filepath, *arguments, **named)
            return
        self.log_losses()
        self.discarded = [other for other in self.discarded if other != path]
        self.delete_discarded(self.trainer.global_step)
        self.set_aside(path)
        self.write(filepath, *arguments, **named)
        self.supervisor.check_save(path, self.trainer.global_step)

    def set_aside(self, path: str) -> None:
        """Renames a save that may be needed if it is about to be overwritten, as `last.ckpt` is."""
        logbook, now = self.supervisor.logbook, self.trainer.global_step
        if (
            logbook
            and path in logbook.saves
            and (step := logbook.saves[path][0]) < now
            and path in logbook.needed_at(now)
        ):
            stem, suffix = os.path.splitext(path)
            aside = f"{stem}-step={step}{suffix}"
            url_to_fs(path)[0].mv(path, aside, recursive=True)
            logbook.rename(path, aside)
            self.discard(aside)
        ranks.gather(None)  # before any rank writes there

    def discard(self, filepath: Any) -> None:
        """A save stays until the next is due, since the losses after its successor may yet show that to be bad."""
        self.discarded.append(os.fspath(filepath))

    def delete_discarded(self, step: float) -> None:
        if self.discarded and (logbook := self.supervisor.logbook):
            needed = logbook.needed_at(step)
            for path in set(self.discarded) - needed:
                self.delete(path)
                logbook.forget(path)
            self.discarded = [path for path in self.discarded if path in needed]
