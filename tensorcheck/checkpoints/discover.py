"""From the paths that a user names to checkpoints, one folder at a time, so that a store may be of any size."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from tensorcheck.checkpoints.group import FileGroup, Role, gather
from tensorcheck.checkpoints.names.saves import SAVE_FOLDER, USUAL_STEM
from tensorcheck.checkpoints.names.shards import stem_of
from tensorcheck.checkpoints.survey import Holdings, is_of_safetensors, survey
from tensorcheck.checkpoints.walk import ABSENCE_MARKERS
from tensorcheck.records import NotChecked
from tensorcheck.storage.base import Storage
from tensorcheck.storage.locate import locate


def discover(paths: Iterable[str], gaps: list[NotChecked]) -> Iterator[FileGroup]:
    """Each path is a file, an index, a folder to search, or a URL of one. What is left out is added to `gaps`."""
    places = list(map(locate, paths))
    by_storage: dict[Storage, list[str]] = defaultdict(list)
    for storage, path in places:
        by_storage[storage].append(path)
    searches = {storage: _Search(storage, named) for storage, named in by_storage.items()}
    for storage, path in places:
        yield from searches[storage].at(path, gaps)


def discover_weights(
    paths: Iterable[str], gaps: list[NotChecked], with_training_state: bool = False
) -> list[FileGroup]:
    """As `discover`, but without the copies, data and training state that lie beside weights in other formats."""
    wanted = (Role.WEIGHTS, Role.STATE) if with_training_state else (Role.WEIGHTS,)
    groups = []
    for group in discover(paths, gaps):
        if group.role in wanted:
            groups.append(group)
        else:
            gaps.append(NotChecked(path=group.path, reason="not the model's own weights", blocking=False))
    return groups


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
        self.named = {(self.real(folder), name) for folder, name in map(os.path.split, self.files) if self.tops}
        self.gathered = gather(storage, "", list(self.files), self.taken, self.spell)

    def at(self, path: str, gaps: list[NotChecked]) -> Iterator[FileGroup]:
        if path in self.tops:
            for item in survey(self.storage, path, self.seen, self.is_met_elsewhere):
                if isinstance(item, NotChecked):
                    gaps.append(item)
                else:
                    yield from self.in_folder(item) if isinstance(item, Holdings) else [item]
        elif self.files.pop(self.spell(path), False) and (group := next(self.gathered)):
            yield group

    def in_folder(self, folder: Holdings) -> Iterator[FileGroup]:
        """A checkpoint goes by its folder's name if it is the only one in safetensors there, and has a usual name."""
        found = filter(None, gather(self.storage, folder.path, folder.safetensors, self.taken, str))
        first = list(islice(found, 2))
        if len(first) == 1 and USUAL_STEM.fullmatch(stem_of(os.path.basename(first[0].path))):
            first = [replace(first[0], path=os.path.dirname(first[0].path) or os.curdir)]
        yield from first
        yield from found
        self.taken.difference_update(os.path.join(folder.path, name) for name in folder.safetensors)
        for name, role in folder.others.items():
            path = os.path.join(folder.path, name)
            if path not in self.taken and not (self.named and (self.real(folder.path), name) in self.named):
                yield FileGroup(self.storage, path, (path,), role=role)

    def is_met_elsewhere(self, name: str, target: str | None) -> bool:
        """A folder is judged by its name and its place, so `best` gives way to the `checkpoint-200` behind it."""
        return target is not None and not SAVE_FOLDER.fullmatch(name) and self.is_searched(target)

    def is_found_by_a_search(self, path: str) -> bool:
        folder, name = os.path.split(path)
        is_of_a_search = bool(self.tops) and is_of_safetensors(name) and self.is_searched(self.real(folder))
        return is_of_a_search and self.storage.exists(path)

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
