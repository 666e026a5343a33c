"""What a local disk and an object store have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import NamedTuple

from tensorcheck.records import NotChecked
from tensorcheck.records.tensors import Source

MAX_REQUESTS = 128  # to one server, at once
CHANGED = "the file changed while it was being read; try again once it is complete"

AFTER_A_JOB: list[Callable[[], object]] = []  # each frees something that a storage has kept for the job's sake


class FileVersion(Source, ABC):
    """A file as it was when it was opened. It holds nothing open, and can be sent to another machine."""

    path: str
    size: int

    @property
    def has_checksum(self) -> bool:
        """Whether an archive or a compressed file around it has one that covers it."""
        return False

    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """The same by whatever link the file is reached."""

    @property
    def caveat(self) -> str | None:
        """Says what cannot be checked of it."""
        return None

    @property
    def tag(self) -> str:
        """By which a server knows this version."""
        return ""

    @abstractmethod
    def reopen(self) -> "File":
        """Opens it again, for the caller to close. What is read counts only once `verify` has passed."""

    @abstractmethod
    def verify(self) -> None:
        """Raises ReadError if the path no longer leads to this version."""

    @abstractmethod
    def label(self) -> tuple[str, str] | None:
        """A lasting name for the file, and a stamp that any later change alters. None if there is no such stamp."""


class File(ABC):
    version: FileVersion
    size: int

    def read(self, offset: int, size: int) -> bytearray:
        """Gives up to `size` bytes, and fewer only at the end of the file."""
        data = bytearray(max(min(size, self.size - offset), 0))
        self.fill(memoryview(data), offset)
        return data

    @abstractmethod
    def fill(self, buffer: memoryview, offset: int) -> None:
        """Fills the whole buffer, or raises ReadError."""

    def close(self) -> None:  # noqa: B027
        pass


class Listing(NamedTuple):
    identity: Hashable  # the same by whatever link the folder is reached
    folders: dict[str, str | None]  # each with the real path to which it leads, if it is a link
    files: list[str]
    gaps: list[NotChecked]  # entries that lead nowhere


class Storage(ABC):
    """A disk, a server or an archive, whose files go by paths. Every failure is a ReadError."""

    tags_are_hashes = False  # of the files' bytes
    within: "tuple[Storage, str] | None" = None  # for an archive, the storage that holds it and its path there

    def size(self, path: str) -> int:
        with self.open(path) as file:
            return file.size

    @abstractmethod
    def open(self, path: str) -> AbstractContextManager[File]:
        """Opens a file, and fails on leaving if what was read was not all of one version."""

    @abstractmethod
    def listing(self, folder: str) -> Listing: ...

    @abstractmethod
    def is_folder(self, path: str) -> bool:
        """Raises ReadError if a server does not say."""

    @abstractmethod
    def exists(self, path: str) -> bool:
        """Whether something may be there, though it may not open."""

    @abstractmethod
    def real(self, folder: str) -> str:
        """One spelling for all the paths of a folder."""
