"""Finds the logs that lie with a run's saves, and reads each again only if it has grown."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import lru_cache

from tensorcheck.checkpoints.walk import Folder, walk
from tensorcheck.errors import AbsentError, ReadError, TargetIsReadError
from tensorcheck.formats import logs
from tensorcheck.formats.logs import LossLog, Wants
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.tensorboard import read_events
from tensorcheck.paths import join
from tensorcheck.records.documents import TRAINER_STATE
from tensorcheck.storage.files import peek_at
from tensorcheck.storage.location import Location

Read = Callable[[FilePart, Wants], LossLog]
READERS: dict[str, Read] = {  # by a pattern for the file's name
    r".*tfevents\..*(?<!profile-empty)": read_events,
    r".*\.[ct]sv": logs.read_csv,
    r".*\.(jsonl|ndjson|log)": logs.read_json_lines,
    r".*(log|loss|metric|scalar|history|stats).*\.(json|txt)": logs.read_json_lines,
}
FOLDER_OF_SAVES = re.compile(r"(?i)checkpoints?|ckpts?|weights|saves")  # whose logs lie beside it


class LogFiles:
    def __init__(self, top: Location, wants: Wants, leaves_out: Callable[[str], object], with_state: bool) -> None:
        """`with_state`, the last `trainer_state.json` is a log like the others."""
        self.top, self.wants, self.leaves_out, self.with_state = top, lru_cache(4096)(wants), leaves_out, with_state
        self.known: dict[Location, tuple[int, LossLog]] = {}  # each with the size of its file

    def read(self) -> dict[Location, LossLog]:
        """Gives them in the order in which they were begun, as far as that can be told."""
        files = list(self._files())
        readers = {file: read for file in files if (read := _reader_of(file.name))}
        if self.with_state:
            readers |= [(file, logs.read_trainer_state) for file in files if file.name == TRAINER_STATE][-1:]
        found = {file: self._read(file, read) for file, read in readers.items() if not self.leaves_out(file.path)}
        return dict(sorted(found.items(), key=lambda item: item[1].started))

    def _files(self) -> Iterator[Location]:
        """Gives the files that may be logs. The search for saves has reported what cannot be listed."""
        if FOLDER_OF_SAVES.fullmatch(self.top.own_name):
            parent = self.top.at(join(self.top.path, "..")).real() if self.top.is_local else self.top.parent
            with suppress(ReadError):
                yield from parent.children(sorted(parent.listing().files))
        for folder in walk(self.top, set()):
            if isinstance(folder, Folder):
                yield from folder.location.children(folder.names)

    def _read(self, location: Location, read: Read) -> LossLog:
        size = None
        try:
            with location.open() as file:
                size = file.size
                if location not in self.known or self.known[location][0] != size:
                    self.known[location] = size, read(FilePart.whole(file), self.wants)
        except TargetIsReadError:
            with closing(peek_at(location.path)) as target:
                if read(FilePart.whole(target), self.wants).series:
                    raise
            return LossLog()  # an earlier report, which this job is about to write again
        except AbsentError:
            return LossLog()
        except ReadError as error:
            has_only_grown = location in self.known and self.known[location][0] == size  # as a live run's does
            if not has_only_grown:
                return LossLog(damage=str(error))
        return self.known[location][1]


def _reader_of(name: str) -> Read | None:
    if name.startswith("."):
        return None
    return next((read for pattern, read in READERS.items() if re.fullmatch(pattern, name, re.IGNORECASE)), None)
