"""An archive as a folder, whose files are read where they lie. `model.tar/config.json` is the path of one."""

import posixpath
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property

from tensorcheck.errors import AbsentError, ReadError
from tensorcheck.paths import below, join
from tensorcheck.records import Flaw, NotChecked
from tensorcheck.records.tensors import Member
from tensorcheck.storage import members
from tensorcheck.storage.base import File, FileVersion, Listing, Storage

TOP = posixpath.curdir


class ArchivedFile(FileVersion):
    """A file that is a member of another."""

    member: Member

    def __init__(self, member: Member) -> None:
        assert member.path
        assert isinstance(member.file, FileVersion)
        self.member, self.path, self.size, self.around = member, member.path, member.size, member.file

    @property
    def identity(self) -> Hashable:
        return self.around.identity, self.member.offset, self.size

    @property
    def is_remote(self) -> bool:
        return self.around.is_remote

    @property
    def has_checksum(self) -> bool:
        return self.member.crc is not None or self.around.has_checksum

    def reopen(self) -> File:
        return _OpenMember(self)

    def verify(self) -> None:
        self.around.verify()

    def label(self) -> tuple[str, str] | None:
        label = self.around.label()
        return label and (f"{label[0]}\0{self.member.offset}", label[1])


class _OpenMember(File):
    """It opens its archive only once it needs to, since a compressed one may then have to be inflated again."""

    def __init__(self, version: ArchivedFile) -> None:
        self.around, self.member, self.version, self.size = version.around, version.member, version, version.size

    @cached_property
    def file(self) -> File:
        return self.around.reopen()

    def fill(self, buffer: memoryview, offset: int) -> None:
        if offset + len(buffer) <= len(self.member.head):
            buffer[:] = self.member.head[offset : offset + len(buffer)]
        elif self.member.packing:
            members.fill(self.file, self.member, buffer, offset)
        else:
            self.file.fill(buffer, self.member.offset + offset)

    def close(self) -> None:
        if "file" in vars(self):
            self.file.close()


class Archive(Storage):
    """It has what is added to it. `flaws` are those of the archive itself, and `gaps` the members that are not read."""

    def __init__(self, around: Storage, path: str, identity: Hashable) -> None:
        self.within, self.top, self.identity = (around, path), path, identity
        self.files: dict[str, Member] = {}  # by their ways from the top
        self.folders = {TOP: Listing(identity, {}, [], [])}
        self.flaws: list[Flaw] = []
        self.gaps: list[NotChecked] = []

    def add(self, way: str, member: Member) -> None:
        """A later member takes the place of an earlier one of its name, as it does when they are extracted."""
        if way not in self.files:
            folder, _, name = way.rpartition("/")
            self.folder(folder or TOP).files.append(name)
        self.files[way] = member

    def folder(self, way: str) -> Listing:
        """Gives the listing of a folder, which it first adds if need be."""
        if way not in self.folders:
            above, _, name = way.rpartition("/")
            self.folder(above or TOP).folders[name] = None
            self.folders[way] = Listing((self.identity, way), {}, [], [])
        return self.folders[way]

    @contextmanager
    def open(self, path: str) -> Iterator[File]:
        if not (member := self.files.get(below(path, self.top))):
            raise AbsentError("the archive has no such file")
        version = ArchivedFile(member)
        with closing(version.reopen()) as file:
            yield file
        if not version.is_remote:  # which would take a request for each member
            version.verify()

    def listing(self, folder: str) -> Listing:
        if not (listing := self.folders.get(below(folder, self.top))):
            raise ReadError("the archive has no such folder")
        return listing

    def is_folder(self, path: str) -> bool:
        return below(path, self.top) in self.folders

    def exists(self, path: str) -> bool:
        return below(path, self.top) in self.files or self.is_folder(path)

    def real(self, folder: str) -> str:
        way = below(folder, self.top)
        return self.top if way == TOP else join(self.top, way)
