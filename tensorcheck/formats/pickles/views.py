"""A tensor as a view of some bytes: an offset, a shape and strides."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tensorcheck.dtypes import F4, DType
from tensorcheck.encodings.byte_order import BigEndian
from tensorcheck.formats import limits
from tensorcheck.records.tensors import Extent, Tensor, have_one_order, row_major


class UnreadableError(Exception):
    """An object is sound as far as can be told, but its values are not read. The message says what it is."""


def sizes(value: Any) -> tuple[int, ...]:
    """Raises ValueError unless it is a shape or strides."""
    if type(value) not in (tuple, list):
        raise ValueError("has a shape or strides that are not a list")
    if len(value) > limits.MAX_RANK:
        raise limits.beyond(limits.MAX_RANK, "axes in a tensor")
    if not all(type(number) is int and 0 <= number < 1 << 63 for number in value):
        raise ValueError("has a shape, strides or an offset that are not whole numbers from 0 up")
    return tuple(value)


def view(
    name: str, dtype: DType, place: Extent, room: int, first: int, shape: Sequence[int], steps: Sequence[int]
) -> Tensor:
    """Makes a tensor of a place that has `room` bytes, or raises ValueError if it does not fit.

    `first` and `steps` count values. An F4 value here is a pair in a byte.
    """
    width = max(dtype.size(1), 1)
    if len(steps) != len(shape):
        raise ValueError(f"has {len(shape)} axes and {len(steps)} strides")
    if 0 in shape:
        return Tensor(name, dtype, tuple(shape), (place,))
    reach, is_dense = _layout(tuple(shape), tuple(steps))
    if (stop := width * (first + reach)) > room:
        raise ValueError(f"needs {stop:,} bytes of a storage that has {room:,}")
    if dtype is F4:
        if not is_dense or not shape:
            raise UnreadableError("strided F4 values")
        shape = (*shape[:-1], 2 * shape[-1])
    strides = None if is_dense else tuple(width * step if n > 1 else 0 for n, step in zip(shape, steps, strict=True))
    return Tensor(name, dtype, tuple(shape), (Extent(place.source, place.offset + width * first, strides),))


@lru_cache(1024)
def _layout(shape: tuple[int, ...], steps: tuple[int, ...]) -> tuple[int, bool]:
    """Gives how many values a view stretches over, and whether it is dense."""
    reach = 1 + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
    return reach, have_one_order(shape, steps, row_major(shape))


def big_endian(tensor: Tensor) -> Tensor:
    if tensor.dtype.bits > 8:
        tensor.encoding = BigEndian(tensor.dtype)
    return tensor
