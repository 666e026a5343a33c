"""Gathers the values of a tensor that is strided, or that lies in several boxes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorcheck.records.tensors import Extent, Source, Tensor, boxes_of, have_one_order, row_major
from tensorcheck.storage.spool import TemporaryFile

MAX_READ, MAX_WASTE = 1 << 20, 16 << 10  # bytes in one read, and those of them that are cheaper than another read
SLAB_BYTES = 16 << 20
LINE_BYTES, CONFLICT_BYTES = 64, 1024

Box = tuple[range, ...]
Fill = Callable[[Source, memoryview, int], None]  # a buffer, from an offset


def gather(fill: Fill, tensor: Tensor, first: int, out: memoryview) -> None:
    """Fills `out` with the tensor's stored values in row-major order, from the position `first` on."""
    shape, word = tensor.shape, _word(tensor)
    rest = np.frombuffer(out, word)
    for box in boxes_of(shape, first, first + len(rest)):
        count = math.prod(map(len, box))
        top, bottom = box[0].start, box[0].stop
        for extent in (e for e in tensor.extents if not e.box or (e.box[0].start < bottom and top < e.box[0].stop)):
            _copy_overlap(fill, extent, shape, box, rest[:count].reshape([len(axis) for axis in box]))
        rest = rest[count:]


def regroup(fill: Fill, tensor: Tensor) -> Tensor:
    """Copies a strided tensor to a temporary file, reading it once in the order of its bytes.

    Each slab becomes a row-major box. So a range of rows takes one read of each slab, and not one of each column.
    """
    shape, word, (extent,) = tensor.shape, _word(tensor), tensor.extents
    strides = extent.strides or ()
    axes = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    stored, count, most = [shape[axis] for axis in axes], math.prod(shape), SLAB_BYTES // word.itemsize
    row = next(size for axis in range(len(stored) + 1) if (size := math.prod(stored[axis:])) <= most)
    file, extents = TemporaryFile(tensor.path or ""), []
    step = most - most % row
    for first in range(0, count, step):
        for part in boxes_of(stored, first, min(first + step, count)):
            box = tuple(part[axes.index(axis)] for axis in range(len(shape)))
            slab = np.empty([len(axis) for axis in box], word)
            _copy_overlap(fill, extent, shape, box, slab)
            extents.append(Extent(file, file.append(slab.data), None, box if slab.size < count else None))
    return replace(tensor, extents=tuple(extents))


def _word(tensor: Tensor) -> "np.dtype[Any]":
    """A type as wide as one stored value. Copies keep every bit of it."""
    width = tensor.bytes_for(1)
    return np.dtype(np.complex128 if width == 16 else f"u{width}")


def _copy_overlap(fill: Fill, extent: Extent, shape: Sequence[int], box: Box, out: NDArray[Any]) -> None:
    """Copies what the extent holds of a box into its place in `out`, which has the box's shape."""
    held = extent.box or tuple(map(range, shape))
    common = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(held, box, strict=True)]
    if all(common):
        strides = extent.strides or [out.itemsize * step for step in row_major([len(axis) for axis in held])]
        skipped = sum((c.start - h.start) * stride for c, h, stride in zip(common, held, strides, strict=True))
        place = tuple(slice(c.start - b.start, c.stop - b.start) for c, b in zip(common, box, strict=True))
        _copy(fill, extent.source, extent.offset + skipped, strides, out[place])


def _copy(fill: Fill, source: Source, offset: int, strides: Sequence[int], out: NDArray[Any]) -> None:
    """Reads a strided view at once if its bytes are few and close together, and else halves its longest stride."""
    span = out.itemsize + sum((length - 1) * stride for length, stride in zip(out.shape, strides, strict=True))
    axis = max(range(out.ndim), key=lambda axis: strides[axis] if out.shape[axis] > 1 else -1)
    if out.flags.c_contiguous and have_one_order(out.shape, strides, out.strides):
        fill(source, out.reshape(-1).view(np.uint8).data, offset)
    elif span <= min(MAX_READ, out.nbytes + MAX_WASTE * out.shape[axis]):
        data = memoryview(bytearray(span))
        fill(source, data, offset)
        _assign(out, np.ndarray(out.shape, out.dtype, data, strides=strides))
    else:
        low, high = np.split(out, [out.shape[axis] // 2], axis)
        _copy(fill, source, offset, strides, low)
        _copy(fill, source, offset + low.shape[axis] * strides[axis], strides, high)


def _assign(out: NDArray[Any], view: NDArray[Any]) -> None:
    """Copies a view. Values a power of two apart fall into one set of the cache, so they go by way of padded rows."""
    if view.ndim == 2 and view.strides[0] == view.itemsize and view.strides[1] % CONFLICT_BYTES == 0:
        padded = np.empty((view.shape[1], view.shape[0] + LINE_BYTES // view.itemsize), view.dtype)[:, : view.shape[0]]
        padded[...] = view.T
        view = padded.T
    out[...] = view
