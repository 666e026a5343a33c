"""A tensor, and how it is stored."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Literal, NamedTuple, TypeVar

from tensorcheck.dtypes import DType

# Old pickles hold bytes as the UTF-8 of their Latin-1 text. Protobuf's varints stand for integers of so many bytes.
Packing = Literal["deflate", "text", "varint1", "varint2", "varint4", "varint8"]


class Codec(NamedTuple):
    """Says who decodes a chunk of an array, and to how many bytes. Those may include padding after its values."""

    library: str
    settings: tuple[object, ...]
    size: int
    stored: bytes = b""  # if the chunk lies in a header, and in no file


Algorithm = Literal["XXH3-128", "SHA-256", "Git SHA-1"]

Item = TypeVar("Item")


class Source:
    """Bytes that are read by offset: a version of a file, a member of an archive, or memory, which has no path."""

    path: str | None
    member: "Member | None" = None  # where it lies, if it is a file in an archive

    @property
    def checked(self) -> "Member | None":
        """The member to whose check a read of its bytes contributes."""
        return self.member if self.member and self.member.crc is not None else None

    @property
    def is_remote(self) -> bool:
        return False

    @property
    def is_on_a_gpu(self) -> bool:
        return False

    @property
    def held(self) -> int:
        """How many of the first bytes of a remote file take no further request."""
        return 0


@dataclass(frozen=True)
class Member(Source):
    """`size` bytes that take up `stored_size` bytes of a file, from `offset` on, and are packed or have a checksum."""

    path: str | None
    file: Source = field(compare=False)
    offset: int
    stored_size: int
    size: int
    packing: Packing | Codec | None
    crc: int | None
    head: bytes = b""  # as many of its first bytes as came with the header, and need not be read again

    @property
    def checked(self) -> "Member":
        return self

    @property
    def is_remote(self) -> bool:
        return self.file.is_remote

    @property
    def is_plain(self) -> bool:
        """Whether its bytes are read from its file just as they are."""
        return not self.packing and len(self.head) < self.size


def file_of(source: Source) -> Source:
    """Gives the file in which a member lies. Any other source stands for itself."""
    return source.file if isinstance(source, Member) else source


def member_of(source: Source) -> Member | None:
    """Gives the member that a source is, whether it was found as a tensor's bytes or as a file in an archive."""
    return source if isinstance(source, Member) else source.member


class CrcPiece(NamedTuple):
    """Bytes of a member that have been read. They have no CRC if they could not be unpacked."""

    offset: int
    size: int
    crc: int | None


class Hashing(NamedTuple):
    """A way to hash the first `size` bytes of a file, with a hash for each block."""

    path: str
    algorithm: Algorithm
    size: int
    block_bytes: int

    @property
    def blocks(self) -> range:
        return range(-(-self.size // self.block_bytes))

    @property
    def is_sequential(self) -> bool:
        """Whether its one block is the whole file, so that threads cannot share the work."""
        return self.algorithm != "XXH3-128"

    def span(self, block: int) -> range:
        return range(block * self.block_bytes, min((block + 1) * self.block_bytes, self.size))


Hashes = dict[Hashing, dict[int, bytes]]  # by the numbers of the blocks


class Extent(NamedTuple):
    """Where a box of a tensor lies. If the tensor has an encoding, the last axis counts blocks and not values."""

    source: Source
    offset: int  # of the box's first value; in memory, its address
    strides: tuple[int, ...] | None = None  # in bytes, or None for row-major order without gaps
    box: tuple[range, ...] | None = None  # or None for the whole tensor


class Encoding:
    """Stores each `block_values` neighbours along a tensor's last axis in `block_bytes` bytes.

    Either `decode` makes the values on the host, or it is `Quantised`, and a kernel makes them.
    """

    name: str  # which reports give in place of the dtype, unless it is empty
    block_values: int
    block_bytes: int
    is_transposed = False  # if it has a `transposed` form whose bytes lie in order

    @property
    def siblings(self) -> tuple["Tensor", ...]:
        """The other tensors that it is made from, such as scales."""
        return ()

    def decode(self, blocks: memoryview, out: memoryview) -> None:
        """Writes the blocks' values to `out`, in the tensor's dtype."""
        raise NotImplementedError

    def transposed(self) -> "Encoding":
        return self


class Purpose(Enum):
    """What a tensor is for, as the structure around it shows. The rules go by its name only if that is unknown."""

    UNKNOWN = auto()
    MODEL = auto()  # a parameter, or a buffer that is saved with the parameters
    CONSTANT = auto()  # it belongs to the model's code, and was not learned
    OPTIMIZER = auto()
    TRAINING = auto()  # the state of a scheduler, a loss scaler, a callback or a random generator
    LOG = auto()  # a metric, or the history of one

    @property
    def is_training_state(self) -> bool:
        return self in (Purpose.OPTIMIZER, Purpose.TRAINING, Purpose.LOG)


@dataclass(slots=True, eq=False)
class Tensor:
    """A name, a dtype and a shape, and apart from those its storage. It is not frozen, as that would slow a header."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    extents: tuple[Extent, ...] = ()  # which together cover it once
    encoding: Encoding | None = None  # or None if the bytes are plain values of its dtype
    is_readable: bool = True  # unless its bytes are missing, or are another tensor's too
    purpose: Purpose = Purpose.UNKNOWN

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.bytes_for(math.prod(self.shape))

    @property
    def type_name(self) -> str:
        return (self.encoding and self.encoding.name) or self.dtype.name

    @property
    def siblings(self) -> tuple["Tensor", ...]:
        return self.encoding.siblings if self.encoding else ()

    @property
    def bits(self) -> float:
        """The bits that each value takes up, with its share of any siblings."""
        shared = sum(sibling.size for sibling in self.siblings)
        return 8 * (self.size + shared) / self.count if self.count else self.dtype.bits

    @property
    def path(self) -> str | None:
        return self.extents[0].source.path

    @property
    def is_decoded_in_chunks(self) -> bool:
        source = self.extents[0].source
        return isinstance(source, Member) and isinstance(source.packing, Codec)

    @property
    def is_dense(self) -> bool:
        """Whether it lies in one piece, in row-major order."""
        return len(self.extents) == 1 and self.extents[0].strides is None

    @property
    def is_plain(self) -> bool:
        """Whether it is dense and needs no decoding."""
        return not self.encoding and self.is_dense

    @property
    def is_one_span(self) -> bool:
        """Whether each range of its values needs just one range of bytes, since it is dense and has no siblings."""
        return self.is_dense and not self.siblings

    def bytes_for(self, count: int) -> int:
        """The stored bytes of so many values."""
        if self.encoding:
            return count * self.encoding.block_bytes // self.encoding.block_values
        return self.dtype.size(count)

    def index(self, position: int) -> tuple[int, ...]:
        """The index, one integer for each axis, of the value at a row-major position."""
        index = []
        for length in reversed(self.shape):
            position, remainder = divmod(position, length)
            index.append(remainder)
        return tuple(reversed(index))

    def positions_in(self, extent: Extent) -> range | None:
        """Gives the row-major positions that an extent holds, if they are a range of plain values in their order."""
        box = extent.box or tuple(map(range, self.shape))
        first = last = 0
        for length, axis in zip(self.shape, box, strict=True):
            first, last = first * length + axis.start, last * length + axis.stop - 1
        is_a_range = last + 1 - first == math.prod(map(len, box))
        return range(first, last + 1) if is_a_range and extent.strides is None and not self.encoding else None

    def bytes_in(self, extent: Extent) -> tuple[Source, range]:
        """Gives the file that holds an extent, and its bytes there from the first to the last."""
        source, offset, strides, box = extent
        shape = tuple(map(len, box)) if box else self.shape
        size = self.bytes_for(math.prod(shape))
        if strides and size:
            size = self.bytes_for(1) + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if isinstance(source, Member):
            offset, size = (source.offset, source.stored_size) if source.packing else (source.offset + offset, size)
        return file_of(source), range(offset, offset + size)

    def transposed(self) -> "Tensor":
        """The same with its last two axes exchanged. Its encoding must have single values, or a transposed form."""

        def exchanged(items: tuple[Item, ...]) -> tuple[Item, ...]:
            return *items[:-2], items[-1], items[-2]

        def dense(shape: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(map(self.bytes_for, row_major(shape)))

        def turned(extent: Extent) -> Extent:
            shape = tuple(map(len, extent.box)) if extent.box else self.shape
            strides = exchanged(extent.strides or dense(shape))
            is_dense = have_one_order(exchanged(shape), strides, dense(exchanged(shape)))
            return extent._replace(strides=None if is_dense else strides, box=extent.box and exchanged(extent.box))

        if self.encoding and self.siblings:  # whose extents only say where its codes are
            return replace(self, shape=exchanged(self.shape), encoding=self.encoding.transposed())
        return replace(self, shape=exchanged(self.shape), extents=tuple(map(turned, self.extents)))

    def stored_axes(self) -> list[int] | None:
        """Its axes in the order of its bytes, if it is dense but for being transposed. A GPU reads any order."""
        strides, encoding, rank = self.extents[0].strides, self.encoding, len(self.shape)
        if encoding and (encoding.block_values > 1 or encoding.siblings):
            return [*range(rank - 2), rank - 1, rank - 2] if encoding.is_transposed else None
        if strides is None or len(self.extents) > 1 or self.extents[0].source.is_on_a_gpu:
            return None
        axes, step = sorted(range(len(strides)), key=lambda axis: -strides[axis]), self.bytes_for(1)
        for axis in reversed(axes):
            if self.shape[axis] > 1 and strides[axis] != step:
                return None
            step *= self.shape[axis]
        return axes

    def as_stored(self) -> "Tensor":
        """The same values in the order that is quickest to read, for work to which their order does not matter."""
        axes = self.stored_axes()
        if not axes:
            return self
        if self.encoding and self.encoding.is_transposed:
            return self.transposed()
        shape = tuple(self.shape[axis] for axis in axes)
        return replace(self, shape=shape, extents=(self.extents[0]._replace(strides=None),))


def row_major(shape: Sequence[int]) -> list[int]:
    """Gives the strides of a dense tensor, in values."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def have_one_order(shape: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    """Whether two sets of strides lay a shape out alike. That of an axis of length 1 does not matter."""
    return all(length == 1 or a == b for length, a, b in zip(shape, strides, others, strict=True))


def boxes_of(shape: Sequence[int], first: int, stop: int) -> Iterator[tuple[range, ...]]:
    """Cuts a range of row-major positions into the fewest boxes, in order."""
    row = math.prod(shape[1:])
    while first < stop:
        index, column = divmod(first, row)
        if column or stop - first < row:
            length = min(stop - first, row - column)
            yield from ((range(index, index + 1), *rest) for rest in boxes_of(shape[1:], column, column + length))
        else:
            length = (stop - first) // row * row
            yield range(index, index + length // row), *map(range, shape[1:])
        first += length


class Mismatch(NamedTuple):
    """A tensor, and a member of an archive that holds it and fails its CRC or cannot be unpacked."""

    tensor: Tensor
    member: Member
