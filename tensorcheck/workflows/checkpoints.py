"""From the paths that a user names to checkpoints, one folder at a time, so that a store may be of any size."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from tensorcheck.errors import TensorcheckError
from tensorcheck.formats.saves import SAVE_FOLDER, USUAL_STEM
from tensorcheck.formats.shards import stem_of
from tensorcheck.records import NotChecked
from tensorcheck.storage.base import Storage
from tensorcheck.storage.folders import ABSENCE_MARKERS, Folder
from tensorcheck.storage.urls import is_url, locate, public
from tensorcheck.workflows.grouping import gather
from tensorcheck.workflows.survey import Checkpoint, is_ours, survey


def discover(paths: Iterable[str], gaps: list[NotChecked]) -> Iterator[Checkpoint]:
    """Each path is a file, an index, a folder to search, or a URL of one. What is left out is added to `gaps`."""
    places = list(map(locate, paths))
    by_storage: dict[Storage, list[str]] = defaultdict(list)
    for storage, path in places:
        by_storage[storage].append(path)
    searches = {storage: _Search(storage, named) for storage, named in by_storage.items()}
    for storage, path in places:
        for item in searches[storage].at(path):
            if isinstance(item, NotChecked):
                gaps.append(item)
            else:
                yield item


def find_checkpoints(paths: Sequence[str]) -> tuple[list[Checkpoint], list[NotChecked]]:
    """All at once, for the commands that read local files alone."""
    for url in filter(is_url, paths):
        raise TensorcheckError(f"{public(url)}: only `tensorcheck scan` reads URLs; download it first")
    gaps: list[NotChecked] = []
    return list(discover(paths, gaps)), gaps


class _Search:
    """Call `at` with each of the named paths, in their order."""

    def __init__(self, storage: Storage, named: Sequence[str]) -> None:
        self.storage = storage
        self.seen: set[Hashable] = set()
        self.taken: set[str] = set()
        self.reals: dict[str, str] = {}
        self.spellings: dict[str, str] = {}
        self.tops = {path: storage.real(path) for path in named if storage.is_folder(path)}
        self.real_tops = set(self.tops.values())
        files = (path for path in named if path not in self.tops and not self.is_found_by_a_search(path))
        self.files = dict.fromkeys(map(self.spell, files), True)  # until they are reached
        self.gathered = gather(storage, "", list(self.files), self.taken, self.spell)

    def at(self, path: str) -> Iterator[Checkpoint | NotChecked]:
        if path in self.tops:
            for item in survey(self.storage, path, self.seen, self.is_met_elsewhere):
                yield from self.in_folder(item) if isinstance(item, Folder) else [item]
        elif self.files.pop(self.spell(path), False) and (checkpoint := next(self.gathered)):
            yield checkpoint

    def in_folder(self, folder: Folder) -> Iterator[Checkpoint]:
        """A checkpoint goes by its folder's name if it is the only one there, and has a usual name."""
        found = filter(None, gather(self.storage, folder.path, folder.names, self.taken, str))
        first = list(islice(found, 2))
        if len(first) == 1 and USUAL_STEM.fullmatch(stem_of(os.path.basename(first[0].path))):
            first = [replace(first[0], path=os.path.dirname(first[0].path) or os.curdir)]
        yield from first
        yield from found
        self.taken.difference_update(os.path.join(folder.path, name) for name in folder.names)

    def is_met_elsewhere(self, name: str, target: str | None) -> bool:
        """A folder is judged by its name and its place, so `best` gives way to the `checkpoint-200` behind it."""
        return target is not None and not SAVE_FOLDER.fullmatch(name) and self.is_searched(target)

    def is_found_by_a_search(self, path: str) -> bool:
        folder, name = os.path.split(path)
        return bool(self.tops) and is_ours(name) and self.is_searched(self.real(folder)) and self.storage.exists(path)

    def is_searched(self, real: str) -> bool:
        while real not in self.real_tops:
            real, name = os.path.split(real)
            if name in ("", ABSENCE_MARKERS):
                return False
        return True

    def spell(self, path: str) -> str:
        """Spells each folder as it was first met, so that one file has one path."""
        folder, name = os.path.split(path)
        first = self.spellings.setdefault(self.real(folder), folder)
        return path if first == folder else os.path.join(first, name)

    def real(self, folder: str) -> str:
        if folder not in self.reals:
            self.reals[folder] = self.storage.real(folder)
        return self.reals[folder]
