"""Decides when a run must stop, and which saves may be deleted, whichever library drives it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

from click import unstyle

from tensorcheck.api.guard import Guard
from tensorcheck.callbacks import ranks
from tensorcheck.callbacks.options import Settings
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.commands.timeline.logbook import Logbook
from tensorcheck.errors import RunStoppedError
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.run import reading
from tensorcheck.records import Finding
from tensorcheck.records.documents import Logged
from tensorcheck.reports.findings import complaint, finding_lines, place_of
from tensorcheck.reports.timeline import save_line
from tensorcheck.words import listed, printable

SCALED_PATIENCE = 25  # steps, in which a scaler that halves its scale at each gets from 65,536 to far below 1

logger = logging.getLogger("tensorcheck")


class Stop(NamedTuple):
    """What a rank that reads saves tells the others."""

    problem: str
    last_good: str | None


class Supervisor:
    """Follows one run. All ranks call each `check_` together, and all raise RunStoppedError if any has a reason to.

    `reads_saves` is true on the ranks that write them, and `device` is where this rank's collectives run.
    """

    def __init__(self, settings: Settings, model: Any, device: Any, reads_saves: bool, scales_loss: bool) -> None:
        self.settings, self.device = settings, device
        self.logbook = Logbook(settings.policy, self.scanning) if reads_saves else None
        self.guard = Guard.gradients(model, threads=settings.threads) if settings.gradients else None
        self.patience = settings.patience or (SCALED_PATIENCE if scales_loss else 1)
        self.bad_steps = 0  # in a row

    def log(self, entry: Logged) -> None:
        if self.logbook:
            self.logbook.log(entry)

    def check_save(self, path: str, step: int, is_resumed: bool = False) -> None:
        """`is_resumed` says that the run has begun with it."""
        ranks.gather(None)  # each rank may have a file of its own to finish
        self.agree(step, lambda logbook: _problem_of_save(logbook, path, step, is_resumed))

    def check_losses(self, step: int) -> None:
        self.agree(step, lambda logbook: _told("the loss has diverged", logbook.divergence(step)))

    def check_gradients(self, step: int) -> None:
        if not self.guard:
            return
        result = self.guard.check()
        self.bad_steps = self.bad_steps + 1 if ranks.on_any(not result.finite, self.device) else 0
        if self.bad_steps >= self.patience:
            names = list(dict.fromkeys(name for some in ranks.gather(result.bad) for name in some))
            since = f", as they have for {self.bad_steps} steps" if self.bad_steps > 1 else ""
            self.agree(step, lambda _: f"the gradients of {printable(listed(names))} hold NaN or Inf{since}.")

    def agree(self, step: int, find_problem: Callable[[Logbook], str | None]) -> None:
        """A rank whose check breaks down still answers, so that the others do not wait for ever."""
        stop = None
        try:
            if self.logbook and (problem := find_problem(self.logbook)):
                stop = Stop(problem, self.logbook.last_good())
        except Exception as error:
            ranks.gather(Stop(f"a check broke down on another rank: {error}.", None))
            raise
        if stop := next(filter(None, ranks.gather(stop)), None):
            advice = f"Resume from {printable(stop.last_good)}" if stop.last_good else "No save is known to be good."
            message = f"tensorcheck stopped the run at step {step:,}: {stop.problem}\n{advice}"
            raise RunStoppedError(message, stop.last_good)

    @contextmanager
    def scanning(self, path: str) -> Iterator[Scanner]:
        with reading([path], "cpu", self.settings.threads, None) as reader:
            yield Scanner(reader, Cache(None), deepcopy(self.settings.selection), self.settings.policy)


def _problem_of_save(logbook: Logbook, path: str, step: int, is_resumed: bool) -> str | None:
    """What could not be read is logged, and does not stop the run."""
    save, gaps = logbook.add(path, step, is_resumed)
    for gap in gaps:
        logger.log(logging.WARNING if gap.blocking else logging.DEBUG, "tensorcheck: not checked: %s", complaint(gap))
    if not save:
        return None
    if failures := logbook.failures(save.findings):
        return _told(f"{printable(path)} is bad", failures)
    warnings = [finding for finding in save.findings if finding.severity == "warning"]
    line = unstyle("\n".join([save_line(printable(path), save), *finding_lines(warnings, place_of)]))
    logger.log(logging.WARNING if warnings else logging.INFO, "tensorcheck: %s", line)
    return None


def _told(headline: str, findings: list[Finding]) -> str | None:
    return unstyle("\n".join([f"{headline}.", *finding_lines(findings, place_of)])) if findings else None
