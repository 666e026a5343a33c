"""Writes some of a tensor's values into the copy, wherever its strides put them."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tensorcheck.commands.repair.copies import PAGE, Copy
from tensorcheck.commands.repair.file_bytes import read_at
from tensorcheck.commands.repair.source import Unavailable
from tensorcheck.devices.cpu.workspace import CpuWorkspace
from tensorcheck.devices.runtime.buffers import blank
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import ARITHMETIC
from tensorcheck.execution.values import Values
from tensorcheck.formulas import COPY
from tensorcheck.records.tensors import Extent, Tensor, row_major
from tensorcheck.storage.copying import EditedVersion

PIECE = 1 << 18  # values
MAX_WRITE = 1 << 20

Numbers = NDArray[np.intp]
Rows = NDArray[np.uint8]  # the bytes of some units, one to a row


class Patch:
    """A tensor of the copy, in the order of its bytes, as a row of units.

    A unit is the least that can be written: a value, the F4 or F6 values that fill whole bytes, or a GGUF block.
    """

    def __init__(self, copy: Copy, tensor: Tensor) -> None:
        self.copy, self.original, self.axes = copy, tensor, tensor.stored_axes()
        file, self.span = tensor.bytes_in(tensor.extents[0])
        self.path, self.start, stored = file.path or "", self.span.start, tensor.as_stored()
        extent = Extent(EditedVersion(self.path), self.start, stored.extents[0].strides)
        self.tensor = replace(stored, extents=(extent,))
        self.unit_values = tensor.encoding.block_values if tensor.encoding else 8 // math.gcd(tensor.dtype.bits, 8)
        self.unit_bytes, self.units = tensor.bytes_for(self.unit_values), tensor.count // self.unit_values

    def offsets(self, units: Numbers) -> Numbers:
        if (strides := self.tensor.extents[0].strides) is None:
            return self.start + units * self.unit_bytes
        return np.array(strides) @ np.unravel_index(units, self.tensor.shape) + self.start  # type: ignore[no-any-return]

    def offset_of(self, index: tuple[int, ...]) -> int:
        stored = [index[axis] for axis in self.axes] if self.axes else index
        position = sum(i * step for i, step in zip(stored, row_major(self.tensor.shape), strict=True))
        return int(self.offsets(np.array([position // self.unit_values]))[0])

    def index_of(self, unit: int) -> tuple[int, ...]:
        index = self.tensor.index(unit * self.unit_values)
        return tuple(index[self.axes.index(axis)] for axis in range(len(index))) if self.axes else index

    def units_in(self, span: range) -> Iterator[Numbers]:
        """Gives the units that have a byte in the span, a few at a time."""
        first, stop, step = 0, self.units, PIECE // self.unit_values
        if self.tensor.is_dense:
            first = max((span.start - self.start) // self.unit_bytes, 0)
            stop = min(-((self.start - span.stop) // self.unit_bytes), stop)
        for start in range(first, stop, step):
            units = np.arange(start, min(start + step, stop))
            offsets = self.offsets(units)
            inside = units[(span.start < offsets + self.unit_bytes) & (offsets < span.stop)]
            if len(inside):
                yield inside

    def swap(self, units: Numbers, rows: Rows) -> Rows:
        """Writes the units, and gives what they were. Neighbours share a write."""
        offsets, unit = self.offsets(units), np.dtype((np.void, self.unit_bytes))
        order, new, old = np.argsort(offsets, kind="stable"), rows.reshape(-1).view(unit), np.empty(len(units), unit)
        is_apart = (np.diff(offsets[order]) > PAGE) | (np.diff(offsets[order] // MAX_WRITE) > 0)
        for group in np.split(order, np.flatnonzero(is_apart) + 1):
            span = range(int(offsets[group[0]]), int(offsets[group[-1]]) + self.unit_bytes)
            before = read_at(self.path, span)
            data = before.copy()
            stored = np.frombuffer(data, unit)
            places = (offsets[group] - span.start) // self.unit_bytes
            old[group], stored[places] = stored[places], new[group]
            if data != before:
                self.copy.write(self.path, span.start, data)
        return old.view(np.uint8).reshape(rows.shape)


class Replacement:
    """A tensor of SOURCE, which gives its values in the order and the dtype of a patch."""

    def __init__(self, patch: Patch, tensor: Tensor) -> None:
        own = patch.tensor
        self.is_alike = (tensor.type_name, type(tensor.encoding)) == (own.type_name, type(own.encoding))
        is_convertible = not own.encoding and {own.dtype, tensor.dtype} <= ARITHMETIC
        if not (self.is_alike or is_convertible) or (patch.axes and tensor.bytes_for(1) != tensor.dtype.size(1)):
            raise Unavailable(f"SOURCE's tensor is {tensor.type_name}, which cannot be stored as this one is")
        self.patch, self.tensor = patch, _permuted(tensor, patch.axes) if patch.axes else tensor

    def rows(self, units: Numbers) -> Rows:
        """Gives the bytes of some units, which must be in rising order and close enough to be read at once."""
        first, count = int(units[0]), int(units[-1] - units[0]) + 1
        return np.frombuffer(self._units(first, count), np.uint8).reshape(count, self.patch.unit_bytes)[units - first]

    def read(self, span: range) -> bytearray:
        """Gives the bytes that the patch's tensor would have at these offsets of its file."""
        first, skipped = divmod(span.start - self.patch.start, self.patch.unit_bytes)
        data = self._units(first, -(-(span.stop - self.patch.start) // self.patch.unit_bytes) - first)
        return data if len(data) == len(span) else data[skipped : skipped + len(span)]

    def _units(self, first: int, count: int) -> bytearray:
        patch = self.patch
        with Values() as values:
            if self.is_alike:
                data = bytearray(count * patch.unit_bytes)
                values.fill_blocks(self.tensor, first * patch.unit_values, memoryview(data))
                return data
            given, rounded = blank(self.tensor.dtype, count), blank(patch.tensor.dtype, count)
            values.read(self.tensor, first, count, given.address)
        CpuWorkspace(1).apply(COPY, [given], Box.whole(given), rounded)
        return bytearray(memoryview(rounded.owner).cast("B")[: count * patch.unit_bytes])


def _permuted(tensor: Tensor, axes: list[int]) -> Tensor:
    def turned(extent: Extent) -> Extent:
        shape = list(map(len, extent.box)) if extent.box else tensor.shape
        strides = extent.strides or [tensor.bytes_for(step) for step in row_major(shape)]
        box = extent.box and tuple(extent.box[axis] for axis in axes)
        return extent._replace(strides=tuple(strides[axis] for axis in axes), box=box)

    if tensor.stored_axes() == axes:
        return tensor.as_stored()
    return replace(tensor, shape=tuple(tensor.shape[axis] for axis in axes), extents=tuple(map(turned, tensor.extents)))
