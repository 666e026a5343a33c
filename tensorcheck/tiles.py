"""Cuts tensors in a file into boxes that fit a small buffer, so that operators can stream over them."""

import ctypes
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tensorcheck.devices.runtime.buffers import blank, view
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import F16, DType
from tensorcheck.formulas import COPY
from tensorcheck.records import Tensor
from tensorcheck.storage import Array, LocalFile

TILE_BYTES = 4 << 20
MAX_SLOTS = 1 << 15  # results of one tile
MAX_TILES = 256  # in a batch


class Tile(NamedTuple):
    """The part `box` of the tensor, which as a whole is the box `frame`. Its first value lies at `position`."""

    tensor: Tensor
    frame: Box
    box: Box
    position: int
    is_last: bool  # of the tiles that share its slots

    @property
    def length(self) -> int:
        return self.box.slots * self.box.length

    @property
    def size(self) -> int:
        return self.tensor.dtype.size(self.length)


def room(dtype: DType, size: int) -> int:
    """How many values can be read into a buffer."""
    return size // _loaded(dtype).size(1)


def cut(tensor: Tensor, frame: Box, most: int | None = None) -> Iterator[Tile]:
    """Tiles that share slots follow each other, and the slots come in row-major order."""
    most = most or room(tensor.dtype, TILE_BYTES)
    width = max(min(frame.inner, MAX_SLOTS), 1)
    rows = max(min(frame.length, most // width), 1)
    depth = min(most // (rows * width), MAX_SLOTS // width) if rows >= frame.length and width == frame.inner else 1
    for outer in range(0, frame.outer if frame.inner else 0, depth):
        for column in range(0, frame.inner, width):
            for top in range(0, frame.length or 1, rows):
                box = Box(
                    min(depth, frame.outer - outer), min(rows, frame.length - top), min(width, frame.inner - column)
                )
                position = (outer * frame.length + top) * frame.inner + column
                yield Tile(tensor, frame, box, position, top + rows >= frame.length)


def batches(tiles: Iterable[Tile]) -> Iterator[list[Tile]]:
    """Small tiles share a turn on a thread."""
    batch: list[Tile] = []
    size = slots = 0
    for tile in tiles:
        size, slots = size + tile.size, slots + tile.box.slots
        if batch and (size > TILE_BYTES or slots > MAX_SLOTS or len(batch) == MAX_TILES):
            yield batch
            batch, size, slots = [], tile.size, tile.box.slots
        batch.append(tile)
    if batch:
        yield batch


def read(file: LocalFile, tile: Tile, address: int) -> Array:
    """The tile's values, side by side at `address`."""
    dtype, box = _loaded(tile.tensor.dtype), tile.box
    runs, length = (1, tile.length) if box.inner == tile.frame.inner else (box.length, box.inner)
    for run in range(runs):
        position, place = tile.position + run * tile.frame.inner, address + dtype.size(run * length)
        if dtype is tile.tensor.dtype:
            file.fill(view(place, dtype.size(length)), tile.tensor.offset + dtype.size(position))
        else:
            _unpack(file, tile.tensor, position, length, place)
    return Array(address, dtype, (tile.length,), (dtype.size(1),), None, None, tile.tensor.name)


def _loaded(dtype: DType) -> DType:
    """A row of F4 or F6 values may start inside a byte, so they are spread out. F16 holds them exactly."""
    return F16 if dtype.bits < 8 else dtype


def _unpack(file: LocalFile, tensor: Tensor, position: int, length: int, address: int) -> None:
    from tensorcheck.devices.cpu.workspace import CpuWorkspace

    lead = position % 4  # any 4 values fill whole bytes
    count = min(lead + length + -(lead + length) % 4, tensor.count - position + lead)
    packed, spread = blank(tensor.dtype, count), blank(F16, count)
    file.fill(view(packed.address, tensor.dtype.size(count)), tensor.offset + tensor.dtype.size(position - lead))
    CpuWorkspace(1).apply(COPY, [packed], Box.whole(packed), spread)
    ctypes.memmove(address, spread.address + F16.size(lead), F16.size(length))
