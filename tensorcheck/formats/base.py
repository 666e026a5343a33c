"""What a format is given, and what it gives."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, BinaryIO, Protocol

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


@dataclass
class Header:
    """What a file says that it holds, checked against its size."""

    tensors: list[Tensor] = field(default_factory=list)  # in the order of their data
    metadata: dict[str, str] = field(default_factory=dict)
    flaws: list[Flaw] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # what it holds besides tensors, and why that is not read
    is_whole: bool = True  # unless what was skipped may hold numbers


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]
    recognises: Callable[[bytes], bool]  # by a file's first bytes
    read: Callable[[OpenFile, bytes], Header]  # which is given those too, and raises ReadError past a limit
    write: Callable[[BinaryIO, Sequence[Tensor], Data, Mapping[str, str]], None] | None = None  # with metadata
    names_tensors: bool = True  # or else a tensor takes its file's name
