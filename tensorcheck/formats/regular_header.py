"""Reads a safetensors header quickly, if it is just as the library writes one. Others take the careful way."""

import math
from typing import Annotated

import msgspec

from tensorcheck.dtypes import SAFETENSORS_DTYPES, DType
from tensorcheck.formats import limits, strict_json
from tensorcheck.formats.base import Header
from tensorcheck.records.tensors import Extent, Source, Tensor

Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 56)]
Shape = tuple[Size, ...]
QUOTES = 10  # of a tensor: around its name, its dtype, and the three keys


class _TensorFields(msgspec.Struct, gc=False):
    """A tensor's entry. The defaults are for the metadata, which is read as one too."""

    dtype: str = ""
    shape: Shape = (0,) * (limits.MAX_RANK + 1)
    data_offsets: tuple[Size, Size] = (1, 0)


class _Metadata(msgspec.Struct):
    metadata: dict[str, str] | None = msgspec.field(default=None, name="__metadata__")


def read(text: bytes | bytearray, source: Source, data_start: int) -> tuple[Header, int] | None:
    """Gives the header, and where the data ends: 0 unless each tensor follows the one before it."""
    try:
        entries = msgspec.json.decode(text, type=dict[str, _TensorFields])
        has_metadata = entries.pop("__metadata__", None) is not None
        metadata = (msgspec.json.decode(text, type=_Metadata).metadata if has_metadata else None) or {}
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return None
    # A key that is repeated or unknown leaves no other trace than its quotes.
    quotes = text.count(b'"') - (text.replace(b"\\\\", b"").count(b'\\"') if b"\\" in text else 0)
    is_exact = quotes == QUOTES * len(entries) + 2 * has_metadata + 4 * len(metadata)
    if not is_exact or not 0 < len(entries) <= limits.MAX_TENSORS or strict_json.has_minus_zero(text):
        return None
    kinds: dict[tuple[str, Shape], tuple[DType, Shape, int] | None] = {}  # layers repeat them, so each is judged once
    tensors, end, is_in_order, new = [], 0, True, tuple.__new__
    for name, entry in entries.items():
        key = entry.dtype, entry.shape
        kind = kinds.get(key) or kinds.setdefault(key, _kind(*key))
        if kind is None:
            return None
        (dtype, shape, size), (start, stop) = kind, entry.data_offsets
        if stop - start != size:
            return None
        is_in_order, end = is_in_order and start == end, stop
        tensors.append(Tensor(name, dtype, shape, (new(Extent, (source, data_start + start, None, None)),)))
    return Header(tensors, metadata), data_start + end if is_in_order else 0


def _kind(dtype_name: str, shape: Shape) -> tuple[DType, Shape, int] | None:
    dtype = SAFETENSORS_DTYPES.get(dtype_name)
    if not dtype or len(shape) > limits.MAX_RANK or math.prod(filter(None, shape)) > 1 << 56:
        return None
    size, odd_bits = divmod(math.prod(shape) * dtype.bits, 8)
    return None if odd_bits else (dtype, shape, size)
