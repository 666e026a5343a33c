"""The saves of a run that says itself what it has written, as one with a callback does."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress

from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.commands.timeline import timeline
from tensorcheck.commands.timeline.judge import Judge
from tensorcheck.commands.timeline.reading import Reading
from tensorcheck.commands.timeline.saves import save_at
from tensorcheck.errors import TensorcheckError
from tensorcheck.records import Finding, NotChecked
from tensorcheck.records.comparisons import Step, TimelineReport
from tensorcheck.records.documents import Logged
from tensorcheck.rules.policy import Policy


class Logbook:
    """Other runs' saves in the same folder, and those left from before it resumed, have no part in it.

    `scanning` gives a scanner for a path.
    """

    def __init__(self, policy: Policy, scanning: Callable[[str], AbstractContextManager[Scanner]]) -> None:
        self.policy, self.scanning, self.judge = policy, scanning, Judge(os.curdir, policy)
        self.saves: dict[str, tuple[int, Reading]] = {}  # the step and the reading of each that still exists
        self.origin: tuple[str, int] | None = None  # the path and the step from which the run resumed

    def log(self, entry: Logged) -> None:
        self.judge.curve.add(entry)

    def add(self, path: str, step: int, is_resumed: bool) -> tuple[Step | None, list[NotChecked]]:
        """Reads a finished save, and judges it beside those before it. Gives None if nothing there can be read."""
        self.forget(path)
        self.origin = (path, step) if is_resumed else self.origin
        gaps: list[NotChecked] = []
        if not (save := save_at(path, step, gaps)).parts:
            return None, gaps
        with self.scanning(path) as scanner:
            (reading,) = self.judge.read([save], scanner)
            self.judge.readings.append(reading)
            self.saves[path] = step, reading
            report = self.judge.report(scanner, ())
        if slip := next((gap for gap in scanner.selection.gaps() if gap.blocking), None):
            raise ValueError(slip.reason.replace("--", "", 1))
        place = [entry.placed.reading for entry in self.judge.history.entries].index(reading)
        return report.steps[place], [*gaps, *reading.gaps]

    def forget(self, path: str) -> None:
        if path in self.saves:
            self.judge.gone.add(self.saves.pop(path)[1])

    def rename(self, path: str, new_path: str) -> None:
        self.forget(new_path)
        _, reading = self.saves[new_path] = self.saves.pop(path)
        reading.save.path = new_path

    def failures(self, findings: Iterable[Finding]) -> list[Finding]:
        return list(filter(self.policy.fails_on, findings))

    def divergence(self, step: int) -> list[Finding]:
        """Gives the finding that would fail a save of this step for its loss, if there is one."""
        finding = self.judge.curve.judge(step, step, "")
        return self.failures(self.policy.judge([finding] if finding else [])[0])

    def needed_at(self, step: float) -> set[str]:
        """Gives the last good save, and the last one before `step`: the losses to come may yet condemn the newest."""
        good = self.good_saves()
        return {path for path in (_last(good, math.inf), _last(good, step)) if path}

    def last_good(self) -> str | None:
        """If the run has none of its own, it looks beside the save from which it resumed."""
        if (path := _last(self.good_saves(), math.inf)) or not self.origin:
            return path
        folder = os.path.dirname(self.origin[0]) or os.curdir
        with suppress(TensorcheckError), self.scanning(folder) as scanner:
            return _last(_resumable(timeline(folder, scanner)), self.origin[1])
        return None

    def good_saves(self) -> list[Step]:
        with self.scanning(os.curdir) as scanner:
            return _resumable(self.judge.report(scanner, ()))


def _resumable(report: TimelineReport) -> list[Step]:
    return [save for save in report.steps if save.resumable and save.step is not None]


def _last(saves: list[Step], before: float) -> str | None:
    """Of the saves of one step it takes the first, since a second is `last.ckpt` and will be overwritten."""
    last = max((save for save in saves if (save.step or 0) < before), key=lambda save: save.step or 0, default=None)
    return last.path if last else None
