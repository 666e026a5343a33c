"""What a format is given, and what it gives."""

import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Protocol

from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Source, Tensor
from tensorcheck.words import counted, listed

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

Data = Callable[[Tensor], Iterable["ReadableBuffer"]]  # gives a tensor's values in row-major order, a few at a time
TAR_BLOCK, TAR_CHECKSUM, ADLER_MODULUS = 512, slice(148, 156), 65521


class OpenFile(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def version(self) -> Source:
        """The source of the extents that lie in this file."""

    def read(self, offset: int, size: int) -> bytes | bytearray: ...


class Neighbourhood(Protocol):
    """Where a file lies, for a format that keeps its values in other files. Names are relative to it."""

    @property
    def path(self) -> str:
        """The folder's own path in full, for a format to which its name matters."""

    @property
    def parent(self) -> "Neighbourhood": ...

    def has(self, name: str) -> bool: ...

    def all_below(self, subfolder: str = "") -> Iterator[str]:
        """Gives the way to each file in it or below it, or only to those of a subfolder. Raises ReadError."""

    def names(self) -> list[str]:
        """Lists its files, or none if it cannot be listed."""

    def open(self, name: str) -> AbstractContextManager[OpenFile]:
        """Raises ReadError if the file cannot be read, or is a link that leads out of the folder."""


class Skipped(NamedTuple):
    """Something that a file holds, and that is not read."""

    reason: str  # which names it
    has_numbers: bool = False  # for certain, so that a verdict without them is incomplete


class Parameter(NamedTuple):
    """A weight for which a file holds an optimizer's state."""

    prefix: str  # of the names of that state, such as `state.3`
    name: str | None  # if the optimizer was told it


@dataclass(eq=False, repr=False)
class Header:
    """What a file says that it holds, checked against its size."""

    tensors: list[Tensor] = field(default_factory=list)  # in the order of their data
    metadata: dict[str, str] = field(default_factory=dict)
    tokens: Sequence[bytes] = ()  # of a tokenizer that it holds
    merges: Sequence[bytes] = ()
    flaws: list[Flaw] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    companions: list[Source] = field(default_factory=list)  # other files that hold its tensors' values or names
    strays: dict[str, bytes] = field(default_factory=dict)  # the first bytes of files that only seem to be companions
    optimised: list[list[Parameter]] = field(default_factory=list)  # each group of an optimizer, in its order
    top_names: Sequence[bytes] = ()  # of HDF5's outermost groups and datasets, though they hold no tensor
    world_sizes: dict[str, int] = field(default_factory=dict)  # how many ranks there are along each axis
    surplus: int = 0  # bytes at the end of the file that no loader reads
    has_objects: bool = False  # beside its arrays, which its format's `write` would lose
    names_tensors: bool = True  # or else a tensor takes its file's name

    def include(self, inner: "Header") -> None:
        """Adds the tensors, the flaws and the unread parts of something that lies within the file."""
        self.tensors += inner.tensors
        self.flaws += inner.flaws
        self.skipped += inner.skipped


class Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    recognises: Callable[[bytes], object]  # by a file's first bytes
    read: Callable[[OpenFile, bytes, Neighbourhood], Header]  # is given those, and raises ReadError past a limit
    write: Callable[[BinaryIO, Sequence[Tensor], Data, Mapping[str, str]], None] | None = None  # with metadata
    is_pickled: bool = False  # so that tensors may share their bytes, and training state may lie among the weights
    holds_state: bool = False  # of training, among the weights, though it is not pickled


class Claim(NamedTuple):
    """The one checkpoint that some files of a folder make up. Its format reads `entry`, and opens the others."""

    format: Format
    entry: str | None  # None if that file is lost
    label: str = ""  # what it is called in its folder, unless it goes by the folder's name
    flaws: tuple[Flaw, ...] = ()
    gaps: tuple[str, ...] = ()  # why some of its files could not be read, which makes the job incomplete


class FolderFormat(NamedTuple):
    """A format whose checkpoint is many files of one folder."""

    members: re.Pattern[str]  # for their names
    claim: Callable[[Neighbourhood, Sequence[str]], Claim | None]  # is given those of them that were found or named


def stem_of(file: OpenFile) -> str:
    """Gives the name of a tensor that has none of its own."""
    return os.path.splitext(os.path.basename(file.version.path or ""))[0]


def damage(problem: str, tensor: str | None = None) -> Flaw:
    return Flaw(Breach.BAD_HEADER, problem, tensor, advice="The file was damaged. Fetch or save it again.")


def cut_off(subject: str, size: int, end: int, tensors: Sequence[str]) -> Flaw:
    """Reports a file that has `size` bytes and should have `end`, with the tensors that it has lost."""
    problem = f"{subject} lacks its last {counted(end - size, 'byte')} (of {end:,})"
    if not tensors:
        return Flaw(Breach.TRUNCATED, problem)
    return Flaw(Breach.TRUNCATED, f"{problem}, which cuts off {listed(tensors)}", tensors[0])


def ignored_tail(size: int, last: str, loader_ignores: str) -> Flaw:
    """Warns of bytes at the end of a file that its loader does not look at."""
    problem = f"The file goes on for {counted(size, 'byte')} after its {last}"
    advice = f"{loader_ignores} them, but a resumed download may have appended to the file. Fetch or save it again."
    return Flaw(Breach.TRAILING_BYTES, problem, severity="warning", advice=advice)


def has_tar_header(start: bytes) -> bool:
    """Whether a tar's header comes first, by its checksum. It begins with a name, which may look like any signature.

    The checksum is the sum of the bytes, with spaces in its own place. Adler-32's low half is that sum plus 1.
    """
    stated = start[TAR_CHECKSUM].strip(b" \0")
    if len(start) < TAR_BLOCK or not stated or stated.strip(b"01234567"):
        return False
    summed = start[: TAR_CHECKSUM.start] + b" " * 8 + start[TAR_CHECKSUM.stop : TAR_BLOCK]
    return (int(stated, 8) + 1 - (zlib.adler32(summed) & 0xFFFF)) % ADLER_MODULUS == 0


def is_a_zip(start: bytes) -> bool:
    """Whether a file begins with any record of a zip archive. A tar whose first member is named `PK...` is none."""
    return start.startswith(b"PK") and not has_tar_header(start)


def first_member(start: bytes) -> bytes:
    """Gives the name of the member with which a file begins, if it is a zip archive."""
    begins_with_a_member = start[2:4] == b"\x03\x04" and is_a_zip(start)
    return start[30 : 30 + int.from_bytes(start[26:28], "little")] if begins_with_a_member else b""


class Names:
    """Tells apart tensors that a file gives one name."""

    def __init__(self) -> None:
        self.uses: dict[str, int] = {}

    def unique(self, name: str) -> str:
        while name in self.uses:
            self.uses[name] += 1
            name = f"{name}#{self.uses[name]}"
        self.uses[name] = 1
        return name

    def tell_apart(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            tensor.name = self.unique(tensor.name)


def leads_out(name: str) -> bool:
    """Whether a path that a file gives is anything but that of a file in its folder or below, on any system."""
    steps = name.replace("\\", "/").split("/")
    return not name.isprintable() or ":" in steps[0] or ".." in steps or not steps[0] or steps[-1] in ("", ".")
