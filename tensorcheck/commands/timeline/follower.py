"""Follows a run that is going on, and reads each of its saves once."""

import os
from collections.abc import Sequence

from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.commands.timeline.arrivals import Arrivals, Stamps, has_shrunk, stamps_of
from tensorcheck.commands.timeline.judge import RunJudge
from tensorcheck.commands.timeline.order import in_order
from tensorcheck.commands.timeline.reading import SaveReading
from tensorcheck.commands.timeline.saves import SaveFiles, find_saves
from tensorcheck.errors import TensorcheckError
from tensorcheck.paths import is_url
from tensorcheck.records import NotChecked
from tensorcheck.records.comparisons import Step, TimelineReport
from tensorcheck.rules.catalog import POLICY_RULES
from tensorcheck.rules.policy import Policy


class Follower:
    """Judges saves as they come. A deleted one stays in the reports, but is never the last good. A changed one is new.

    After an update, `news` are the saves that it read, and `waiting` the paths of those that may be in progress.
    """

    def __init__(self, run: str, policy: Policy, loss: str | None = None, skip_files: Sequence[str] = ()) -> None:
        if is_url(run):
            raise TensorcheckError("only a run in a local folder can be followed")
        self.run, self.arrivals, self.judge = run, Arrivals(), RunJudge.of_a_folder(run, policy, loss, skip_files)
        self.seen: dict[str, SaveReading] = {}  # the latest at each path
        self.news: tuple[Step, ...] = ()
        self.waiting: tuple[str, ...] = ()
        self.stalled: list[str] = []  # of those, the ones that have just been found to make no progress

    def update(self, scanner: Scanner) -> TimelineReport:
        """Judges the saves that are new and finished."""
        gaps: list[NotChecked] = []
        earlier = [part.name for reading in self.judge.readings for part in reading.save.parts]
        found = find_saves(self.run, gaps, earlier) if os.path.isdir(self.run) else []
        saves = [save for save in found if _is_a_save(save)]
        stamps = {save.path: stamps_of(save, of_every_file=False) for save in saves}  # a README makes no new save
        for path, known in self.seen.items():
            known.is_gone = stamps.get(path) != known.stamps  # and it may come back, as a listing may fail once
        new = [save for save in saves if self.is_new(save.path, stamps[save.path])]
        ready = self.arrivals.finished(new, saves, self.latest_whole())
        readings = [reading for reading in self.judge.read(ready, scanner) if self.is_final(reading)]
        for reading in readings:
            reading.stamps = stamps[reading.save.path]
        self.add(readings)
        done = {reading.save.path for reading in readings}
        self.waiting = tuple(save.path for save in new if save.path not in done)
        self.stalled = self.arrivals.newly_stalled(self.waiting)
        verdicts = self.judge.verdicts()
        self.news = tuple(step for reading, step in verdicts.steps.items() if reading in readings)
        return verdicts.report(self.run, scanner, self.lasting(gaps))

    def is_new(self, path: str, now: Stamps) -> bool:
        """Whether a save has a file that has not been read. One that has only lost some is being deleted."""
        return path not in self.seen or not now.items() <= self.seen[path].stamps.items()

    def is_final(self, reading: SaveReading) -> bool:
        """Whether a reading stands. A save that changed meanwhile is read again, as is a damaged one after a wait."""
        is_damaged = any(f.severity == "error" and POLICY_RULES[f.rule].is_damage for f in reading.findings)
        return self.arrivals.is_unchanged(reading.save) and not (is_damaged and self.arrivals.distrust(reading.save))

    def add(self, readings: Sequence[SaveReading]) -> None:
        """Adds saves, and forgets those that they replace: unfinished ones, and those from before the run went back."""
        if not readings:
            return
        judge, saves = self.judge, in_order([*self.judge.readings, *readings])
        first = min((save.key for save in saves if save.key and save.reading in readings), default=None)
        later = (save.reading for save in saves if first and (not save.key or save.key >= first))
        undone = {reading for reading in later if reading.is_gone}
        for reading in readings:
            if (known := self.seen.get(reading.save.path)) and has_shrunk(known.stamps, reading.stamps):
                undone.add(known)
            self.seen[reading.save.path] = reading
        judge.readings = [reading for reading in (*judge.readings, *readings) if reading not in undone]
        self.seen = {path: reading for path, reading in self.seen.items() if reading not in undone}

    def latest_whole(self) -> SaveFiles | None:
        readings = (entry.placed.reading for entry in reversed(self.judge.history.entries))
        return next((reading.save for reading in readings if reading.is_clean and reading.save.place), None)

    def lasting(self, gaps: Sequence[NotChecked]) -> list[NotChecked]:
        """Drops the gaps of a folder that is still empty, is being written, or was removed during the search."""
        kept = (gap for gap in gaps if gap.path != self.run and os.path.lexists(gap.path or ""))
        return [gap for gap in kept if not (gap.path or "").startswith(self.waiting)]


def _is_a_save(save: SaveFiles) -> bool:
    """Rejects the run's own folder, which the search gives without files while one has a temporary name."""
    return bool(save.place) or any(part.group.files for part in save.parts)
