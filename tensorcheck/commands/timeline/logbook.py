"""The saves of a run that says itself what it has written, as one with a supervisor does."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from statistics import fmean
from typing import NamedTuple

from tensorcheck import system
from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.commands.timeline import timeline
from tensorcheck.commands.timeline.arrivals import stamps_of
from tensorcheck.commands.timeline.judge import RunJudge
from tensorcheck.commands.timeline.reading import SaveReading
from tensorcheck.commands.timeline.saves import SaveFiles, save_at
from tensorcheck.errors import ReadError, TensorcheckError
from tensorcheck.formats.trainer_state import Recorded
from tensorcheck.paths import is_url, join
from tensorcheck.records import Finding, NotChecked
from tensorcheck.records.comparisons import Step
from tensorcheck.records.documents import Logged
from tensorcheck.rules.losses import SpikeFinder
from tensorcheck.rules.policy import Policy
from tensorcheck.rules.resuming import INCOMPLETE_SAVE
from tensorcheck.storage.location import locate


class KnownSave(NamedTuple):
    """A save that has been read, and has not been deleted or replaced."""

    step: int
    reading: SaveReading
    is_inherited: bool  # from before the run resumed


class CheckedSave(NamedTuple):
    save: Step
    gaps: Sequence[NotChecked]


def identity(path: str) -> str:
    """Gives one spelling for all the paths of a save."""
    return path.rstrip("/") if is_url(path) else system.real_path(path)


def folder_of(path: str) -> str:
    return os.path.dirname(identity(path))


class Logbook:
    """Judges each save beside the run's earlier ones. Other saves in the same folder have no part in it.

    `scanning` gives a scanner for a path.
    """

    def __init__(self, policy: Policy, scanning: Callable[[str], AbstractContextManager[Scanner]]) -> None:
        self.policy, self.scanning, self.judge = policy, scanning, RunJudge(policy)
        self.saves: dict[str, KnownSave] = {}  # by their identities, in the order in which they were added
        self.origin: tuple[str, int] | None = None  # the path and the step from which the run resumed

    def log(self, entry: Logged) -> None:
        self.judge.curve.add(entry)

    def add(self, path: str, step: int, is_inherited: bool = False) -> CheckedSave:
        """Reads a finished save, unless it is unchanged since it was added, and judges it."""
        self._drop([reading for reading in self.judge.readings if _step_of(reading) > step])  # the run went back
        gaps: list[NotChecked] = []
        save, known = save_at(path, step, gaps), self.saves.get(identity(path))
        stamps = stamps_of(save)
        if known and known.step == step:
            if stamps and stamps == known.reading.stamps and all(gap in known.reading.gaps for gap in gaps):
                return self._checked(known.reading)
            self._drop([known.reading])
        self.forget(path)
        if not save.parts or not _exists(path):
            absence = NotChecked(path=path, reason="no weights were found there", blocking=True)
            return _without_weights(path, step, [gap for gap in gaps if gap.blocking] or [absence])
        with self.scanning(path) as scanner:
            reading = self._read(save, step, gaps, scanner)
        if slip := next((gap for gap in scanner.selection.gaps() if gap.blocking), None):
            raise ValueError(slip.reason.replace("--", "", 1))
        reading.stamps = stamps
        self.judge.readings.append(reading)
        self.saves[identity(path)] = KnownSave(step, reading, is_inherited)
        checked = self._checked(reading)
        if is_inherited or {finding.rule for finding in self.failures(checked.save)} != {INCOMPLETE_SAVE.name}:
            return checked
        self._drop(self._from_elsewhere(path))  # another run need not have saved the same files
        return self._checked(reading)

    def resume(self, path: str, step: int, earlier: Mapping[int, str]) -> CheckedSave:
        """Judges the save from which a run resumes, beside those of the `earlier` ones that pass."""
        self.origin = path, step
        for other_step, other in sorted(earlier.items()):
            if other_step <= step and identity(other) != identity(path):
                has_passed = self.add(other, other_step, is_inherited=True).save.verdict == "pass"
                if not has_passed and identity(other) in self.saves:
                    self._drop([self.saves[identity(other)].reading])
        return self.add(path, step, is_inherited=True)

    def preview(self, path: str, step: int, leaves_out: Callable[[str], bool] = lambda path: False) -> CheckedSave:
        """Judges the files at a path as if they were the save of a step, and keeps no record of them."""
        gaps: list[NotChecked] = []
        save = save_at(path, step, gaps)
        save.parts = [part for part in save.parts if not leaves_out(part.group.first.path)]
        gaps = [gap for gap in gaps if not (gap.path and leaves_out(gap.path))]
        if not save.parts:
            return _without_weights(path, step, gaps)
        with self.scanning(path) as scanner:
            reading = self._read(save, step, gaps, scanner)
        self.judge.readings.append(reading)
        try:
            return self._checked(reading)
        finally:
            self._drop([reading])

    def forget(self, path: str) -> None:
        """Notes that a save has been deleted or replaced. Later ones are still compared with it."""
        if identity(path) in self.saves:
            self.saves.pop(identity(path)).reading.is_gone = True

    def move(self, path: str, new_path: str) -> None:
        self.forget(new_path)
        known = self.saves[identity(new_path)] = self.saves.pop(identity(path))
        known.reading.save.location = locate(new_path)

    def holds_a_save(self, path: str) -> bool:
        """Whether it is a folder with another of the run's saves inside, which would be deleted with it."""
        return any(other.startswith(join(identity(path), "")) for other in self.saves)

    def failures(self, save: Step) -> list[Finding]:
        return list(filter(self.policy.fails_on, save.findings))

    def divergence(self, step: int) -> list[Finding]:
        """Gives the finding that would fail a save of this step for its loss, if there is one."""
        finding = self.judge.curve.judge(step, step, "")
        return list(filter(self.policy.fails_on, self.policy.judge([finding] if finding else [])[0]))

    def passed(self) -> set[str]:
        """Gives the identities of the saves that still pass."""
        steps = self.judge.verdicts().steps
        return {path for path, known in self.saves.items() if steps[known.reading].verdict == "pass"}

    def needed_at(self, step: float) -> set[str]:
        """Gives the identities of the last good save, and of each that may yet turn out to be that.

        The losses to come may condemn the save of `step`, and all since the loss or a norm began to rise.
        """
        saves, curve = self.judge.verdicts().steps.values(), self.judge.curve
        rises = [_rising_since(curve.entries, []), _rising_since(curve.means, curve.block)]
        doubts = [step, *rises, *self.judge.history.growing_since()] if step < math.inf else []
        return {identity(path) for path in (_last_good(saves, before) for before in (math.inf, *doubts)) if path}

    def last_good(self) -> str | None:
        """Gives the save to resume from. If the run has none, it looks beside the save from which it resumed."""
        path = _last_good(self.judge.verdicts().steps.values(), math.inf)
        if path or not self.origin:
            return path
        folder = folder_of(self.origin[0])
        with suppress(TensorcheckError), self.scanning(folder) as scanner:
            return _last_good(timeline(folder, scanner).steps, self.origin[1])
        return None

    def _read(self, save: SaveFiles, step: int, gaps: Iterable[NotChecked], scanner: Scanner) -> SaveReading:
        (reading,) = self.judge.read([save], scanner)
        reading.recorded = Recorded(step)
        reading.gaps += gaps
        return reading

    def _drop(self, readings: Sequence[SaveReading]) -> None:
        """Takes saves out of the run, so that no other is compared with them."""
        self.judge.readings = [reading for reading in self.judge.readings if reading not in readings]
        self.saves = {path: known for path, known in self.saves.items() if known.reading not in readings}

    def _from_elsewhere(self, path: str) -> list[SaveReading]:
        inherited = (known.reading for known in self.saves.values() if known.is_inherited)
        return [reading for reading in inherited if folder_of(reading.save.path) != folder_of(path)]

    def _checked(self, reading: SaveReading) -> CheckedSave:
        return CheckedSave(self.judge.verdicts().steps[reading], reading.gaps)


def _step_of(reading: SaveReading) -> int:
    assert reading.recorded
    return reading.recorded.step


def _without_weights(path: str, step: int, gaps: Sequence[NotChecked]) -> CheckedSave:
    return CheckedSave(Step(path=path, step=step, verdict="incomplete", l2=None, findings=()), gaps)


def _exists(path: str) -> bool:
    try:
        return locate(path).exists() or locate(path).is_folder()
    except ReadError:  # a server that does not answer has not lost it
        return True


def _last_good(saves: Iterable[Step], before: float) -> str | None:
    """Gives the latest save before a step that is safe to resume from, and still exists.

    Of the saves of one step it takes the first, since a second is `last.ckpt` and will be overwritten.
    """
    for save in sorted(saves, key=lambda save: -(save.step or 0)):
        if save.resumable and save.step is not None and save.step < before and _exists(save.path):
            return save.path
    return None


def _rising_since(losses: SpikeFinder, newest: Sequence[float]) -> float:
    """Gives the earliest step that the loss would condemn if it went on rising, or Inf if it is as usual.

    `newest` are the losses that will make the next entry.
    """
    if losses.ongoing:
        return losses.ongoing.suspect_step
    is_rising = bool(newest) and fmean(newest) > losses.usual.halfway
    for entry in reversed(losses.log):
        if entry.loss <= losses.usual.halfway:
            return entry.step if is_rising else math.inf
        is_rising = True
    return math.inf
