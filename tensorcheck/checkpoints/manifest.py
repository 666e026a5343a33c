"""Gathers what seals and lists of sums say of a job's files, and hands each checkpoint its part."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cache
from typing import Any

from tensorcheck.checkpoints.checkpoint import Checkpoint, Expected
from tensorcheck.checkpoints.find import Inventory
from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.names import seals as names
from tensorcheck.checkpoints.walk import Folder, walk
from tensorcheck.devices.runtime.threads import in_order
from tensorcheck.errors import AbsentError, ForbiddenError, ReadError
from tensorcheck.formats.registry import folder_format_of, is_checkpoint_name
from tensorcheck.records import NotChecked
from tensorcheck.storage.base import Storage
from tensorcheck.storage.location import Location

MAX_REMEMBERED = 4096  # files that a checkpoint has taken, since a second index may share them


class Manifest:
    """Pass it the inventories and then the checkpoints. At the end, `take_the_rest` gives the files of no checkpoint.

    A file is known by its real folder and its name, so that a seal finds it by whatever link it is reached.
    """

    def __init__(self, with_checksums: bool = False, replaced_seal: Location | None = None) -> None:
        self.with_checksums = with_checksums
        self.gaps: list[NotChecked] = []
        self._pending: dict[Location, dict[str, Expected]] = {}
        self._taken: dict[tuple[Location, str], Expected] = {}
        self._absent: dict[Location, set[str]] = {}  # of each pending folder that was searched
        self._tops: list[Location] = []  # of searches, and of the links that they followed
        self._read: dict[Location, NotChecked | None] = {}  # seals and lists of sums, with what is wrong with each
        self._has = cache(self._ask_for)  # for a seal or a list that many files may need
        self._read_lists_once = cache(self._list_and_read)
        self._bare: set[Location] = set()  # folders with no seal in them or above them
        self._covers = defaultdict[Storage, list[Location | None]](list)  # the seal over each folder on the way down
        self._archives: list[Expected] = []  # that were named, and are hashed apart from what they hold
        if replaced_seal:
            self._read[_in_its_real_folder(replaced_seal)] = None

    def note(self, file: Location, **facts: Any) -> None:
        """Sets some fields of what is expected of a file."""
        self._update(file.parent.real(), file, **facts)

    def noting(self, inventories: Iterable[Inventory]) -> Iterator[Inventory]:
        for inventory in inventories:
            if inventory.folder:
                self.enter(inventory.folder)
            if archive := inventory.named_archive:
                self._enter_named([archive], self._seals_of([archive]))
                self._archives += filter(None, [self._take(archive, self._is_published(archive))])
            yield inventory

    def entering(self, groups: Iterable[FileGroup]) -> Iterator[FileGroup]:
        """Enters the folder of each group, for groups that were found by a search which it has not followed."""
        entered = set()
        for group in groups:
            if group.folder not in entered:
                entered.add(group.folder)
                if isinstance(folder := next(walk(group.folder, set())), Folder):
                    self.enter(folder)
            yield group

    def enter(self, folder: Folder) -> None:
        """Reads the seals and sums of a folder that a search has come to. One without any costs a look at its names."""
        location, covers = folder.location, self._covers[folder.location.storage]
        del covers[folder.depth :]
        cover = covers[-1] if covers and not names.is_hidden_folder(location.name) else None
        if not folder.depth or folder.target:
            self._tops.append(location.real())
            cover = self._read_above(location) or cover
        for name in filter(names.is_seal_name, folder.names):
            self._read_seal(location / name)
            cover = location / name if name == names.SEAL else cover
        covers.append(cover)
        if cover:
            self._cover(cover, location, folder.names)
        if self.with_checksums:
            from tensorcheck.checkpoints.checksums import downloads_in

            self._read_lists(location, folder.names)
            for name in downloads_in(location, folder.names):
                self.note(location / name)
        real = location.real() if self._pending else location  # which spares most folders a question to the disk
        if pending := self._pending.get(real):
            self._absent[real] = pending.keys() - folder.names
            pending.update({name: expected._replace(location=location / name) for name, expected in pending.items()})

    def attach(self, checkpoints: Iterable[Checkpoint], requests: int) -> Iterator[Checkpoint]:
        """Gives each with what is expected of its files. `requests` says for how many at once a server is asked."""
        with closing(in_order(self._seals_beside, checkpoints, requests, lambda one: not _named(one))) as looked:
            for checkpoint, seals in looked:
                self._enter_named(_named(checkpoint), seals)
                may_expect = self._pending or self._taken or self.with_checksums
                yield self._with_expected(checkpoint) if may_expect else checkpoint

    def take_the_rest(self, inside: Location | None = None) -> Iterator[tuple[str, list[Expected]]]:
        """Gives by their folders the files that are left below the searched folders, or `inside` one."""
        tops, elsewhere = [inside.real()] if inside else self._tops, Counter[str | None]()
        while self._archives:
            yield self._archives[0].location.path, [self._archives.pop(0)]
        for real in list(self._pending):
            is_wanted = any(top.holds(real) for top in tops) or (not inside and real in self._absent)
            if is_wanted or not inside:
                left = self._pending.pop(real).values()
                elsewhere.update(file.seal for file in left if file.sealed and not is_wanted)
                if wanted := [file for file in left if is_wanted or file.new_block_bytes]:
                    yield wanted[0].location.folder.path, wanted
        for seal, count in elsewhere.items():
            reason = f"{count:,} of the files that it lists, since they were not named"
            self.gaps.append(NotChecked(path=seal, reason=reason, blocking=False))

    def _with_expected(self, checkpoint: Checkpoint) -> Checkpoint:
        group = checkpoint.group
        assert group
        opened = (group.location.at(version.path) for file in checkpoint.files for version in file.versions)
        index = [group.location.at(group.index.path)] if group.index else []
        is_required = self.with_checksums and not self._is_vouched_for(group.location.archive)
        expected = [self._take(file, is_required) for file in dict.fromkeys(opened)]
        others = dict.fromkeys((*group.files, *index, *(group.folder / name for name in self._beside(checkpoint))))
        known = {file.location for file in expected if file}
        expected += (self._take(file, False) for file in others if file not in known)
        state = tuple(map(self._with_expected, checkpoint.state))
        return checkpoint.but(expected=tuple(filter(None, expected)), state=state)

    def _is_vouched_for(self, archive: Location | None) -> bool:
        """Whether a seal or a checksum covers an archive as a whole, and so all that it holds."""
        if not archive:
            return False
        expected = self._expected(archive.parent.real(), archive)
        return bool(expected.sealed or expected.checksums) or self._is_published(archive)

    def _is_published(self, file: Location) -> bool:
        """Whether the Hub gives a checksum of it that is to be checked."""
        if not self.with_checksums:
            return False
        from tensorcheck.checkpoints.checksums import downloads_in

        return bool(downloads_in(file.parent, [file.name]))

    def _beside(self, checkpoint: Checkpoint) -> list[str]:
        """Names the files in a checkpoint's folder that no other can want. ONNX may keep values under any name."""
        group = checkpoint.group
        assert group
        real = group.folder.real()
        pending = self._pending.get(real, {})
        if real not in self._absent:
            patterns = saves.DESCRIBED_BY_CONFIG, saves.DESCRIBED_AS_AN_ADAPTER
            is_described = any(pattern.fullmatch(group.stem) for pattern in patterns)
            return list(filter(names.is_document, pending)) if checkpoint.is_whole and is_described else []
        absent = self._absent[real]
        has_onnx = any(name.lower().endswith(".onnx") for name in pending.keys() - absent)

        def is_of_none(name: str) -> bool:
            return not (has_onnx or is_checkpoint_name(name) or folder_format_of(name))

        return [name for name in pending if name in absent or names.is_document(name) or is_of_none(name)]

    def _take(self, file: Location, is_required: bool) -> Expected | None:
        real = file.parent.real()
        pending = self._pending.get(real, {})
        if file.name in pending:
            self._taken[real, file.name] = pending.pop(file.name)
            if len(self._taken) > MAX_REMEMBERED:
                del self._taken[next(iter(self._taken))]
            if not pending:
                del self._pending[real]
                self._absent.pop(real, None)
        expected = self._taken.get((real, file.name))
        return expected._replace(location=file) if expected else Expected(file) if is_required else None

    def _expected(self, real: Location, file: Location) -> Expected:
        return self._taken.get((real, file.name)) or self._pending.get(real, {}).get(file.name) or Expected(file)

    def _update(self, real: Location, file: Location, **facts: Any) -> None:
        expected = self._expected(real, file)._replace(**facts)
        if (real, file.name) in self._taken:
            self._taken[real, file.name] = expected
        else:
            self._pending.setdefault(real, {})[file.name] = expected

    def _seals_beside(self, checkpoint: Checkpoint) -> tuple[Checkpoint, list[Location]]:
        return checkpoint, self._seals_of(_named(checkpoint))

    def _seals_of(self, files: Sequence[Location]) -> list[Location]:
        shared = filter(self._has, (folder / names.SEAL for folder in _by_folder(files)))
        own = filter(self._ask_for, (file.at(names.seal_of_file(file.path)) for file in files))
        return [*shared, *own]

    def _enter_named(self, files: Sequence[Location], seals: Sequence[Location]) -> None:
        for seal in seals:
            self._read_seal(seal)
        for folder, own in _by_folder(files).items():
            above = self._read_above(folder)
            cover = folder / names.SEAL if folder / names.SEAL in seals else above
            if cover:
                self._cover(cover, folder, (name for name in own if not folder.is_local or (folder / name).exists()))
            if self.with_checksums and not self._read_lists_once(folder):
                for sums in filter(self._has, (folder / name for name in (names.SUMS, *(f"{n}.sha256" for n in own)))):
                    self._read_list(sums, own)

    def _read_above(self, folder: Location) -> Location | None:
        """Reads what the folders around a local one hold, and gives the nearest seal that covers it."""
        is_a_child = folder.name not in ("", ".", "..") and not folder.is_link()
        if is_a_child and folder.parent in self._bare:
            return None
        cover, is_bare = None, is_a_child
        for above in map(folder.at, reversed(names.folders_above(folder.path))):
            if self._has(above / names.SEAL):
                is_bare = False
                self._read_seal(above / names.SEAL)
                cover = above / names.SEAL if names.reaches(above.path, folder.path) else cover
            if self.with_checksums and self._has(above / names.SUMS):
                self._read_list(above / names.SUMS, ())
        if is_bare:
            self._bare.add(folder.parent)
        return cover

    def _read_seal(self, location: Location) -> None:
        """Notes what a seal says of each file, unless a nearer one lists it. A file's own seal is the nearest."""
        from tensorcheck.checkpoints.seals import read_seal

        key = _in_its_real_folder(location)
        if key in self._read:
            return
        self._read[key] = None
        try:
            seal = read_seal(location)
        except ReadError as error:
            gap = self._read[key] = NotChecked(path=location.path, reason=str(error), blocking=True)
            self.gaps.append(gap)
            if location.name != names.SEAL:
                self.note(location.at(names.subject_of(location.path)), seal_gap=gap)
            return
        nearness, reals = 2 * len(key.parent.path) + (not seal.is_of_a_folder), dict[Location, Location]()
        for sealed in seal.files:
            file = location.at(seal.path_of(sealed))
            real = reals[file.parent] = reals.get(file.parent) or file.parent.real()
            if self._expected(real, file).nearness < nearness:
                self._update(real, file, seal=seal.path, sealed=sealed, nearness=nearness)

    def _cover(self, seal: Location, folder: Location, files: Iterable[str]) -> None:
        """Notes that the seal of a folder should list these files."""
        gap, real = self._read[_in_its_real_folder(seal)], folder.real()
        for file in (folder / name for name in files if names.is_sealable(name)):
            expected = self._expected(real, file)
            self._update(real, file, seal=expected.seal or seal.path, seal_gap=expected.seal_gap or gap)

    def _list_and_read(self, folder: Location) -> bool:
        """Reads the lists of sums beside a named file, and says whether its folder could be listed."""
        with suppress(ReadError):
            self._read_lists(folder, folder.listing().files)
            return True
        return False

    def _read_lists(self, folder: Location, files: Sequence[str]) -> None:
        for name in filter(names.is_list_of_sums, files):
            self._read_list(folder / name, files)

    def _read_list(self, location: Location, beside: Sequence[str]) -> None:
        from tensorcheck.checkpoints.checksums import read_sums

        key = _in_its_real_folder(location)
        if key not in self._read:
            self._read[key] = None
            for item in read_sums(location, beside):
                if isinstance(item, NotChecked):
                    self.gaps.append(item)
                else:
                    file, checksum = item
                    self.note(file, checksums=(*self._expected(file.parent.real(), file).checksums, checksum))

    def _ask_for(self, location: Location) -> bool:
        if location.is_local:
            return location.exists()
        try:
            with location.open():
                return True
        except (AbsentError, ForbiddenError):
            return False
        except ReadError as error:
            self.gaps.append(NotChecked(path=location.path, reason=f"whether it exists: {error}", blocking=False))
            return False


def _named(checkpoint: Checkpoint) -> list[Location]:
    """Lists the files of a checkpoint that no search has found. A server that has sent none is asked no further."""
    group = checkpoint.group
    if not group or not group.was_named or not (checkpoint.files or group.location.is_local):
        return []
    files = [*([group.location.at(group.index.path)] if group.index else []), *group.files]
    return [file for file in files if file.is_local or file.path.count("/") > 2]  # a bare host has no neighbours


def _by_folder(files: Iterable[Location]) -> dict[Location, list[str]]:
    by_folder = defaultdict(list)
    for file in files:
        by_folder[file.parent].append(file.name)
    return by_folder


def _in_its_real_folder(file: Location) -> Location:
    return file.parent.real() / file.name
