"""Values by their keys, in which Zarr keeps its arrays. In a folder, each is the file of that name."""

from collections.abc import Collection
from itertools import islice
from typing import Any, Protocol

from msgspec import ValidationError

from tensorcheck.errors import ReadError
from tensorcheck.formats import limits
from tensorcheck.formats.base import Neighbourhood, OpenFile, damage
from tensorcheck.formats.documents import parse_json
from tensorcheck.formats.parts import FilePart
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Source

# What comes of walking JSON that has another form.
MALFORMED = ValidationError, ValueError, LookupError, TypeError, AttributeError


class FlawedError(Exception):
    """A value is lost or damaged."""

    def __init__(self, flaw: Flaw) -> None:
        self.flaw = flaw


class Store(Protocol):
    @property
    def keys(self) -> Collection[str]: ...

    @property
    def size(self) -> int:
        """The bytes of the files from which values were taken."""

    def value(self, key: str) -> FilePart:
        """Raises FlawedError or ReadError."""


def document(store: Store, key: str) -> dict[str, Any]:
    return document_in(key, store.value(key))


def check_size(file: OpenFile) -> None:
    """Bounds a file that is about to be parsed whole."""
    if file.size > limits.MAX_INDEX_BYTES:
        raise limits.beyond(limits.MAX_INDEX_BYTES, "bytes in an index or a document")


def document_in(name: str, part: FilePart) -> dict[str, Any]:
    """Parses a JSON object, or raises FlawedError."""
    check_size(part)
    try:
        return parse_json(part.read(0, part.size))
    except ValueError as error:
        raise FlawedError(damage(f"{name} {error}")) from None


class _ClosedFile:
    """A file that is open only while it is read, since an array may have more files than can be open."""

    def __init__(self, folder: Neighbourhood, name: str) -> None:
        self.folder, self.name = folder, name
        with folder.open(name) as file:
            self.size, self.version = file.size, file.version

    def read(self, offset: int, size: int) -> bytes | bytearray:
        with self.folder.open(self.name) as file:
            return file.read(offset, size)


class Files:
    """The files in a folder and below it."""

    def __init__(self, folder: Neighbourhood) -> None:
        self.folder = folder
        self.keys = frozenset(islice(folder.all_below(), limits.MAX_CHUNKS + 1))
        if len(self.keys) > limits.MAX_CHUNKS:
            raise limits.beyond(limits.MAX_CHUNKS, "chunks")
        self.opened: dict[str, FilePart] = {}

    @property
    def size(self) -> int:
        return sum(part.size for part in self.opened.values())

    def value(self, key: str) -> FilePart:
        if key not in self.keys:
            raise FlawedError(Flaw(Breach.MISSING_SHARD, f"The file {key} is missing"))
        if key not in self.opened:
            try:
                self.opened[key] = FilePart.whole(_ClosedFile(self.folder, key))
            except ReadError as error:
                raise ReadError(f"{key}: {error}") from None
        return self.opened[key]

    def versions_but(self, entry: OpenFile) -> list[Source]:
        """Gives the files from which values were taken, as the companions of the one that stands for them all."""
        return [part.version for part in self.opened.values() if part.version.path != entry.version.path]
