"""Follows a run that is going on, and reads each of its saves once."""

import os
from collections.abc import Iterator, Sequence

from tensorcheck.commands.scan.scanner import Scanner
from tensorcheck.commands.timeline.arrivals import Arrivals, Stamps, has_shrunk, stamps_of_what_loads
from tensorcheck.commands.timeline.judge import Judge
from tensorcheck.commands.timeline.losses import LossFinder
from tensorcheck.commands.timeline.order import in_order
from tensorcheck.commands.timeline.reading import Reading
from tensorcheck.commands.timeline.saves import SaveFiles, find_saves
from tensorcheck.errors import TensorcheckError
from tensorcheck.records import NotChecked
from tensorcheck.records.comparisons import Step, TimelineReport
from tensorcheck.rules.catalog import POLICY_RULES
from tensorcheck.rules.policy import Policy
from tensorcheck.storage.urls import is_url


class Follower:
    """A save that has been deleted stays in its reports, but is never the last good one. A changed file is a new save.

    After an update, `news` are the saves that it read, and `waiting` the paths of those that may be in progress.
    """

    def __init__(self, run: str, policy: Policy, loss: str | None = None, skip_files: Sequence[str] = ()) -> None:
        if is_url(run):
            raise TensorcheckError("only a run in a local folder can be followed")
        if os.path.isfile(run):
            raise TensorcheckError(f"{run} is a file; name the folder that holds a run's checkpoints")
        self.run, self.arrivals = run, Arrivals()
        self.judge = Judge(run, policy, LossFinder(run, loss, policy.everywhere, skip_files))
        self.seen: dict[str, tuple[Stamps, Reading]] = {}  # the latest at each path
        self.news: tuple[Step, ...] = ()
        self.waiting: tuple[str, ...] = ()
        self.stalled: list[str] = []  # of those, the ones that have just been found to make no progress

    def update(self, scanner: Scanner) -> TimelineReport:
        """Judges the saves that are new and finished."""
        gaps: list[NotChecked] = []
        earlier = [part.name for reading in self.judge.readings for part in reading.save.parts]
        found = find_saves(self.run, gaps, earlier) if os.path.isdir(self.run) else []
        saves = [save for save in found if _is_a_save(save)]
        stamps = {save.path: stamps_of_what_loads(save) for save in saves}
        new = list(self.take_stock(saves, stamps))
        ready = self.arrivals.finished(new, saves, self.latest_whole())
        readings = [reading for reading in self.judge.read(ready, scanner) if self.is_final(reading)]
        self.add(readings, stamps)
        done = {reading.save.path for reading in readings}
        self.waiting = tuple(save.path for save in new if save.path not in done)
        self.stalled = self.arrivals.newly_stalled(self.waiting)
        report = self.judge.report(scanner, self.lasting(gaps))
        entries = zip(self.judge.history.entries, report.steps, strict=True)
        self.news = tuple(step for entry, step in entries if entry.placed.reading in readings)
        return report

    def take_stock(self, saves: Sequence[SaveFiles], stamps: dict[str, Stamps]) -> Iterator[SaveFiles]:
        """Notes what has gone, and gives the saves that are new."""
        for path, (before, reading) in self.seen.items():
            if stamps.get(path) != before:
                self.judge.gone.add(reading)
        for save in saves:
            if save.path not in self.seen:
                yield save
                continue
            now, (before, reading) = stamps[save.path], self.seen[save.path]
            if now == before:
                self.judge.gone.discard(reading)  # a listing may fail once
            elif not has_shrunk(now, before):
                yield save

    def is_final(self, reading: Reading) -> bool:
        """A save that changed as it was read is read again. So is a damaged one, once it has had more time."""
        is_damaged = any(f.severity == "error" and POLICY_RULES[f.rule].is_damage for f in reading.findings)
        return self.arrivals.is_unchanged(reading.save) and not (is_damaged and self.arrivals.distrust(reading.save))

    def add(self, readings: Sequence[Reading], stamps: dict[str, Stamps]) -> None:
        """Forgets the saves that these replace: those from before the run went back, and those that were unfinished."""
        if not readings:
            return
        judge, saves = self.judge, in_order([*self.judge.readings, *readings])
        first = min((save.key for save in saves if save.key and save.reading in readings), default=None)
        undone = {save.reading for save in saves if first and (not save.key or save.key >= first)} & judge.gone
        undone |= {self.seen[r.save.path][1] for r in readings if self.has_grown(r.save.path, stamps[r.save.path])}
        judge.readings = [reading for reading in (*judge.readings, *readings) if reading not in undone]
        judge.gone -= undone
        self.seen = {path: pair for path, pair in self.seen.items() if pair[1] not in undone}
        self.seen |= {reading.save.path: (stamps[reading.save.path], reading) for reading in readings}

    def has_grown(self, path: str, now: Stamps) -> bool:
        return path in self.seen and has_shrunk(self.seen[path][0], now)

    def latest_whole(self) -> SaveFiles | None:
        readings = (entry.placed.reading for entry in reversed(self.judge.history.entries))
        return next((reading.save for reading in readings if reading.is_clean and reading.save.place), None)

    def lasting(self, gaps: Sequence[NotChecked]) -> list[NotChecked]:
        """A folder that is still empty, or that rotation removed during the search, is no fault."""
        kept = (gap for gap in gaps if gap.path != self.run and os.path.lexists(gap.path or ""))
        return [gap for gap in kept if not (gap.path or "").startswith(self.waiting)]


def _is_a_save(save: SaveFiles) -> bool:
    """While a file has a temporary name, the search gives the run's own folder as a checkpoint without files."""
    return bool(save.place) or any(part.group.files for part in save.parts)
