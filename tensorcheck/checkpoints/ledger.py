"""What seals and checksums say of the files of a job, kept until each file's turn comes."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.names.seals import is_document
from tensorcheck.checkpoints.walk import is_checkpoint_name
from tensorcheck.records import NotChecked
from tensorcheck.storage.base import Storage

if TYPE_CHECKING:
    from tensorcheck.checkpoints.checksums import Checksum
    from tensorcheck.checkpoints.seals import Seal
    from tensorcheck.formats.seal import SealedFile

RECENT_PAGES = 64  # that remember what was taken of them, since two indexes may share a file

Place = tuple[Storage, str]  # with a real path


class Entry:
    """What is said of one file, which may be gone. It is no dataclass, as making one would slow every scan's start."""

    def __init__(self, storage: Storage, path: str) -> None:
        self.storage, self.path = storage, path
        self.seal: str | None = None  # the nearest that lists it, or else one that should
        self.sealed: SealedFile | None = None
        self.nearness = 0  # of that seal
        self.gap: NotChecked | None = None  # if a seal that is meant for it cannot be used
        self.checksums: list[Checksum] = []
        self.draft: SealedFile | None = None  # for a new seal; the job adds the hashes


class _Page:
    """The entries of one folder, by name."""

    def __init__(self, path: str) -> None:
        self.path, self.is_searched = path, False
        self.waiting: dict[str, Entry] = {}
        self.taken: dict[str, Entry] = {}
        self.absent: set[str] = set()  # when it was searched

    def entry(self, storage: Storage, name: str) -> Entry:
        return self.taken.get(name) or self.waiting.setdefault(name, Entry(storage, os.path.join(self.path, name)))

    def of_no_checkpoint(self) -> Iterator[str]:
        """An ONNX model may keep its values in a file of any name."""
        has_onnx = any(name.lower().endswith(".onnx") for name in self.waiting.keys() - self.absent)
        for name in self.waiting:
            is_of_one = is_checkpoint_name(name) or saves.METADATA.fullmatch(name) or saves.RANK_DATA.fullmatch(name)
            if name in self.absent or is_document(name) or not (is_of_one or has_onnx):
                yield name


class Ledger:
    def __init__(self) -> None:
        self.pages: dict[Place, _Page] = {}
        self.tops: list[Place] = []  # of searches, and of the links that they followed; each ends in a slash
        self._recent: deque[Place] = deque()

    def entry(self, storage: Storage, path: str) -> Entry:
        """Makes one if there is none."""
        folder, name = os.path.split(path)
        return self._page(storage, folder).entry(storage, name)

    def entries(self, storage: Storage, folder: str, names: Iterable[str]) -> list[Entry]:
        page = self._page(storage, folder)
        return [page.entry(storage, name) for name in names]

    def add_seal(self, storage: Storage, seal: "Seal") -> None:
        """A file's own seal is nearer than that of its folder, and that is nearer than those above."""
        pages, nearness = dict[str, _Page](), 2 * len(storage.real(seal.folder)) + (not seal.is_of_a_folder)
        for file in seal.files:
            folder, name = os.path.split(seal.path_of(file))
            page = pages[folder] = pages.get(folder) or self._page(storage, folder)
            if (entry := page.entry(storage, name)).nearness < nearness:
                entry.seal, entry.sealed, entry.nearness = seal.path, file, nearness

    def note_search(self, storage: Storage, folder: str, names: Iterable[str]) -> None:
        if self.pages and (page := self.pages.get((storage, storage.real(folder)))):
            page.path, page.is_searched, page.absent = folder, True, page.waiting.keys() - names

    def take(self, storage: Storage, path: str) -> Entry | None:
        folder, name = os.path.split(path)
        if not self.pages or not (page := self.pages.get(place := (storage, storage.real(folder)))):
            return None
        if name in page.waiting:
            page.taken[name] = page.waiting.pop(name)
            page.taken[name].path = path
            self._forget_all_but_the_latest(place)
        return page.taken.get(name)

    def take_beside(self, checkpoint: Checkpoint) -> list[Entry]:
        """Takes a checkpoint's index, its files that did not load, and those beside it that no other can want."""
        if not (group := checkpoint.group):
            return []
        storage, (folder, stem) = group.storage, group.place
        if not (page := self.pages.get((storage, storage.real(folder)))):
            return []
        if page.is_searched:
            names = list(page.of_no_checkpoint())
        else:
            is_described = saves.DESCRIBED_BY_CONFIG.fullmatch(stem) or saves.DESCRIBED_AS_AN_ADAPTER.fullmatch(stem)
            names = list(filter(is_document, page.waiting)) if checkpoint.is_whole and is_described else []
        loaded = {file.path for file in checkpoint.files}
        own = (path for path in (*group.files, *([group.index.path] if group.index else [])) if path not in loaded)
        paths = *own, *(os.path.join(folder, name) for name in names)
        return list(dict.fromkeys(entry for path in paths if (entry := self.take(storage, path))))

    def take_inside(self, folder: str) -> list[Entry]:
        """Gives the entries that are left in a folder and below it."""
        taken: list[Entry] = []
        for (storage, real), page in self.pages.items():
            if page.waiting and os.path.join(real, "").startswith(os.path.join(storage.real(folder), "")):
                taken += page.waiting.values()
                page.waiting = {}
        return taken

    def take_the_rest(self) -> tuple[list[Entry], list[Entry]]:
        """Gives the entries that are left in the folders that were to be searched, and those elsewhere."""
        wanted, others = list[Entry](), list[Entry]()
        for (storage, real), page in self.pages.items():
            below = os.path.join(real, "")
            is_wanted = page.is_searched or any(its == storage and below.startswith(top) for its, top in self.tops)
            for name, entry in page.waiting.items():
                entry.path = os.path.join(page.path, name)
                (wanted if is_wanted or entry.draft else others).append(entry)
        self.pages.clear()
        self._recent.clear()
        return wanted, others

    def _page(self, storage: Storage, folder: str) -> _Page:
        return self.pages.setdefault((storage, storage.real(folder)), _Page(folder))

    def _forget_all_but_the_latest(self, place: Place) -> None:
        if place not in self._recent:
            self._recent.append(place)
        if len(self._recent) > RECENT_PAGES:
            page = self.pages[oldest := self._recent.popleft()]
            page.taken = {}
            if not page.waiting:
                del self.pages[oldest]
