"""What the callback for Lightning does, under either name of that package.

Lightning has no hook after a save, or before a deletion or an upload, so those methods are wrapped while a run lasts.
"""

import filecmp
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import count
from typing import Any

import torch
from fsspec.core import url_to_fs

from tensorcheck import system
from tensorcheck.api import ranks
from tensorcheck.api.supervisor import SupervisorSettings, logger
from tensorcheck.callbacks.library_run import LibraryRun
from tensorcheck.callbacks.options import CallbackOptions
from tensorcheck.commands.timeline.logbook import folder_of, identity
from tensorcheck.errors import TensorcheckError
from tensorcheck.records.documents import Logged
from tensorcheck.words import printable

LONGEST_ENTRY = 50  # steps whose losses are averaged, where Lightning is told to log less often or never
NOTES = "tensorcheck"  # the key, in a checkpoint, of what a resumed run needs to know of the run so far
NOTED_LOSSES = 1000


class LightningHooks(CallbackOptions):
    _notes: str | None = None
    _has_started = False

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self._notes, self._has_started = None, False

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._notes = checkpoint.get(NOTES)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if "Async" in type(trainer.strategy.checkpoint_io).__name__:
            raise TensorcheckError("a save that is written in the background cannot be checked when it is made")
        self._fit, self._has_started = LightningRun(self._settings, trainer), True
        if trainer.ckpt_path:
            self._fit.resume(os.fspath(trainer.ckpt_path), json.loads(self._notes or "{}"))
        if self._traces:
            self._fit.trace(module)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if self._checks_gradients:
            self._fit.check_step(trainer.global_step + 1, module)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._fit.take_loss(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if getattr(self, "_fit", None) and self._fit.trainer is trainer:
            checkpoint[NOTES] = json.dumps(self._fit.notes())

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        if not self._has_started:  # no training was left to do, and the resumed save is the result
            self.on_train_start(trainer, module)
        self._fit.finish()
        del self._fit

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        if getattr(self, "_fit", None):
            self._fit.has_failed = True
            self._fit.tracing.close()


class LightningRun(LibraryRun):
    """One call of `fit`, on one rank."""

    def __init__(self, settings: SupervisorSettings, trainer: Any) -> None:
        super().__init__(settings, trainer, trainer.strategy.root_device, trainer.precision == "16-mixed")
        self.losses: list[Any] = []  # which stay on their device until an entry is due
        self.logged_step = trainer.global_step
        self.has_failed = False  # after which Lightning may save once more, and perhaps on one rank alone
        self.others_passed: dict[str, bool] = {}  # for the saves that are not in the logbook, by their identities
        self.views: dict[int, PassedSaves] = {}  # one for each ModelCheckpoint, since loggers tell them apart
        self.remove = trainer.strategy.remove_checkpoint
        self.wrap(trainer, "save_checkpoint", self.save)
        self.wrap(trainer.strategy, "remove_checkpoint", self.remove_later)
        for uploader in trainer.loggers:
            self.wrap(uploader, "after_save_checkpoint", self.tell_logger)

    def _reads_saves(self) -> bool:
        return bool(self.trainer.is_global_zero)

    def delete(self, path: str) -> None:
        self.remove(path)

    def notes(self) -> dict[str, Any]:
        """Gives the latest losses, and the earlier saves that are kept in case this one is bad."""
        needed, discarded = self._logbook.needed_at(self.trainer.global_step), set(map(identity, self.discarded))
        saves = {path: known for path, known in self._logbook.saves.items() if path in needed}
        return {
            "losses": [(entry.step, entry.loss) for entry in self._logbook.judge.curve.log[-NOTED_LOSSES:]],
            "saves": [(path, known.step, _size_and_time(path), path in discarded) for path, known in saves.items()],
        }

    def resume(self, path: str, notes: Mapping[str, Any]) -> None:
        """Checks the resumed save, and takes over those beside it that the run had kept, unless they have changed."""
        path = system.real_path(path) if system.is_link(path) else path  # `last.ckpt` will lead elsewhere
        for step, loss in notes.get("losses", ()):
            self._logbook.log(Logged(step, loss, None, None))
        folders = (getattr(saver, "dirpath", None) for saver in self.trainer.checkpoint_callbacks)
        is_at_home = folder_of(path) in (identity(os.fspath(folder)) for folder in folders if folder)
        earlier: dict[int, str] = {}
        for other, step, stamp, is_discarded in notes.get("saves", ()):
            if folder_of(other) == folder_of(path) and other != identity(path) and stamp == _size_and_time(other):
                earlier[step] = other
                if is_discarded and is_at_home:
                    self.discard(other)
        self.check_resumed(self.trainer.global_step, path, earlier)

    def take_loss(self, loss: Any) -> None:
        if torch.is_tensor(loss):
            self.losses.append(loss.detach())
        every = min(self.trainer.log_every_n_steps or LONGEST_ENTRY, LONGEST_ENTRY)
        if self.trainer.global_step - self.logged_step >= every:
            self.log_losses()
            self._check_losses(self.trainer.global_step)

    def log_losses(self) -> None:
        if self.trainer.global_step > self.logged_step:
            self._log_mean(self.trainer.global_step, (float(loss.mean()) for loss in self.losses))
            self.losses, self.logged_step = [], self.trainer.global_step

    def finish(self) -> None:
        self.log_losses()
        self._check_losses(self.trainer.global_step)
        self.delete_discarded(math.inf)
        self.close()

    def save(self, write: Callable[..., None], filepath: Any, *arguments: Any, **named: Any) -> None:
        path, step = os.fspath(filepath), self.trainer.global_step
        self.others_passed.pop(identity(path), None)
        if self.has_failed:
            self.save_after_failure(partial(write, filepath, *arguments, **named), path)
            return
        self.log_losses()
        self.cancel_deletion(path)
        self.delete_discarded(step)
        self.copy_if_needed(path)
        ranks.gather(None)  # before any rank writes there
        write(filepath, *arguments, **named)
        self.check_save(step, path)

    def save_after_failure(self, write: Callable[[], None], path: str) -> None:
        """Saves without waiting for other ranks, and without the loss of a good save."""
        if self._stop and self._stop.last_good and identity(path) == identity(self._stop.last_good):
            logger.warning("tensorcheck: %s was not overwritten, since it is the last good save", printable(path))
            return
        self.cancel_deletion(path)
        self.copy_if_needed(path)
        self._logbook.forget(path)
        write()

    def copy_if_needed(self, path: str) -> None:
        """Copies a save that the run may need before it is overwritten, as `last.ckpt` is.

        A rename would leave no `last.ckpt` for a while, and Lightning may write through a hard link.
        """
        known, now = self._logbook.saves.get(identity(path)), self.trainer.global_step
        if known and known.step < now and identity(path) in self._logbook.needed_at(now):
            copy = _copy_of(path, known.step)
            self._logbook.move(path, copy)
            self.discard(copy)

    def remove_later(self, remove: Callable[..., None], filepath: Any) -> None:
        self.discard(os.fspath(filepath))
        if not self.has_failed:
            self.delete_discarded(self.trainer.global_step)

    def tell_logger(self, after_save: Callable[[Any], None], saver: Any) -> None:
        """Lets a logger see only the saves that have passed, since it may upload them now or when the run ends."""
        newest = getattr(saver, "_last_checkpoint_saved", "")
        if not newest or self.passed_among([newest]):
            after_save(self.views.setdefault(id(saver), PassedSaves(saver, self.passed_among)))

    def passed_among(self, paths: Iterable[str]) -> list[str]:
        """Gives the saves that have passed. It reads any that is new to it, such as the best from before it resumed."""
        identities = {path: identity(os.fspath(path)) for path in paths if path}
        for path in set(identities.values()) - self._logbook.saves.keys() - self.others_passed.keys():
            self.others_passed[path] = self.may_upload(self._logbook.preview(path, self.trainer.global_step))
        passed = self._logbook.passed() | {path for path, has_passed in self.others_passed.items() if has_passed}
        return [path for path in identities if identities[path] in passed]


class PassedSaves:
    """Stands for a ModelCheckpoint, and hides the paths of its saves that have not passed."""

    def __init__(self, saver: Any, passed_among: Callable[[Iterable[str]], list[str]]) -> None:
        self.saver, self.passed_among = saver, passed_among

    def __getattribute__(self, name: str) -> Any:
        saver, passed_among = (object.__getattribute__(self, own) for own in ("saver", "passed_among"))
        value = getattr(saver, name)
        if name.endswith("_model_path"):
            return value if passed_among([value]) else ""
        if name == "best_k_models":
            return {path: value[path] for path in passed_among(value)}
        return value


def _size_and_time(path: str) -> str | None:
    """Gives what changes when a save is overwritten, or None if it has gone."""
    try:
        about = url_to_fs(path)[0].info(path)
    except OSError:
        return None
    return " ".join(str(about[key]) for key in ("size", "mtime", "LastModified") if key in about)


def _copy_of(path: str, step: int) -> str:
    """Copies `last.ckpt` to `last-step=10.ckpt`, which appears only once it is whole, and replaces nothing."""
    files, (stem, suffix) = url_to_fs(path)[0], os.path.splitext(path)
    for version in count():
        copy = f"{stem}-step={step}{f'-v{version}' if version else ''}{suffix}"
        if not files.exists(copy):
            break
        if os.path.isfile(copy) and filecmp.cmp(path, copy):  # a run that was killed has made it already
            return copy
    unfinished = os.path.join(os.path.dirname(path), f".{os.path.basename(stem)}.copying")
    if files.exists(unfinished):
        files.rm(unfinished, recursive=True)
    if os.path.exists(path):
        (shutil.copytree if os.path.isdir(path) else shutil.copy)(path, unfinished)
        earlier = os.path.getmtime(path) - 1  # since `ckpt_path="last"` takes the newest `last*.ckpt`
        os.utime(unfinished, (earlier, earlier))
        os.rename(unfinished, copy)
    else:
        files.copy(path, unfinished, recursive=True)
        files.mv(unfinished, copy, recursive=True)
    return copy
