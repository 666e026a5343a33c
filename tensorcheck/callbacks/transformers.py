"""The callback for transformers' Trainer.

The Trainer pushes a save and deletes older ones before it calls back, so the methods that do so are wrapped.
"""

import copy
import inspect
import json
import math
import os
import shutil
from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from tensorcheck.api import ranks
from tensorcheck.api.supervisor import SupervisorSettings, logger, outcome_of, stop_error
from tensorcheck.callbacks.library_run import LibraryRun
from tensorcheck.callbacks.options import CallbackOptions
from tensorcheck.callbacks.wrappers import Method, wrapped
from tensorcheck.commands.timeline.logbook import identity
from tensorcheck.errors import TensorcheckError
from tensorcheck.records.documents import TRAINER_STATE, Logged
from tensorcheck.reports.findings import complaint
from tensorcheck.words import printable

__all__ = ["TensorcheckCallback"]

EARLIER_SAVES = 3  # with which a resumed one is compared: as many as a norm that keeps multiplying takes to blow up
NOT_PUSHED = "_", "checkpoint-"  # how the names begin that the Trainer leaves out of a push of its folder
COPIED = "model", "pytorch_model", "adapter_model", "training_args"  # and those that it copies there from a save


class TensorcheckCallback(CallbackOptions, TrainerCallback):  # type: ignore[misc]
    """Checks each save and the loss, and raises RunStoppedError with the save to go back to.

    No save is pushed before it has passed, and the last good one is never deleted.
    """

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Wraps the Trainer's methods now, since `train` and `push_to_hub` call no hook before they begin."""
        TrainerRun(self._settings, _in_the_trainer("self"), self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_hyper_param_search:
            raise TensorcheckError("a callback is not told where the trials of a hyperparameter search are saved")
        self._training = TrainerRun(self._settings, _in_the_trainer("self"), self)
        self._training.start(_in_the_trainer("resume_from_checkpoint"))
        if self._traces:
            self._training.trace(self._training.trainer.model)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.check_logged()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if self._checks_gradients:
            self._training.check_step(state.global_step + 1, model)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.has_logged |= control.should_log
        if control.should_save:
            self._training.delete_discarded(state.global_step)

    on_epoch_end = on_step_end

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        """Notes the loss. It checks only at the run's summary, since a script may log all else on one rank alone."""
        if getattr(self, "_training", None):  # `evaluate` may come before or after `train`
            self._training.log(state.global_step, logs)
            if "train_runtime" in logs:  # before the Trainer deletes any more, and integrations upload the model
                self._training.check_the_end()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.tracing.close()
        self._training.check_the_end()
        self._training.delete_discarded(math.inf)
        del self._training


class TrainerRun(LibraryRun):
    """One call of `train`, on one rank, and the pushes that follow it."""

    def __init__(self, settings: SupervisorSettings, trainer: Any, callback: object) -> None:
        super().__init__(settings, trainer, trainer.args.device, trainer.args.fp16)
        self.callback = callback if callback in trainer.callback_handler.callbacks else None  # or another holds it
        self.has_logged = False  # since the losses were last checked
        self.unsettled: tuple[int, str] | None = None  # the step and the path of a save that awaits its check
        self.push: Callable[[], None] | None = None  # of that save
        self.rmtree: Method = shutil.rmtree  # as it is while it is not wrapped
        self.wrap(trainer, "train", self.train)
        self.wrap(trainer, "_save_checkpoint", self.save)
        self.wrap(trainer, "_push_from_checkpoint", self.push_later)
        self.wrap(trainer.callback_handler, "on_save", self.after_save)
        self.wrap(trainer, "save_model", self.save_model)
        self.wrap(trainer, "push_to_hub", self.push_to_hub)
        if hasattr(trainer, "_finalize_training"):
            self.wrap(trainer, "_finalize_training", self.finalize)

    def wrap(self, owner: Any, name: str, wrapper: Method) -> None:
        """Wraps a method for as long as the Trainer has the callback."""

        def unless_removed(original: Method, *arguments: Any, **named: Any) -> Any:
            if self.callback and self.callback not in self.trainer.callback_handler.callbacks:
                return original(*arguments, **named)
            return wrapper(original, *arguments, **named)

        super().wrap(owner, name, unless_removed)

    def _reads_saves(self) -> bool:
        return bool(self.trainer.args.should_save)

    def delete(self, path: str) -> None:
        self.rmtree(path, ignore_errors=True)

    def train(self, train: Method, resume_from_checkpoint: Any = None, *arguments: Any, **named: Any) -> Any:
        """Resumes from the save before the newest if a kill left that unfinished, since the Trainer would crash."""
        resumed = resume_from_checkpoint
        if resumed:
            resumed = ranks.gather(_finished_save(self.trainer.args.output_dir, resumed))[0] or resumed
        try:
            return train(resumed, *arguments, **named)
        finally:
            self.trainer._tensorcheck.tracing.close()  # of the run that has meanwhile taken this one's place

    def start(self, resumed: Any) -> None:
        state = self.trainer.state
        for entry in state.log_history:
            self.log(entry["step"], entry)
        if resumed:
            path = str(Path(resumed))
            self.check_resumed(state.global_step, path, _earlier_saves(path, state) if self._reads_saves() else {})

    def log(self, step: int, entry: dict[str, Any]) -> None:
        if "loss" in entry:
            figures = (entry.get(name) for name in ("grad_norm", "learning_rate"))
            self._logbook.log(Logged(step, float(entry["loss"]), *(None if x is None else float(x) for x in figures)))

    def check_logged(self) -> None:
        if self.has_logged:
            self.has_logged = False
            self._check_losses(self.trainer.state.global_step)

    def check_the_end(self) -> None:
        self.settle()
        self._check_losses(self.trainer.state.global_step)

    def save(self, save: Method, *arguments: Any, **named: Any) -> None:
        self.settle()
        step = self.trainer.state.global_step
        path = str(Path(self.trainer.args.output_dir, f"checkpoint-{step}"))
        self.cancel_deletion(path)
        self.delete_discarded(step)
        self.unsettled = step, path
        with self.deleting_later():
            save(*arguments, **named)
        if not self.trainer.is_in_train:  # so no hook will follow
            self.settle()
            self.delete_discarded(math.inf)

    def finalize(self, finalize: Method, *arguments: Any, **named: Any) -> Any:
        with self.deleting_later():
            return finalize(*arguments, **named)

    def deleting_later(self) -> AbstractContextManager[None]:
        """Lets the Trainer choose which saves go, by its own settings, and puts off deleting them."""
        return wrapped(shutil, "rmtree", self.remove_later)

    def remove_later(self, rmtree: Method, path: Any, *arguments: Any, **named: Any) -> None:
        folder, saves = identity(os.fsdecode(path)), _saves_in(self.trainer.args.output_dir).values()
        if not self._reads_saves() or folder not in map(identity, saves):
            rmtree(path, *arguments, **named)
        elif not self.unsettled or folder != identity(self.unsettled[1]):  # the save that is being made stays
            self.discard(os.fsdecode(path))

    def push_later(self, push: Method, *arguments: Any, **named: Any) -> None:
        self.push = partial(push, *arguments, **named)

    def after_save(self, on_save: Method, args: Any, state: Any, control: Any, **named: Any) -> Any:
        """Checks a save before the script's callbacks see it, and again if they have changed it.

        The integrations, which may upload it, are called last, and only if it has passed.
        """
        if not self.unsettled:
            return on_save(args, state, control, **named)
        step, path = self.unsettled
        ranks.gather(None)  # each rank may have a file of its own to finish
        self._agree(
            step, lambda: outcome_of(f"{printable(path)} is bad", self.faults_in(self._logbook.add(path, step)))
        )
        integrations, others = (copy.copy(self.trainer.callback_handler) for _ in range(2))
        integrations.callbacks = list(filter(_is_an_integration, others.callbacks))
        others.callbacks = [callback for callback in others.callbacks if not _is_an_integration(callback)]
        control = type(others).on_save(others, args, state, control, **named)
        if self.settle():
            control = type(integrations).on_save(integrations, args, state, control, **named)
        return control

    def settle(self) -> bool:
        """Checks the newest save, and then pushes it and deletes older ones as the Trainer would have."""
        unsettled, push, self.unsettled, self.push = self.unsettled, self.push, None, None
        if not unsettled:
            return False
        step, path = unsettled
        has_passed = self.check_save(step, path)
        if push and self.trainer.is_world_process_zero():
            copied = [name for name in os.listdir(path) if name.startswith(COPIED)] if has_passed else []
            problem = self.why_not_push(copied) if has_passed else "it could not be read in full."
            if problem:
                logger.warning("tensorcheck: %s was not pushed: %s", printable(path), problem)
            else:
                push()
        self.delete_discarded(step)
        return has_passed

    def push_to_hub(self, push: Method, *arguments: Any, **named: Any) -> Any:
        if self._stop:
            raise stop_error("tensorcheck does not push the model of a run that it stopped.", self._stop.last_good)
        return push(*arguments, **named)

    def save_model(self, save_model: Method, output_dir: Any = None, *arguments: Any, **named: Any) -> Any:
        """Checks the model that `push_to_hub` saves, which it is about to upload with all that lies beside it."""
        is_internal = named.get("_internal_call", any(arguments))
        if output_dir is None or not is_internal:
            self.trainer._finish_current_push()  # which would upload the new files unchecked
        result = save_model(output_dir, *arguments, **named)
        if output_dir is None and is_internal and self.trainer.is_world_process_zero():
            problem = self.why_not_push()
            if problem:
                raise stop_error(f"tensorcheck did not push the model: {problem}", self._logbook.last_good())
        return result

    def why_not_push(self, replaced: Container[str] = ()) -> str | None:
        """Says why the Trainer's folder may not be pushed, leaving out the files that are about to be `replaced`."""
        folder = os.fspath(self.trainer.args.output_dir)

        def stays_here(path: str) -> bool:
            name = os.path.relpath(path, folder)
            return name.startswith(NOT_PUSHED) or name in replaced

        checked = self._logbook.preview(folder, self.trainer.state.global_step, stays_here)
        unread = next((f"{complaint(gap)}." for gap in checked.gaps if gap.blocking), None)
        return outcome_of(f"{printable(folder)} holds a bad model", self.faults_in(checked)).problem or unread


def _in_the_trainer(name: str) -> Any:
    """Gives a variable of the Trainer's method that has called back, since a callback is not passed it."""
    frame = inspect.currentframe()
    while frame:
        if isinstance(frame.f_locals.get("self"), Trainer) and name in frame.f_locals:
            return frame.f_locals[name]
        frame = frame.f_back
    raise TensorcheckError("this callback needs transformers' Trainer; other loops can use tensorcheck.Supervisor")


def _is_an_integration(callback: object) -> bool:
    return any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__)


def _saves_in(folder: str) -> dict[int, str]:
    """Gives the Trainer's saves by their steps, the newest first."""
    steps = {str(save): save.name.removeprefix("checkpoint-") for save in Path(folder).glob("checkpoint-*/")}
    return dict(sorted(((int(step), save) for save, step in steps.items() if step.isdecimal()), reverse=True))


def _log_in(save: str) -> list[object] | None:
    """Gives the log of a save, or None if it was not finished."""
    try:
        return list(json.loads(Path(save, TRAINER_STATE).read_bytes())["log_history"])
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None


def _finished_save(folder: str, resumed: Any) -> str | None:
    """Gives the save to take in place of the folder's newest, if that is to be resumed and was not finished."""
    newest, *older = [*_saves_in(folder).values()] or [""]
    if not newest or (resumed is not True and identity(os.fspath(resumed)) != identity(newest)):
        return None
    if _log_in(newest) is not None:
        return None
    finished = next((save for save in older if _log_in(save) is not None), None)
    if finished:
        logger.warning("tensorcheck: %s was not finished; resuming from %s", printable(newest), printable(finished))
    return finished


def _earlier_saves(resumed: str, state: Any) -> dict[int, str]:
    """Finds the saves beside a resumed one that lead up to it, which is so if their logs begin its own."""
    earlier: dict[int, str] = {}
    for step, save in _saves_in(os.path.dirname(resumed)).items():
        log = _log_in(save) if step < state.global_step and len(earlier) < EARLIER_SAVES else None
        if log is not None and log == state.log_history[: len(log)]:
            earlier[step] = save
    return earlier
