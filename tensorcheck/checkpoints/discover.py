"""From the paths that a user names to checkpoints, one folder at a time, so that a store may be of any size."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from tensorcheck.checkpoints.group import FileGroup, Role, gather
from tensorcheck.checkpoints.holdings import is_of_safetensors
from tensorcheck.checkpoints.names.ranks import SERVED
from tensorcheck.checkpoints.names.saves import SAVE_FOLDER, USUAL_STEM
from tensorcheck.checkpoints.names.seals import subject_of
from tensorcheck.checkpoints.names.shards import is_index_name, split_of, stem_of
from tensorcheck.checkpoints.select import SKIPPED, path_matcher
from tensorcheck.checkpoints.survey import Holdings, Scope, survey
from tensorcheck.checkpoints.walk import ABSENCE_MARKERS, Folder
from tensorcheck.errors import ReadError
from tensorcheck.records import NotChecked
from tensorcheck.storage.base import Storage
from tensorcheck.storage.locate import locate

MAX_COMPARED = 100  # checkpoints of a folder, in search of the one to which its training state belongs


def discover(
    paths: Iterable[str],
    gaps: list[NotChecked],
    skip_files: Sequence[str] = (),
    see: Callable[[Storage, Folder], None] | None = None,
) -> Iterator[FileGroup]:
    """Each path is a file, an index, a folder to search, or a URL of one. What is left out is added to `gaps`.

    `see` is told of each folder that is searched.
    """
    places = [(storage, subject_of(path)) for storage, path in map(locate, paths)]
    leaves_out = path_matcher(skip_files)
    by_storage: dict[Storage, list[str]] = defaultdict(list)
    for storage, path in places:
        by_storage[storage].append(path)
    searches = {storage: _Search(Scope(storage, leaves_out, see), named) for storage, named in by_storage.items()}
    for storage, path in places:
        for group in searches[storage].at(path, gaps):
            yield from without_skipped(group, leaves_out, gaps) if skip_files else [group]


def discover_weights(paths: Iterable[str], gaps: list[NotChecked]) -> list[FileGroup]:
    """As `discover`, but without the copies, data and training state that lie beside weights in other formats."""
    groups = []
    for group in discover(paths, gaps):
        is_wanted = group.role is Role.WEIGHTS
        groups += [replace(group, state=())] if is_wanted else []
        gaps += map(not_weights, group.state if is_wanted else (group, *group.state))
    return groups


def not_weights(group: FileGroup) -> NotChecked:
    return NotChecked(path=group.path, reason="not the model's own weights", blocking=False)


def without_skipped(group: FileGroup, leaves_out: Callable[[str], bool], gaps: list[NotChecked]) -> list[FileGroup]:
    state = tuple(kept for part in group.state for kept in without_skipped(part, leaves_out, gaps))
    files = tuple(path for path in group.files if not leaves_out(path))
    skipped = [NotChecked(path=path, reason=SKIPPED, blocking=False) for path in group.files if path not in files]
    if skipped and not files and not group.findings:
        gaps += skipped
        return list(state)
    return [replace(group, files=files, state=state, not_checked=(*group.not_checked, *skipped))]


class _Search:
    """Call `at` with each of the named paths, in their order."""

    def __init__(self, scope: Scope, named: Sequence[str]) -> None:
        self.scope, self.storage, storage = scope, scope.storage, scope.storage
        self.seen: set[Hashable] = set()
        self.taken: set[str] = set()
        self.reals: dict[str, str] = {}
        self.spellings: dict[str, str] = {}
        self.tops: dict[str, str] = {}
        self.unreachable: dict[str, NotChecked] = {}  # paths that may be files or folders
        for path in named:
            try:
                if storage.is_folder(path):
                    self.tops[path] = storage.real(path)
            except ReadError as error:
                self.unreachable[path] = NotChecked(path=path, reason=str(error), blocking=True)
        named = [path for path in named if path not in self.unreachable]
        self.real_tops = set(self.tops.values())
        files = (path for path in named if path not in self.tops and not self.is_found_by_a_search(path))
        self.files = dict.fromkeys(map(self.spell, files), True)  # until they are reached
        self.named = {(self.real(folder), name) for folder, name in map(os.path.split, self.files) if self.tops}
        self.gathered = gather(storage, "", list(self.files), self.taken, self.spell)

    def at(self, path: str, gaps: list[NotChecked]) -> Iterator[FileGroup]:
        if path in self.unreachable:
            gaps.append(self.unreachable[path])
        elif path in self.tops:
            for item in survey(self.scope, path, self.seen, self.is_met_elsewhere):
                if isinstance(item, NotChecked):
                    gaps.append(item)
                else:
                    yield from self.in_folder(item, gaps) if isinstance(item, Holdings) else [item]
        elif self.files.pop(self.spell(path), False) and (group := next(self.gathered)):
            yield replace(group, was_named=True)

    def in_folder(self, folder: Holdings, gaps: list[NotChecked]) -> Iterator[FileGroup]:
        """The only weights here, or the only ones with a usual name, take the training state that lies beside them.

        They go by the folder's name if they are alone, and have a usual name.
        """
        others = list(self.others_in(folder))
        found = chain(self.safetensors_in(folder, gaps), (group for group in others if group.role is Role.WEIGHTS))
        weights = list(islice(found, MAX_COMPARED))
        rest = [group for group in others if group.role is not Role.WEIGHTS]
        usual = [group for group in weights if USUAL_STEM.fullmatch(_stem(group))]
        if len(weights) == 1 and usual and os.path.normpath(weights[0].path) != os.path.normpath(folder.path):
            weights = usual = [replace(weights[0], path=os.path.dirname(weights[0].path) or os.curdir)]
        if len(owners := usual or weights) == 1:
            state = tuple(group for group in rest if group.role is Role.STATE)
            weights = [replace(group, state=state) if group is owners[0] else group for group in weights]
            rest = [group for group in rest if group.role is not Role.STATE]
        yield from chain(weights, found, rest)
        self.taken.difference_update(os.path.join(folder.path, name) for name in (*folder.safetensors, *folder.others))

    def safetensors_in(self, folder: Holdings, gaps: list[NotChecked]) -> Iterator[FileGroup]:
        names = folder.safetensors
        if any(map(SERVED.fullmatch, names)) and not any(map(split_of, names)):
            reason = "an index that was copied beside the files of ranks, and does not describe them"
            indexes = (os.path.join(folder.path, name) for name in names if is_index_name(name))
            gaps += (NotChecked(path=path, reason=reason, blocking=False) for path in indexes)
            names = [name for name in names if not is_index_name(name)]
        for group in filter(None, gather(self.storage, folder.path, names, self.taken, str)):
            yield replace(group, was_found=True) if group.is_of_one_rank else group

    def others_in(self, folder: Holdings) -> Iterator[FileGroup]:
        names = [name for name in folder.others if not (self.named and (self.real(folder.path), name) in self.named)]
        for name, group in zip(names, gather(self.storage, folder.path, names, self.taken, str), strict=True):
            if group and group.index and folder.others[name] is Role.COPY and not group.files:
                continue  # the index of weights that were not downloaded, since they are there in another format
            if group:
                yield replace(group, role=folder.others[name], was_found=True)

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


def _stem(group: FileGroup) -> str:
    """A distributed checkpoint goes by its folder's name already."""
    return "model" if group.is_joined else stem_of(os.path.basename(group.path))
