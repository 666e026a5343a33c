"""What a format is given, and what it gives."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Protocol

from tensorcheck.records import Flaw
from tensorcheck.records.tensors import Source, Tensor

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

Data = Callable[[Tensor], Iterable["ReadableBuffer"]]  # gives a tensor's values in row-major order, a few at a time


class OpenFile(Protocol):
    size: int

    @property
    def version(self) -> Source:
        """The source of the extents that lie in this file."""

    def read(self, offset: int, size: int) -> bytes | bytearray: ...


class Skipped(NamedTuple):
    """Something that a file holds, and that is not read."""

    reason: str  # which names it
    has_numbers: bool = False  # for certain, so that a verdict without them is incomplete


@dataclass
class Header:
    """What a file says that it holds, checked against its size."""

    tensors: list[Tensor] = field(default_factory=list)  # in the order of their data
    metadata: dict[str, str] = field(default_factory=dict)
    flaws: list[Flaw] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


class Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    recognises: Callable[[bytes], bool]  # by a file's first bytes
    read: Callable[[OpenFile, bytes], Header]  # which is given those too, and raises ReadError past a limit
    write: Callable[[BinaryIO, Sequence[Tensor], Data, Mapping[str, str]], None] | None = None  # with metadata
    names_tensors: bool = True  # or else a tensor takes its file's name
