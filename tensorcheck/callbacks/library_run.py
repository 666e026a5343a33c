"""What the callbacks add to a supervisor, for a library that uploads and deletes saves by itself."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any

from tensorcheck.api.supervisor import Supervisor, SupervisorSettings
from tensorcheck.api.tracer import Tracer
from tensorcheck.callbacks.wrappers import Method, wrapped
from tensorcheck.commands.timeline.logbook import CheckedSave, identity
from tensorcheck.records import Finding
from tensorcheck.rules.resuming import INCOMPLETE_SAVE
from tensorcheck.rules.shards import MISSING_WEIGHTS

SCALED_PATIENCE = 25  # steps, in which a scaler that halves its scale at each gets from 65,536 to far below 1


class LibraryRun(Supervisor, ABC):
    """One run of a library's trainer, on one rank. It replaces the trainer's earlier run, if there was one."""

    def __init__(self, settings: SupervisorSettings, trainer: Any, device: Any, scales_loss: bool) -> None:
        self._begin(settings, SCALED_PATIENCE if scales_loss else 1, device)
        self.trainer = trainer
        self.discarded: list[str] = []  # which the library has asked to delete
        self.wrappers, self.tracing = ExitStack(), ExitStack()
        self.tracer: Tracer | None = None
        if getattr(trainer, "_tensorcheck", None):
            trainer._tensorcheck.close()
        trainer._tensorcheck = self

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves the run out of a copy of the trainer, such as the one in a data loader's worker."""
        return type(None), ()

    def wrap(self, owner: Any, name: str, wrapper: Method) -> None:
        self.wrappers.enter_context(wrapped(owner, name, wrapper))

    def close(self) -> None:
        """Gives the trainer its own methods back."""
        self.wrappers.close()
        self.tracing.close()
        vars(self.trainer).pop("_tensorcheck", None)

    def trace(self, model: Any) -> None:
        self.tracer = self.tracing.enter_context(Tracer(model, threads=self._settings.threads))

    def check_step(self, step: int, model: Any) -> None:
        """Checks the gradients. The tracer only says where bad ones began, so what it cannot see stops no run."""
        self.check_gradients(step, model, self.tracer._take() if self.tracer else None)

    @abstractmethod
    def delete(self, path: str) -> None:
        """Deletes a save as the library would."""

    def discard(self, path: str) -> None:
        """Puts off the deletion of a save until the run cannot need it."""
        if self._reads_saves():
            self.cancel_deletion(path)
            self.discarded.append(path)

    def cancel_deletion(self, path: str) -> None:
        self.discarded = [other for other in self.discarded if identity(other) != identity(path)]

    def delete_discarded(self, step: float) -> None:
        for path in self._release(self.discarded, step) if self.discarded else ():
            self.cancel_deletion(path)
            self.delete(path)

    def faults_in(self, checked: CheckedSave) -> list[Finding]:
        """Gives what fails in the files that are there, for something that need not be a whole save."""
        of_absence = INCOMPLETE_SAVE.name, MISSING_WEIGHTS.name
        failures = self._logbook.failures(checked.save)
        return [finding for finding in failures if finding.rule not in of_absence or finding.path != checked.save.path]

    def may_upload(self, checked: CheckedSave) -> bool:
        """Whether files that are no save of the run have been read in full, and are sound."""
        return not self.faults_in(checked) and not any(gap.blocking for gap in checked.gaps)
