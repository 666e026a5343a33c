"""Finds the seals and the checksums of a job as it comes to their folders, and enters them in the ledger."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.documents import FORBIDDEN
from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.ledger import Ledger, Place
from tensorcheck.checkpoints.names import seals as names
from tensorcheck.checkpoints.walk import Folder, walk
from tensorcheck.devices.runtime.threads import in_order
from tensorcheck.errors import ReadError
from tensorcheck.records import NotChecked
from tensorcheck.storage.base import ABSENT, Storage
from tensorcheck.storage.files import LOCAL


class Scout:
    """Tell it of each folder of a search, and pass it the checkpoints to `follow`."""

    def __init__(self, with_checksums: bool = False) -> None:
        self.with_checksums, self.ledger = with_checksums, Ledger()
        self.gaps: list[NotChecked] = []
        self._read: dict[Place, NotChecked | None] = {}  # seals and lists of sums, with what is wrong with each
        self._answers: dict[Place, bool] = {}  # whether a file that many may need is there
        self._listings: dict[Place, bool] = {}  # whether the folder of a named file could be listed
        self._bare: set[str] = set()  # folders with no seal in them or above them
        self._covers: list[str | None] = []  # the seal over each folder on the way down from a top

    def pass_over(self, seal: str) -> None:
        """For a local seal that is about to be replaced."""
        self._read[_place(LOCAL, seal)] = None

    def see(self, storage: Storage, folder: Folder) -> None:
        """A folder without a seal costs a look at its names."""
        del self._covers[folder.depth :]
        cover = self._covers[-1] if self._covers else None
        if cover and names.is_hidden_folder(os.path.basename(folder.path)):
            cover = None
        if not folder.depth or folder.target:
            self.ledger.tops.append((storage, os.path.join(storage.real(folder.path), "")))
            cover = self._read_above(storage, folder.path) or cover
        for name in filter(names.is_seal_name, folder.names):
            self._read_seal(storage, path := os.path.join(folder.path, name))
            cover = path if name == names.SEAL else cover
        self._covers.append(cover)
        if cover:
            self._cover(storage, cover, folder.path, folder.names)
        if self.with_checksums:
            self._read_lists(storage, folder.path, folder.names)
            self._enter_downloads(storage, folder)
        self.ledger.note_search(storage, folder.path, folder.names)

    def visit(self, groups: Iterable[FileGroup]) -> Iterator[FileGroup]:
        """Sees the folder of each group, for groups that were found by a search of which it was not told."""
        seen: set[Place] = set()
        for group in groups:
            if (place := (group.storage, group.place[0] or os.curdir)) not in seen:
                seen.add(place)
                if isinstance(folder := next(walk(*place, set())), Folder):
                    self.see(group.storage, folder)
            yield group

    def follow(self, checkpoints: Iterable[Checkpoint], requests: int) -> Iterator[Checkpoint]:
        """Looks beside the files that were named. `requests` says for how many checkpoints at once."""
        with closing(in_order(self._seals_beside, checkpoints, requests, lambda one: not _named(one))) as looked:
            for checkpoint, seals in looked:
                if checkpoint.group and checkpoint.group.was_named:
                    self._read_beside(checkpoint.group.storage, _named(checkpoint), seals)
                yield checkpoint

    def _seals_beside(self, checkpoint: Checkpoint) -> tuple[Checkpoint, list[str]]:
        if not checkpoint.group or not (paths := _named(checkpoint)):
            return checkpoint, []
        storage, shared = checkpoint.group.storage, (os.path.join(folder, names.SEAL) for folder in _by_folder(paths))
        seals = [seal for seal in shared if self._has(storage, seal)]
        return checkpoint, seals + [seal for seal in map(names.seal_of_file, paths) if self._is_there(storage, seal)]

    def _read_beside(self, storage: Storage, paths: Sequence[str], seals: Sequence[str]) -> None:
        for seal in seals:
            self._read_seal(storage, seal)
        for folder, files in _by_folder(paths).items():
            above, own = self._read_above(storage, folder), os.path.join(folder, names.SEAL)
            if cover := own if own in seals else above:
                present = (name for name in files if storage is not LOCAL or storage.exists(os.path.join(folder, name)))
                self._cover(storage, cover, folder, present)
            if self.with_checksums and not self._read_listed(storage, folder):
                for name in names.SUMS, *(f"{file}.sha256" for file in files):
                    if self._has(storage, path := os.path.join(folder, name)):
                        self._read_list(storage, path, files)

    def _read_above(self, storage: Storage, folder: str) -> str | None:
        """Reads what the folders around a local one hold, and gives the nearest seal that covers it."""
        parent, name = os.path.split(folder)
        is_a_child = name not in ("", os.curdir, os.pardir) and not os.path.islink(folder)
        if is_a_child and parent in self._bare:
            return None
        cover, is_bare = None, is_a_child
        for above in reversed(names.folders_above(folder)):
            if self._has(storage, seal := os.path.join(above, names.SEAL)):
                is_bare = False
                self._read_seal(storage, seal)
                cover = seal if names.reaches(above, folder) else cover
            if self.with_checksums and self._has(storage, sums := os.path.join(above, names.SUMS)):
                self._read_list(storage, sums, ())
        if is_bare:
            self._bare.add(parent)
        return cover

    def _read_seal(self, storage: Storage, path: str) -> None:
        from tensorcheck.checkpoints.seals import read_seal

        if (place := _place(storage, path)) in self._read:
            return
        self._read[place] = None
        try:
            self.ledger.add_seal(storage, read_seal(storage, path))
        except ReadError as error:
            self.gaps.append(gap := NotChecked(path=path, reason=str(error), blocking=True))
            self._read[place] = gap
            if os.path.basename(path) != names.SEAL:
                self.ledger.entry(storage, path.removesuffix(f".{names.SEAL}")).gap = gap

    def _cover(self, storage: Storage, seal: str, folder: str, files: Iterable[str]) -> None:
        """Notes that the seal of a folder should list these files."""
        gap = self._read[_place(storage, seal)]
        for entry in self.ledger.entries(storage, folder, filter(names.is_sealable, files)):
            entry.seal, entry.gap = entry.seal or seal, entry.gap or gap

    def _has(self, storage: Storage, path: str) -> bool:
        if (storage, path) not in self._answers:
            self._answers[storage, path] = self._is_there(storage, path)
        return self._answers[storage, path]

    def _is_there(self, storage: Storage, path: str) -> bool:
        if storage is LOCAL:
            return storage.exists(path)
        try:
            with storage.open(path):
                return True
        except ReadError as error:
            if str(error) != ABSENT and not FORBIDDEN.match(str(error)):
                self.gaps.append(NotChecked(path=path, reason=f"whether it exists: {error}", blocking=False))
            return False

    def _read_listed(self, storage: Storage, folder: str) -> bool:
        """Reads the lists of sums beside a named file, and says whether its folder could be listed."""
        if (storage, folder) not in self._listings:
            self._listings[storage, folder] = False
            with suppress(ReadError):
                self._read_lists(storage, folder, storage.listing(folder or os.curdir).files)
                self._listings[storage, folder] = True
        return self._listings[storage, folder]

    def _read_lists(self, storage: Storage, folder: str, files: Sequence[str]) -> None:
        for name in filter(names.is_list_of_sums, files):
            self._read_list(storage, os.path.join(folder, name), files)

    def _read_list(self, storage: Storage, path: str, beside: Sequence[str]) -> None:
        from tensorcheck.checkpoints.checksums import read_sums

        if (place := _place(storage, path)) not in self._read:
            self._read[place] = None
            for item in read_sums(storage, path, beside):
                if isinstance(item, NotChecked):
                    self.gaps.append(item)
                else:
                    self.ledger.entry(storage, item[0]).checksums.append(item[1])

    def _enter_downloads(self, storage: Storage, folder: Folder) -> None:
        from tensorcheck.checkpoints.checksums import downloads_in

        if found := downloads_in(storage, folder.path, folder.names):
            self.ledger.entries(storage, folder.path, found)


def _named(checkpoint: Checkpoint) -> list[str]:
    """Lists the files of a checkpoint that no search has found. A server that has sent none is asked no further."""
    if not (group := checkpoint.group) or not group.was_named or not (checkpoint.files or group.storage is LOCAL):
        return []
    paths = [*([group.index.path] if group.index else []), *group.files]
    return [path for path in paths if group.storage is LOCAL or path.count("/") > 2]  # a bare host has no neighbours


def _by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    files: dict[str, list[str]] = {}
    for folder, name in map(os.path.split, paths):
        files.setdefault(folder, []).append(name)
    return files


def _place(storage: Storage, path: str) -> Place:
    folder, name = os.path.split(path)
    return storage, os.path.join(storage.real(folder), name)
