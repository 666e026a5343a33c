"""Tells when a save of a live run is finished, with no word from the program that writes it."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from tensorcheck.checkpoints.documents.files import ConfigFiles
from tensorcheck.checkpoints.load import load
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.timeline.saves import SaveFiles
from tensorcheck.formats.limits import MAX_LOG_BYTES
from tensorcheck.formats.trainer_state import parse_trainer_state
from tensorcheck.records.documents import TRAINER_STATE
from tensorcheck.rules.resuming import lacking

# The seconds for which a save must not have changed:
SETTLED = 1.0  # if it looks whole
OVERTAKEN = 10.0  # if it does not, but the run has gone on to a later save; or if nothing shows what whole is
ABANDONED = 600.0  # otherwise, since gathering an optimizer's state from many ranks takes minutes
STALLED = 30.0  # after which the user is told of such a save

Stamps = Mapping[str, tuple[int, int, int]]  # each file's inode, size and time of change


def stamps_of(save: SaveFiles, of_every_file: bool = True) -> Stamps:
    """Stamps the files that load, and unless told otherwise all in its folder, as a draft may have any name."""
    archives = filter(None, (part.group.location.archive for part in save.parts))
    loaded = (file for part in save.parts for file in (*part.group.files, part.group.keras_index))
    files = (file for file in loaded if file and file.is_local)
    paths = [*(file.path for file in (*archives, *files)), *save.documents]
    if of_every_file and save.folder and save.place:
        paths += (os.path.join(folder, name) for folder, _, names in os.walk(save.folder) for name in names)
    stamps = {}
    for path in paths:
        with suppress(OSError):  # it has just been deleted
            status = os.stat(path)
            stamps[path] = status.st_ino, status.st_size, status.st_mtime_ns
    return stamps


def has_shrunk(now: Stamps, before: Stamps) -> bool:
    """Whether files have gone and nothing else has happened, as when a save is being deleted."""
    return now.items() < before.items()


@dataclass
class _Arrival:
    stamps: Stamps
    since: float
    is_going: bool = False  # its last change was a deletion
    looks_whole: bool | None = None  # until it has been looked at
    has_stalled: bool = False


class Arrivals:
    """Remembers the saves that have not been judged yet, and since when each has been as it is."""

    def __init__(self) -> None:
        self.waiting: dict[str, _Arrival] = {}

    def finished(
        self, new: Sequence[SaveFiles], saves: Sequence[SaveFiles], latest: SaveFiles | None
    ) -> list[SaveFiles]:
        """Gives the `new` ones of the `saves` that are ready. `latest` is the last that passed, and may be gone."""
        now, before, self.waiting = time.monotonic(), self.waiting, {}
        for save in new:
            stamps, known = stamps_of(save), before.get(save.path)
            if not known or known.stamps != stamps:
                known = _Arrival(stamps, now, bool(known and has_shrunk(stamps, known.stamps)))
            self.waiting[save.path] = known
        numbered = [save for save in saves if save.place]
        earlier = {later.path: save for save, later in pairwise(numbered)}
        for save in new:
            arrival = self.waiting[save.path]
            if arrival.looks_whole is None and now - arrival.since >= SETTLED:
                arrival.looks_whole = _looks_whole(save, latest or earlier.get(save.path))
        return [save for save in new if now - self.waiting[save.path].since >= self.patience(save, numbered, latest)]

    def patience(self, save: SaveFiles, numbered: Sequence[SaveFiles], latest: SaveFiles | None) -> float:
        """Gives the seconds for which a save must stay as it is before it is judged."""
        arrival = self.waiting[save.path]
        if arrival.looks_whole is None or arrival.is_going:
            return ABANDONED
        if arrival.looks_whole:
            is_surely_whole = latest or len(numbered) > 1 or not save.folder or TRAINER_STATE in save.state
            return SETTLED if is_surely_whole else OVERTAKEN
        place = save.place
        later = (other for other in numbered if place and other.place and other.place.position > place.position)
        is_overtaken = any(other.path not in self.waiting or self.waiting[other.path].looks_whole for other in later)
        return OVERTAKEN if is_overtaken or _is_closed(save) else ABANDONED

    def newly_stalled(self, paths: Sequence[str]) -> list[str]:
        """Gives those of the saves that look unfinished and have stopped changing, each once for each stop."""
        now, stalled = time.monotonic(), []
        for path in paths:
            arrival = self.waiting[path]
            if not (arrival.has_stalled or arrival.is_going) and now - arrival.since >= STALLED:
                arrival.has_stalled = True
                stalled.append(path)
        return stalled

    def is_unchanged(self, save: SaveFiles) -> bool:
        return stamps_of(save) == self.waiting[save.path].stamps

    def distrust(self, save: SaveFiles) -> bool:
        """Makes a save wait longer if only its looks let it through, since a writer may fill its files later."""
        arrival = self.waiting[save.path]
        looked_whole, arrival.looks_whole = arrival.looks_whole, False
        return bool(looked_whole)


def _looks_whole(save: SaveFiles, model: SaveFiles | None) -> bool:
    """Whether its names and headers say that it is finished, so that a save in progress costs no scan."""
    if save.is_temporary or not any(part.is_model for part in save.parts):
        return False
    if (save.is_a_trainers or TRAINER_STATE in save.state) and not _is_closed(save):
        return False
    if model and save.place and (lacking(save.state, model.state) or _models(save) < _models(model)):
        return False
    return all(checkpoint.is_sound for checkpoint in load((part.group for part in save.parts), Selection()))


def _models(save: SaveFiles) -> int:
    return sum(part.is_model for part in save.parts)


def _is_closed(save: SaveFiles) -> bool:
    return bool(save.folder and ConfigFiles(save.location).read(TRAINER_STATE, parse_trainer_state, MAX_LOG_BYTES))
