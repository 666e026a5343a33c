"""Joins the pieces that several ranks saved of one tensor."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from tensorcheck.formats import limits
from tensorcheck.records.tensors import Tensor

MAX_CUT_AXES = 6


class Piece(NamedTuple):
    offsets: tuple[int, ...]
    tensor: Tensor

    @property
    def box(self) -> tuple[range, ...]:
        return tuple(range(start, start + n) for start, n in zip(self.offsets, self.tensor.shape, strict=True))


def join(name: str, shape: tuple[int, ...], pieces: Sequence[Piece]) -> Tensor:
    """Joins pieces into a tensor, which is readable if they are, are alike, and cover it exactly once."""
    first, filled = pieces[0].tensor, sorted((p for p in pieces if p.tensor.count), key=lambda piece: piece.offsets)
    extents = tuple(piece.tensor.extents[0]._replace(box=piece.box) for piece in filled)
    is_sound = all(p.tensor.is_readable and p.tensor.dtype is first.dtype for p in filled) and covers(shape, filled)
    if len(extents) < 2:
        extents = (filled[0].tensor if filled else first).extents
    elif first.dtype.is_sub_byte:
        raise limits.beyond(1, "piece of an F4 tensor")
    return Tensor(name, first.dtype, shape, extents, first.encoding, is_sound)


def covers(shape: tuple[int, ...], pieces: Sequence[Piece]) -> bool:
    """Whether the pieces tile the shape: then their corners cancel, counted with signs as in inclusion-exclusion."""
    boxes = [piece.box for piece in pieces if piece.tensor.count]
    if not math.prod(shape):
        return not boxes
    axes = [axis for axis, length in enumerate(shape) if any(box[axis] != range(length) for box in boxes)]
    if len(axes) > MAX_CUT_AXES:
        raise limits.beyond(MAX_CUT_AXES, "axes along which a tensor is cut")
    corners: Counter[tuple[int, ...]] = Counter()
    for sign, box in ((-1, tuple(map(range, shape))), *((1, box) for box in boxes)):
        for ends in product((0, 1), repeat=len(axes)):
            corner = tuple(box[axis].stop if end else box[axis].start for axis, end in zip(axes, ends, strict=True))
            corners[corner] += -sign if sum(ends) % 2 else sign
    return not any(corners.values())
