"""NumPy's .npy format: a header that is a Python literal, and one array. `numpy.save` can append more to a file."""

import io
import math
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

from tensorcheck.dtypes import BF16, dtype_named
from tensorcheck.encodings.byte_order import BigEndian
from tensorcheck.errors import LimitError, TensorcheckError
from tensorcheck.formats import limits
from tensorcheck.formats.base import (
    Data,
    Format,
    Header,
    Names,
    Neighbourhood,
    OpenFile,
    Skipped,
    damage,
    ignored_tail,
    stem_of,
)
from tensorcheck.formats.limits import Budget
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Extent, Source, Tensor
from tensorcheck.words import counted

if TYPE_CHECKING:
    import numpy as np

    from tensorcheck.formats.archives import ZipMember
    from tensorcheck.formats.parts import FilePart

MAGIC = b"\x93NUMPY"
HEADER_KEYS = b"'fortran_order':", b"'shape': ("
MAX_RANK = 64
MAX_HEADER_BYTES = 10_012  # numpy.load refuses more
OTHER_KINDS = "SUMm"  # than numbers: strings and dates
_filters = threading.Lock()  # those of `warnings` belong to all threads


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    from tensorcheck.formats.parts import FilePart

    header, stem, offset, number = Header(names_tensors=False), stem_of(file), 0, 0
    budget = Budget()
    while offset < file.size:
        text = file.read(offset, MAX_HEADER_BYTES)
        if not text.startswith(MAGIC[: len(text)]):
            _add_tail(header, text, offset, file.size)
            break
        if number == limits.MAX_ARRAYS:
            raise limits.beyond(limits.MAX_ARRAYS, "arrays in a NumPy file")
        name = f"{stem}.{number}" if number else stem
        on_objects = partial(add_objects, header, budget, name, name if number else "", FilePart.whole(file))
        offset = add_array(header, name, text, file.version, offset, file.size, on_objects)
        number += 1
    Names().tell_apart(header.tensors)
    return header


def _add_tail(header: Header, text: bytes | bytearray, offset: int, size: int) -> None:
    """Reports bytes that follow an array and do not begin as another does."""
    if text.startswith(MAGIC[:2]) or any(key in text for key in HEADER_KEYS):
        header.flaws.append(damage(f"Another array follows near byte {offset:,}, and its start is damaged or shifted"))
    else:
        header.flaws.append(ignored_tail(size - offset, "last array", "numpy.load ignores"))
        header.surplus = size - offset


def add_array(
    header: Header,
    name: str,
    text: bytes | bytearray,
    source: Source,
    offset: int,
    size: int,
    on_objects: Callable[[int], int],
) -> int:
    """Adds the array that starts with `text`, at `offset` in a source of `size` bytes. Gives the offset of its end.

    `on_objects` does the same for an array of objects, from the offset of its pickle.
    """
    try:
        shape, is_fortran, kind, length = _parse_header(text)
    except EOFError:
        if offset + len(text) < size:
            raise limits.beyond(MAX_HEADER_BYTES, "bytes in an array's header") from None
        header.flaws.append(Flaw(Breach.TRUNCATED, "The file ends inside an array's header", name))
        return size
    except Exception as error:  # NumPy lets through whatever Python's tokeniser and parser raise
        problem, advice = f"Its header is damaged: {str(error)[:200]}", "Fetch or save the file again."
        header.flaws.append(Flaw(Breach.BAD_HEADER, problem, name, advice=advice))
        return size
    first = offset + length
    if kind.hasobject:
        return on_objects(first)
    stop = first + kind.itemsize * math.prod(shape)
    if stop > size:
        problem = f"The file lacks the last {counted(stop - size, 'byte')} of this array's {stop - first:,}"
        header.flaws.append(Flaw(Breach.TRUNCATED, problem, name))
    if dtype := dtype_named(kind.name):
        is_transposed = is_fortran and 0 not in shape and sum(length > 1 for length in shape) > 1
        strides = tuple(kind.itemsize * math.prod(shape[:axis]) for axis in range(len(shape)))
        extent = Extent(source, first, strides if is_transposed else None)
        encoding = BigEndian(dtype) if kind.byteorder == ">" else None
        header.tensors.append(Tensor(name, dtype, shape, (extent,), encoding, is_readable=stop <= size))
    else:
        is_unnamed = kind.kind == "V" and not kind.names
        hint = "; NumPy has no name for BF16 or FP8, so save those as safetensors" if is_unnamed else ""
        reason = f"{name}: its values are {kind.name}, which is not read{hint}"
        header.skipped.append(Skipped(reason, has_numbers=kind.kind not in OTHER_KINDS))
    return stop


def add_objects(
    header: Header, budget: Budget, name: str, prefix: str, holder: "FilePart | ZipMember", offset: int
) -> int:
    """Adds the arrays in an array of objects, which is a pickle at `offset`, and gives the pickle's end.

    Their names begin with `prefix`. A pickle past a limit is listed and not refused, since a million strings beside a
    model may be mere data.
    """
    from tensorcheck.formats.parts import FilePart
    from tensorcheck.formats.pickles.contents import describe
    from tensorcheck.formats.pickles.storages import Saved
    from tensorcheck.formats.pickles.unpickler import unpickle

    header.has_objects = True
    try:
        if not isinstance(holder, FilePart) and holder.is_deflated:
            budget.spend(0, holder.size)  # since it stays in memory
        part = holder if isinstance(holder, FilePart) else holder.contents()
        if not part:
            return holder.size  # it cannot be inflated, which its CRC shows
        pickle = unpickle(part, offset, budget)
        found = describe(Saved(pickle), part, budget, prefix)
    except LimitError as error:
        rest = " and any array after it" if isinstance(holder, FilePart) else ""
        header.skipped.append(Skipped(f"{name}{rest}: {error}", has_numbers=True))
        return holder.size
    header.include(found)
    header.names_tensors |= not prefix and bool(found.tensors) and found.names_tensors
    if pickle.error:
        header.flaws.append(pickle.flaw(part.size)._replace(tensor=name))
        return part.size
    if not found.tensors and not found.skipped:
        header.skipped.append(Skipped(f"{name}: its values are objects, and none is an array of numbers"))
    return pickle.end


def _parse_header(text: bytes | bytearray) -> "tuple[tuple[int, ...], bool, np.dtype[Any], int]":
    """Gives a shape, whether it is in Fortran order, a dtype, and the header's length. Raises EOFError if it is cut."""
    from ast import literal_eval

    from numpy.lib import format as npy

    if len(text) < npy.MAGIC_LEN:
        raise EOFError
    stream = io.BytesIO(text)
    major, minor = npy.read_magic(stream)
    if major not in (1, 2, 3) or minor:
        raise ValueError(f"it has the unknown version {major}.{minor}")
    start = npy.MAGIC_LEN + (2 if major == 1 else 4)
    stop = start + int.from_bytes(text[npy.MAGIC_LEN : start], "little")
    if stop > len(text):
        raise EOFError
    with _filters, warnings.catch_warnings(action="ignore"):  # about files that Python 2 wrote
        shape, is_fortran, kind = (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(stream)
        if major == 3:  # which has no public reader, and differs from 2 in being UTF-8 and never Python 2's
            literal_eval(text[start:stop].decode())
    are_lengths = all(type(length) is int and length >= 0 for length in shape)
    if not are_lengths or len(shape) > MAX_RANK or not limits.is_possible(shape, kind.itemsize):
        raise ValueError(f"no array has the shape {list(shape)}")
    return shape, is_fortran, kind, stop


def write(out: BinaryIO, tensors: Sequence[Tensor], data: Data, metadata: Mapping[str, str]) -> None:
    from numpy import dtype
    from numpy.lib import format as npy

    for tensor in tensors:
        if tensor.dtype is BF16:
            raise TensorcheckError(
                f"NumPy's formats cannot hold {tensor.name}, which is BF16; name a .safetensors file"
            )
        described = {"descr": dtype(tensor.dtype.numpy_name).str, "fortran_order": False, "shape": tensor.shape}
        npy.write_array_header_1_0(out, described)
        out.writelines(data(tensor))


FORMAT = Format("a .npy file", (".npy",), lambda start: start.startswith(MAGIC), read_file, write)
