"""The callback for transformers' Trainer."""

import math
import os
import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from tensorcheck.callbacks import ranks
from tensorcheck.callbacks.options import Options
from tensorcheck.callbacks.supervisor import Supervisor
from tensorcheck.errors import TensorcheckError
from tensorcheck.records.documents import Logged

__all__ = ["TensorcheckCallback"]


class TensorcheckCallback(Options, TrainerCallback):  # type: ignore[misc]
    """Checks each save and the loss, and raises RunStoppedError with the save to go back to.

    It applies `save_total_limit` in the Trainer's place, since that deletes old saves before a new one is checked.
    """

    _limit: int | None = None
    _has_logged = False

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if state.is_hyper_param_search:
            raise TensorcheckError("a callback is not told where the trials of a hyperparameter search are saved")
        self._limit, args.save_total_limit = args.save_total_limit or self._limit, None
        self._supervisor = Supervisor(self._settings, model, args.device, args.should_save, args.fp16)
        for entry in state.log_history:
            self._log(entry["step"], entry)
        resumed = _save_at(args, state.global_step)
        if ranks.on_any(args.should_save and state.global_step > 0 and os.path.isdir(resumed), args.device):
            self._supervisor.check_save(resumed, state.global_step, is_resumed=True)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._has_logged:
            self._supervisor.check_losses(state.global_step)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._supervisor.check_gradients(state.global_step + 1)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_logged = control.should_log
        if control.should_save:
            self._rotate(args, state, state.global_step)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save:
            self._rotate(args, state, state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        """A script may log on one rank alone, so nothing is checked here."""
        if hasattr(self, "_supervisor"):  # `evaluate` may come before `train`
            self._log(state.global_step, logs)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._supervisor.check_save(_save_at(args, state.global_step), state.global_step)
        self._rotate(args, state, state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._supervisor.check_losses(state.global_step)
        self._rotate(args, state, math.inf)
        args.save_total_limit, self._limit = self._limit, None

    def _log(self, step: int, entry: dict[str, Any]) -> None:
        if "loss" in entry:
            figures = (entry.get(name) for name in ("grad_norm", "learning_rate"))
            self._supervisor.log(
                Logged(step, float(entry["loss"]), *(None if x is None else float(x) for x in figures))
            )

    def _rotate(self, args: Any, state: Any, step: float) -> None:
        """Deletes what the Trainer would, but for the saves that the run may need at this step."""
        if not (logbook := self._supervisor.logbook) or not self._limit:
            return
        steps = {
            str(save): save.name.removeprefix("checkpoint-") for save in Path(args.output_dir).glob("checkpoint-*")
        }
        saves = [save for save in steps if steps[save].isdecimal()]
        saves.sort(key=lambda save: (save in logbook.saves, int(steps[save])))  # this run's are the newest
        best = state.best_model_checkpoint and str(Path(state.best_model_checkpoint))
        surplus = len(saves) - self._limit if 0 < self._limit < len(saves) else 0
        for save in set([save for save in saves[:-1] if save != best][:surplus]) - logbook.needed_at(step):
            shutil.rmtree(save, ignore_errors=True)
            logbook.forget(save)


def _save_at(args: Any, step: int) -> str:
    return str(Path(args.output_dir, f"checkpoint-{step}"))
