"""An array that is cut into chunks of one shape, as HDF5 and Zarr cut theirs. Those at its edges are padded."""

import math
from typing import NamedTuple

from tensorcheck.dtypes import DType, dtype_named
from tensorcheck.formats import limits
from tensorcheck.formats.base import damage
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.pickles.views import sizes
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Codec, Extent, Member, Tensor, row_major

Corner = tuple[int, ...]  # the index of a chunk's first value
UNWRITTEN = (
    "A loader would give the fill value there. The save was interrupted or files were lost, so save it again. If its "
    "writer leaves out chunks that equal the fill value, set `write_empty_chunks`."
)


class Decoder(NamedTuple):
    """Who decodes an array's chunks: `zstd` for our own reader, or a library, whose `decode` is given the settings."""

    library: str
    settings: tuple[object, ...] = ()


def numpy_dtype(name: str) -> DType | None:
    """Gives the dtype of just this name in NumPy. Those of under a byte are not read, since NumPy pads each value."""
    dtype = dtype_named(name)
    return dtype if dtype and dtype.bits >= 8 and dtype.numpy_name == name else None


class Grid:
    """Gathers the chunks of one array. Raises ValueError if no array has these shapes."""

    def __init__(self, name: str, dtype: DType, shape: object, chunk_shape: object) -> None:
        self.name, self.dtype, self.shape, self.chunk_shape = name, dtype, sizes(shape), sizes(chunk_shape)
        is_fit = len(self.shape) == len(self.chunk_shape) and (0 in self.shape or 0 not in self.chunk_shape)
        if not is_fit or not limits.is_possible(self.shape, dtype.size(1)):
            raise ValueError(f"has the shape {list(self.shape)} in chunks of {list(self.chunk_shape)}")
        self.axes = [range(0, length, step or 1) for length, step in zip(self.shape, self.chunk_shape, strict=True)]
        self.count, self.chunk_bytes = math.prod(map(len, self.axes)), dtype.size(math.prod(self.chunk_shape))
        self.strides = tuple(self.dtype.size(step) for step in row_major(self.chunk_shape))
        self.extents: dict[Corner, Extent] = {}
        self.flaw: Flaw | None = None
        self.padding = 0  # bytes that would be decoded for nothing, beyond what the stored ones can excuse

    def add(self, corner: Corner, part: FilePart, decoder: Decoder | None = None) -> None:
        """Takes a chunk's stored bytes, and who decodes them unless they are plain. It ignores one past the edge."""
        if any(start >= length for start, length in zip(corner, self.shape, strict=True)):
            return
        if not all(start in axis for start, axis in zip(corner, self.axes, strict=True)):
            self.spoil(damage(f"Its chunk at {list(corner)} lies between the places of chunks"))
            return
        ends = zip(corner, self.chunk_shape, self.shape, strict=True)
        box = tuple(range(start, min(start + step, length)) for start, step, length in ends)
        if not decoder and part.size != self.chunk_bytes:
            problem = f"Its chunk at {list(corner)} has {part.size:,} bytes, and its shape takes {self.chunk_bytes:,}"
            self.spoil(Flaw(Breach.TRUNCATED, problem) if part.size < self.chunk_bytes else damage(problem))
        extent = Extent(self._encoded(part, box, decoder), 0) if decoder else part.extent()
        is_dense = tuple(map(len, box))[1:] == self.chunk_shape[1:]
        self.extents[corner] = extent._replace(
            strides=None if is_dense else self.strides, box=box if self.count > 1 else None
        )

    def _encoded(self, part: FilePart, box: tuple[range, ...], decoder: Decoder) -> Member:
        """Gives a chunk as a member that ends with the last value in the box."""
        if decoder.library != "zstd" and self.chunk_bytes > limits.MAX_CHUNK_BYTES:
            raise limits.beyond(limits.MAX_CHUNK_BYTES, "bytes in a chunk that is decoded at once")
        self.padding += self.chunk_bytes - self.dtype.size(math.prod(map(len, box))) - limits.MAX_VIEWS * part.size
        if self.padding > limits.MAX_CHUNK_BYTES:
            raise limits.beyond(limits.MAX_CHUNK_BYTES, "bytes of padding in an array's compressed chunks")
        size = self.dtype.size(1) + sum((len(axis) - 1) * step for axis, step in zip(box, self.strides, strict=True))
        codec = Codec(decoder.library, decoder.settings, self.chunk_bytes)
        if not part.held:
            return part.member(size, codec)
        codec = codec._replace(stored=bytes(part.read(0, part.size)))
        return Member(part.version.path, part.version, 0, 0, size, codec, None)

    def spoil(self, flaw: Flaw) -> None:
        """Marks the array as unreadable. Only its first flaw is kept."""
        self.flaw = self.flaw or flaw._replace(tensor=self.name)

    def tensor(self, nowhere: Extent) -> Tensor:
        """Gives the array, which cannot be read if it has a `flaw`. A chunk that it lacks is one."""
        lacking = self.count - len(self.extents)
        if lacking:
            problem = f"{lacking:,} of its {self.count:,} chunks" if self.count > 1 else "Its values"
            verb = "was" if lacking == 1 < self.count else "were"
            self.spoil(Flaw(Breach.MISSING_SHARD, f"{problem} {verb} never written, or lost", advice=UNWRITTEN))
        extents = () if self.flaw else tuple(self.extents[corner] for corner in sorted(self.extents))
        return Tensor(self.name, self.dtype, self.shape, extents or (nowhere,), is_readable=not self.flaw)
