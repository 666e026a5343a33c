"""Decides when a run must stop, and which saves may be deleted, whatever drives it."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

from click import unstyle

from tensorcheck.api import ranks
from tensorcheck.api.arguments import Globs, Path, globs, optional_path
from tensorcheck.api.guard import Guard
from tensorcheck.api.tracer import TraceResult
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands import policy_file
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.commands.timeline.logbook import CheckedSave, Logbook, folder_of, identity
from tensorcheck.errors import RunStoppedError
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.run import reading
from tensorcheck.paths import as_typed
from tensorcheck.records import Finding
from tensorcheck.records.documents import Logged
from tensorcheck.reports.findings import complaint, finding_lines
from tensorcheck.reports.timeline import save_line
from tensorcheck.rules.policy import Policy
from tensorcheck.rules.running import finding_at
from tensorcheck.words import listed, printable

logger = logging.getLogger("tensorcheck")


class SupervisorSettings(NamedTuple):
    patience: int | None
    selection: Selection
    policy: Policy
    threads: int | None


def settings_of(
    patience: int | None,
    include: Globs,
    exclude: Globs,
    skip_files: Globs,
    config: Path | None,
    strict: bool | None,
    ignore: Globs,
    threads: int | None,
) -> SupervisorSettings:
    """Refuses bad options before a run begins."""
    if patience is not None and patience < 1:
        raise ValueError(f"patience must be at least 1, not {patience!r}")
    policy = policy_file.load(optional_path(config), strict, globs(ignore))
    return SupervisorSettings(patience, Selection(include, exclude, skip_files=skip_files), policy, threads)


class Outcome(NamedTuple):
    """What a check found. A rank that reads saves tells it to the others."""

    passed: bool = True
    problem: str | None = None  # for which the run must stop
    last_good: str | None = None


class Supervisor:
    """Follows one training run, and raises RunStoppedError with the save to go back to when it goes wrong.

    The run stops once the loss or the gradients have not been finite for `patience` steps in a row. The other options
    are those of `scan`. With several ranks, all make each `check_` call together, and the first reads the saves.
    """

    def __init__(
        self,
        *,
        patience: int = 1,
        include: Globs = (),
        exclude: Globs = (),
        skip_files: Globs = (),
        config: Path | None = None,
        strict: bool | None = None,
        ignore: Globs = (),
        threads: int | None = None,
    ) -> None:
        self._begin(settings_of(patience, include, exclude, skip_files, config, strict, ignore, threads), patience)

    def _begin(self, settings: SupervisorSettings, loss_patience: int, device: Any = None) -> None:
        """`device` is where this rank's collectives run."""
        self._settings, self._device = settings, device
        self._logbook = Logbook(settings.policy, self._scanning)  # which stays empty on a rank that reads no saves
        self._loss_patience, self._gradient_patience = loss_patience, settings.patience or loss_patience
        self._bad_losses = self._bad_gradients = 0  # in a row
        self._guard: tuple[Any, Guard] | None = None  # with its model
        self._stop: RunStoppedError | None = None

    def check_loss(self, step: int, loss: Any) -> None:
        """Logs a step's loss, which is a number or a tensor of one, and stops the run if it has diverged."""
        self._log_mean(step, [loss.item() if hasattr(loss, "item") else float(loss)])
        self._check_losses(step)

    def check_gradients(self, step: int, model: Any, traced: TraceResult | None = None) -> None:
        """Stops the run if the gradients of a module, an optimizer or parameters hold NaN or Inf.

        With a tracer's result for the step, the message names the module in which that began.
        """
        if not self._guard or self._guard[0] is not model:
            self._guard = model, Guard.gradients(model, threads=self._settings.threads)
        result = self._guard[1].check()
        self._bad_gradients = self._bad_gradients + 1 if ranks.on_any(not result.finite, self._device) else 0
        if self._bad_gradients < self._gradient_patience:
            return
        names = list(dict.fromkeys(name for some in ranks.gather(result.bad) for name in some))
        since = f", as they have for {self._bad_gradients} steps" if self._bad_gradients > 1 else ""
        problem = f"the gradients of {printable(listed(names))} hold NaN or Inf{since}"
        origins = ranks.gather(None if traced is None else traced.origin or traced.skipped)
        origin = min(filter(None, origins), key=lambda origin: origin.is_inherited, default=None)
        if origin:
            rank = f" on rank {origins.index(origin)}" if len(origins) > 1 else ""
            problem += f". It began in {printable(origin.module or origin.kind)}{rank}"
        self._agree(step, lambda: _failure(problem, [finding_at(origin)] if origin else []))

    def check_save(self, step: int, path: Path) -> bool:
        """Reads a finished save, and stops the run if it is bad. Gives False if it could not be read in full."""
        ranks.gather(None)  # each rank may have a file of its own to finish
        return self._agree(step, lambda: self._outcome(self._logbook.add(as_typed(path), step)))

    def check_resumed(self, step: int, path: Path, earlier: Mapping[int, Path] | None = None) -> bool:
        """As `check_save`, for the save from which the run resumes. It is compared with the `earlier` ones, by step."""
        others = {other_step: as_typed(other) for other_step, other in (earlier or {}).items()}
        return self._agree(step, lambda: self._outcome(self._logbook.resume(as_typed(path), step, others)))

    def deletable(self, keep: int = 1) -> list[str]:
        """Gives the saves that may now be deleted, each once: all but the newest `keep` and those that may be needed.

        A save from before the run resumed is among them only if it lies beside the newest.
        """
        if keep < 1:
            raise ValueError(f"keep must be at least 1, not {keep!r}")
        saves = sorted(self._logbook.saves.values(), key=lambda known: known.step)
        if not saves or saves[-1].is_inherited:
            return []
        home = folder_of(saves[-1].reading.save.path)
        own = (known for known in saves[:-keep] if not known.is_inherited or folder_of(known.reading.save.path) == home)
        return self._release([known.reading.save.path for known in own], saves[-1].step)

    def _release(self, paths: Iterable[str], step: float) -> list[str]:
        """Gives those of some saves that the run cannot need at this step, and counts them as deleted."""
        needed = self._logbook.needed_at(step)
        released = [path for path in paths if identity(path) not in needed and not self._logbook.holds_a_save(path)]
        for path in released:
            self._logbook.forget(path)
        return released

    def _reads_saves(self) -> bool:
        return ranks.is_first()

    def _log_mean(self, step: int, losses: Iterable[float]) -> None:
        """Logs the mean of all ranks' losses since the last entry."""
        counted = [loss for some in ranks.gather(list(filter(self._counts, losses))) for loss in some]
        if counted:
            self._logbook.log(Logged(step, sum(counted) / len(counted), None, None))

    def _counts(self, loss: float) -> bool:
        """Whether a loss is logged. A scaler skips the step of one that overflowed, which is harmless for a while."""
        self._bad_losses = 0 if math.isfinite(loss) else self._bad_losses + 1
        return not 0 < self._bad_losses < self._loss_patience

    def _check_losses(self, step: int) -> None:
        self._agree(step, lambda: outcome_of("the loss has diverged", self._logbook.divergence(step)))

    def _outcome(self, checked: CheckedSave) -> Outcome:
        """Logs what was found in a save, unless the run must stop for it. What could not be read does not stop it."""
        save, path = checked.save, printable(checked.save.path)
        for gap in checked.gaps:
            level = logging.WARNING if gap.blocking else logging.DEBUG
            logger.log(level, "tensorcheck: not checked: %s", complaint(gap))
        if failures := self._logbook.failures(save):
            return outcome_of(f"{path} is bad", failures)
        warnings = [finding for finding in save.findings if finding.severity == "warning"]
        line = unstyle("\n".join([save_line(path, save), *finding_lines(warnings)]))
        logger.log(logging.WARNING if warnings else logging.INFO, "tensorcheck: %s", line)
        return Outcome(save.verdict == "pass")

    def _agree(self, step: int, check: Callable[[], Outcome]) -> bool:
        """Runs a check on the ranks that read saves. All raise if one found a problem, or give whether all passed."""
        try:
            outcome = check() if self._reads_saves() else Outcome()
            if outcome.problem:
                outcome = outcome._replace(last_good=self._logbook.last_good())
        except Exception as error:  # the others must not wait for ever
            ranks.gather(Outcome(False, f"a check broke down on another rank: {error}."))
            raise
        outcomes = ranks.gather(outcome)
        for _, problem, last_good in outcomes:
            if problem:
                self._stop = stop_error(f"tensorcheck stopped the run at step {step:,}: {problem}", last_good)
                raise self._stop
        return all(outcome.passed for outcome in outcomes)

    @contextmanager
    def _scanning(self, path: str) -> Iterator[Scanner]:
        with reading([path], "cpu", self._settings.threads, None) as reader:
            yield Scanner(reader, Cache(None), deepcopy(self._settings.selection), self._settings.policy)


def outcome_of(headline: str, failures: list[Finding]) -> Outcome:
    return _failure(headline, failures) if failures else Outcome()


def _failure(headline: str, findings: list[Finding]) -> Outcome:
    return Outcome(False, unstyle("\n".join([f"{headline}.", *finding_lines(findings)])))


def stop_error(problem: str, last_good: str | None) -> RunStoppedError:
    advice = f"Resume from {printable(last_good)}" if last_good else "No save is known to be good."
    return RunStoppedError(f"{problem}\n{advice}", last_good)
