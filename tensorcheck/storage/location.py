"""One type for the place of a file or a folder, on a disk or at a URL."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

from tensorcheck import system
from tensorcheck.errors import LimitError, ReadError, missing_extra
from tensorcheck.paths import absolute, below, is_url, join, slashed
from tensorcheck.storage.base import File, Listing, Storage
from tensorcheck.storage.files import LOCAL
from tensorcheck.storage.urls import Access, split

LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "hf": "huggingface_hub", "https": "urllib3", "http": "urllib3"}


class Location(NamedTuple):
    """Where a file or a folder lies. `path` is its public form, and the storage keeps a URL's secrets."""

    storage: Storage
    path: str

    def __truediv__(self, name: str) -> "Location":
        return Location(self.storage, join(self.path, name))

    def at(self, path: str) -> "Location":
        """Gives another path of the same storage."""
        return Location(self.storage, path)

    def children(self, names: Sequence[str]) -> Sequence["Location"]:
        """Gives the locations of some names, each made only when it is asked for, since there may be a million."""
        return _Children(self, names)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def own_name(self) -> str:
        """The name of a folder, also if its path is `.` or ends in a slash."""
        return os.path.basename(os.path.normpath(absolute(self.path)))

    @property
    def parent(self) -> "Location":
        """The folder around it. That is empty for a bare name, so that its other children are spelled alike."""
        return Location(self.storage, os.path.dirname(self.path))

    @property
    def folder(self) -> "Location":
        """The parent, as a report names it."""
        return Location(self.storage, os.path.dirname(self.path) or os.curdir)

    @property
    def is_local(self) -> bool:
        return self.storage is LOCAL

    @property
    def archive(self) -> "Location | None":
        """The outermost archive in which it lies, which is a file on a disk or a server."""
        if not self.storage.within:
            return None
        around = Location(*self.storage.within)
        return around.archive or around

    def real(self) -> "Location":
        """Gives one spelling for all the paths that lead to it."""
        return Location(self.storage, self.storage.real(self.path))

    def holds(self, other: "Location") -> bool:
        """Whether the other is this folder or lies below it, as they are spelled."""
        return self.storage == other.storage and (other / "").path.startswith((self / "").path)

    def way_from(self, folder: "Location") -> str:
        return below(self.path, folder.path)

    def exists(self) -> bool:
        """Whether something may be there, though it may not open."""
        return self.storage.exists(self.path)

    def is_file(self) -> bool:
        return os.path.isfile(system.reachable(self.path)) if self.is_local else self.exists()

    def is_link(self) -> bool:
        return self.is_local and system.is_link(self.path)

    def is_folder(self) -> bool:
        """Raises ReadError if a server does not say."""
        return self.storage.is_folder(self.path)

    def listing(self) -> Listing:
        return self.storage.listing(self.path or os.curdir)

    def open(self) -> AbstractContextManager[File]:
        """Opens a file. Raises ReadError, also on leaving if what was read was not all of one version."""
        return self.storage.open(self.path)

    def size(self) -> int:
        """Gives a file's size, or raises ReadError. Unlike `open`, it fetches none of a remote file."""
        return self.storage.size(self.path)

    def read(self, most: int, what: str) -> bytes | bytearray:
        """Gives all of a small file. `what` names its bytes for the LimitError that more than `most` raise."""
        with self.open() as file:
            if file.size > most:
                raise LimitError.beyond(most, what)
            return file.read(0, file.size)

    def start(self, size: int) -> bytes:
        """Gives a file's first bytes, and none if it cannot be read."""
        with suppress(ReadError), self.open() as file:
            return bytes(file.read(0, size))
        return b""


class _Children(Sequence[Location]):
    def __init__(self, folder: Location, names: Sequence[str]) -> None:
        self.folder, self.names = folder, names

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, place: Any) -> Any:
        return self.folder / self.names[place]


class Neighbours(NamedTuple):
    """The files beside one that keeps its values in others, as a format is given them."""

    file: Location

    @property
    def path(self) -> str:
        return os.path.normpath(absolute(self.file.folder.path))

    @property
    def parent(self) -> "Neighbours":
        """The files beside its folder."""
        return Neighbours(self.file.at(self.path) if self.file.is_local else self.file.parent)

    def has(self, name: str) -> bool:
        return (self.file.parent / name).exists()

    def names(self) -> list[str]:
        try:
            return self.file.parent.listing().files
        except ReadError:
            return []

    def all_below(self, subfolder: str = "") -> Iterator[str]:
        pending, seen = [f"{subfolder}/" if subfolder else ""], set()
        while pending:
            way = pending.pop()
            listing = (self.file.parent / way.removesuffix("/") if way else self.file.parent).listing()
            if listing.identity not in seen:
                seen.add(listing.identity)
                yield from (way + name for name in listing.files)
                pending += (f"{way}{name}/" for name in listing.folders)

    def open(self, name: str) -> AbstractContextManager[File]:
        """Opens one, unless it is a link that leads out of the folder and out of the Hugging Face cache's blobs."""
        neighbour, folder = self.file.parent / name, self.file.parent.real()
        homes = [folder, self.file.real().parent]
        repository, is_in_a_snapshot, _ = slashed(folder.path).rpartition("/snapshots/")
        if is_in_a_snapshot and folder.is_local:
            homes += ((Location(LOCAL, top) / "blobs").real() for top in (repository, posixpath.dirname(repository)))
        if not any(home.holds(neighbour.real()) for home in homes):
            raise ReadError("it is a link that leads out of the model's folder, so it was not opened")
        return neighbour.open()


def locate(path: str) -> Location:
    """Chooses the storage for a path. The libraries for URLs are imported only once one is met."""
    if not is_url(path):
        absolute(path)  # which refuses a relative path that no longer has a meaning
        return Location(LOCAL, path)
    url, access = split(path)
    return Location(_remote(url, access), url)


def _remote(url: str, access: Access) -> Storage:
    from tensorcheck.storage.remote.objects import Unusable

    scheme = url.partition(":")[0]
    if scheme not in LIBRARIES:
        return Unusable(f"a URL must start with one of {', '.join(f'{s}://' for s in LIBRARIES)}")
    if not all(map(find_spec, ("fsspec", "tenacity", LIBRARIES[scheme]))):
        raise missing_extra(f"reading {scheme}:// URLs", "remote")
    if scheme.startswith("http"):
        from tensorcheck.storage.remote.web import Web

        return Web(access)
    if any(access):
        return Unusable(f"a login or a query has no place here; {LIBRARIES[scheme]} finds the credentials")
    if scheme == "hf":
        from tensorcheck.storage.remote.hub import Hub

        return Hub(scheme)
    from tensorcheck.storage.remote.buckets import Buckets

    return Buckets(scheme)
