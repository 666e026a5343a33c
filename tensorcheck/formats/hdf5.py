"""HDF5, in which Keras keeps weights. h5py says where each dataset lies, and we read those that are plain."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorcheck import libraries
from tensorcheck.dtypes import dtype_named
from tensorcheck.formats import impostors, limits
from tensorcheck.formats.base import Header, Names, Neighbourhood, OpenFile, Skipped, cut_off, damage, ignored_tail
from tensorcheck.formats.grid import Corner, Decoder, Grid
from tensorcheck.formats.parts import FilePart
from tensorcheck.formats.pickles.views import big_endian
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Purpose

SIGNATURE = b"\x89HDF\r\n\x1a\n"
# By the version of the superblock: where it gives the size of an address, and where its addresses begin.
SUPERBLOCKS = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}
PURPOSES = {"optimizer": Purpose.OPTIMIZER, "optimizer_weights": Purpose.OPTIMIZER, "metrics": Purpose.LOG}  # Keras's


class Dataset(NamedTuple):
    """As h5py describes it. A contiguous one is its own one chunk."""

    way: tuple[str, ...]
    unread: str | None = None  # why
    has_numbers: bool = True
    is_lost: bool = False  # its group lists it, and lacks it
    dtype: str = ""
    shape: tuple[int, ...] = ()
    is_big_endian: bool = False
    data: bytes | None = None  # if it lies in its header
    chunk_shape: tuple[int, ...] | None = None
    chunks: Sequence[tuple[Corner, int, int, int]] = ()  # each with a bit for each skipped filter, its offset and size
    filters: tuple[object, ...] = ()


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    block = _superblock(file)
    if not block:
        return impostors.header_of("an HDF5 file", start)
    end = _stated_size(block)
    if end is None:
        return Header(
            flaws=[Flaw(Breach.TRUNCATED, f"The file ends after {file.size:,} bytes, inside its first header")]
        )
    if end > file.size:
        return Header(flaws=[cut_off("The file", file.size, end, ())])
    bounds = limits.MAX_ARRAYS, limits.MAX_NESTING
    try:
        metadata, top_names, records = libraries.call("h5py", "describe", file.read, file.size, *bounds)
    except libraries.RefusedError as error:
        return Header(flaws=[damage(f"h5py cannot read it: {error}")])
    header, names = Header(metadata=metadata, top_names=top_names), Names()
    for dataset in (Dataset(**record) for record in records):
        name = names.unique(".".join(dataset.way))
        try:
            _add(header, FilePart.whole(file), name, dataset)
        except ValueError as error:
            header.flaws.append(damage(f"It {error}", name))
    header.tensors.sort(key=lambda tensor: tensor.bytes_in(tensor.extents[0])[1].start)
    if 0 < end < file.size:
        header.flaws.append(ignored_tail(file.size - end, "stated end", "h5py ignores"))
    if not records:
        header.flaws.append(Flaw(Breach.NO_TENSORS, "The file is well formed, but holds no datasets"))
    limits.check_views(header.tensors, file.size)
    return header


def _superblock(file: OpenFile) -> bytes:
    """Gives the first header, or nothing. It may follow a block of the user's, whose size is a power of two."""
    for offset in 0, *(1 << power for power in range(9, file.size.bit_length())):
        block = bytes(file.read(offset, 256))
        if block.startswith(SIGNATURE):
            return block
    return b""


def _stated_size(block: bytes) -> int | None:
    """Gives the file's size from the superblock, or None if that is cut off. It is 0 if its place is unknown."""
    if len(block) < 16:
        return None
    if block[8] not in SUPERBLOCKS:
        return 0
    place, first = SUPERBLOCKS[block[8]]
    width = block[place]
    address = block[first + 2 * width : first + 3 * width]
    if len(address) < width:
        return None
    return int.from_bytes(address, "little") if width in (2, 4, 8) else 0


def _add(header: Header, whole: FilePart, name: str, dataset: Dataset) -> None:
    """Adds a dataset to the header, or raises ValueError with what is wrong with it."""
    if dataset.is_lost:
        raise ValueError("is absent, although its group lists it")
    dtype = dtype_named(dataset.dtype)
    if not dtype:
        reason = dataset.unread or f"its values are {dataset.dtype}, which is not read"
        header.skipped.append(Skipped(f"{name}: {reason}", dataset.has_numbers))
        return
    grid = Grid(name, dtype, dataset.shape, dataset.chunk_shape or dataset.shape)
    if dataset.data:
        grid.add((0,) * len(grid.shape), whole.holding(dataset.data))
    for corner, skipped, offset, size in dataset.chunks:
        if offset is None or offset + size > whole.size:
            raise ValueError("has values that would lie past the end of the file")
        filters = tuple(own for number, own in enumerate(dataset.filters) if not skipped >> number & 1)
        decoder = Decoder("h5py", (grid.chunk_shape, dtype.size(1), filters)) if filters else None
        grid.add(corner, whole.part(offset, size), decoder)
    tensor = grid.tensor(whole.extent())
    tensor.purpose = PURPOSES.get(dataset.way[0], Purpose.UNKNOWN)
    header.tensors.append(big_endian(tensor) if dataset.is_big_endian else tensor)
    header.flaws += filter(None, [grid.flaw])
