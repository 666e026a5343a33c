"""The safetensors format: an 8-byte little-endian length, that many bytes of JSON, and then the data.

A file has no flaw here exactly when the safetensors library opens it, with three exceptions that the library lets
through: a repeated tensor name, a file without tensors, and some numbers at the very end of float64's range.
"""

import itertools
import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, BinaryIO

from tensorcheck.dtypes import SAFETENSORS_DTYPES, DType, dtype_named
from tensorcheck.formats import impostors, limits, strict_json
from tensorcheck.formats.base import Data, Format, Header, Neighbourhood, OpenFile, cut_off
from tensorcheck.records import Flaw
from tensorcheck.records.tensors import Extent, Tensor
from tensorcheck.words import counted

PREFIX_BYTES = 8
MAX_HEADER_BYTES = 100_000_000
LARGE_HEADER_BYTES, MANY_HEADERS = 40_000, 100  # from either of which on the quick way pays for its import
_headers_read = itertools.count()
METADATA = "__metadata__"
FIELDS = ("dtype", "shape", "data_offsets")
_FIELDS_OF: Callable[[Any], Sequence[Any]] = itemgetter(*FIELDS)
LIMIT = 1 << 64  # on any integer, and on a tensor's count of values and of bits


def recognises(start: bytes) -> bool:
    length = int.from_bytes(start[:PREFIX_BYTES], "little")
    return 0 < length <= MAX_HEADER_BYTES and start[PREFIX_BYTES:].lstrip().startswith(b"{")


EMPTY_FILE = Flaw("no-tensors", "The file is well formed, but holds no tensors")


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    length = int.from_bytes(start[:PREFIX_BYTES], "little")
    if flaw := _check_frame(start, length, file.size):
        return Header(flaws=[flaw])
    data_start = PREFIX_BYTES + length
    text = start[PREFIX_BYTES:data_start] if data_start <= len(start) else file.read(PREFIX_BYTES, length)
    limits.check_header(text)
    if length >= LARGE_HEADER_BYTES or next(_headers_read) >= MANY_HEADERS:
        from tensorcheck.formats import regular_header

        if regular := regular_header.read(text, file.version, data_start):
            header, data_end = regular
            if data_end != file.size:
                _check_coverage(header, data_start, file.size, all_known=True)
            return header
    try:
        entries = strict_json.parse(text)
        if not isinstance(entries, dict):
            raise ValueError("is not a JSON object")
    except ValueError as error:
        return Header(flaws=[Flaw("bad-header", f"The header {error}")])

    del text
    count = len(entries) - (METADATA in entries)
    if count > limits.MAX_TENSORS:
        raise limits.beyond(limits.MAX_TENSORS, "tensors")
    header, source = Header(), file.version
    shapes: dict[tuple[int, ...], tuple[int, ...]] = {}  # layers repeat their shapes, so each is kept once
    for name in strict_json.repeated_keys(entries):
        header.flaws.append(Flaw("bad-header", "The header has more than one entry of this name", name))
    for name, entry in entries.items():
        try:
            if name == METADATA:
                header.metadata = _metadata(entry)
            else:
                dtype, shape, offset = _described(entry)
                extent = Extent(source, data_start + offset)
                header.tensors.append(Tensor(name, dtype, shapes.setdefault(shape, shape), (extent,)))
        except ValueError as error:
            header.flaws.append(Flaw("bad-header", f"The header's entry {error}", name))
    if not count:
        header.flaws.append(EMPTY_FILE)
    _check_coverage(header, data_start, file.size, all_known=len(header.tensors) == count)
    return header


def write(out: BinaryIO, tensors: Sequence[Tensor], data: Data, metadata: Mapping[str, str]) -> None:
    """Writes one tensor at a time. The safetensors library needs all the data in memory."""
    entries: dict[str, object] = {METADATA: metadata}
    end = 0
    for tensor in tensors:
        start, end = end, end + tensor.dtype.size(tensor.count)
        entries[tensor.name] = dict(zip(FIELDS, (tensor.dtype.name, tensor.shape, (start, end)), strict=True))
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    out.write(len(text).to_bytes(PREFIX_BYTES, "little") + text)
    for tensor in tensors:
        out.writelines(data(tensor))


def _check_frame(start: bytes, length: int, size: int) -> Flaw | None:
    has_length = size >= PREFIX_BYTES and 0 < length <= MAX_HEADER_BYTES
    has_header = has_length and start[PREFIX_BYTES:].lstrip()[:1] in (b"{", b"")
    if not has_header and (kind := impostors.identify(start)):
        return Flaw("not-safetensors", f"This is {kind}")
    if not has_length:
        if start.startswith(b'{"', PREFIX_BYTES):
            return Flaw(
                "bad-header", f"The header's length is given as {length:,} bytes, not 2 to {MAX_HEADER_BYTES:,}"
            )
        shown = repr(start[:40])[1:]
        return Flaw("not-safetensors", f"The file does not begin with a header's length, but with {shown}")
    if size < PREFIX_BYTES + length:
        missing = PREFIX_BYTES + length - size
        return Flaw(
            "truncated", f"The file ends inside its header: {_bytes(missing)} of it and all the data are missing"
        )
    return None


def _metadata(entry: Any) -> dict[str, str]:
    if entry is None:
        return {}
    if not isinstance(entry, dict) or not all(isinstance(value, str) for _, value in strict_json.pairs(entry)):
        raise ValueError("is not a map from strings to strings")
    return dict(entry)


def _described(entry: Any) -> tuple[DType, tuple[int, ...], int]:
    """Gives an entry's dtype, its shape, and its offset into the data."""
    dtype_name, shape, offsets = _fields(entry)
    dtype = _dtype(dtype_name)
    if type(shape) is list and len(shape) > limits.MAX_RANK:
        raise limits.beyond(limits.MAX_RANK, "axes in a tensor")
    if not _are_sizes(shape):
        raise ValueError(f"has the shape {_brief(shape)}, which is not a list of whole numbers from 0 up")
    if not _are_sizes(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise ValueError(f"has the data_offsets {_brief(offsets)}, which are not a start and an end")
    count = 1
    for length in shape:
        count *= length
        if count >= LIMIT:
            break
    bits, size = count * dtype.bits, offsets[1] - offsets[0]
    if bits >= LIMIT:
        raise ValueError(f"has the shape {_brief(shape)}, which is too large for any file")
    if bits % 8:
        raise ValueError(f"has {count:,} {dtype.name} values, which do not fill whole bytes")
    if bits // 8 != size:
        raise ValueError(f"gives {_bytes(size)} to {dtype.name} {_brief(shape)}, which takes {bits // 8:,}")
    return dtype, tuple(shape), offsets[0]


def _fields(entry: Any) -> Sequence[Any]:
    if isinstance(entry, list) and len(entry) == len(FIELDS):
        return entry
    if not isinstance(entry, dict):
        raise ValueError(f"is {_brief(entry)}, not an object with {', '.join(FIELDS)}")
    if type(entry) is not dict or len(entry) != len(FIELDS):
        strict_json.check(entry, depth=2)
        if repeated := [key for key in strict_json.repeated_keys(entry) if key in FIELDS]:
            raise ValueError(f"has more than one {repeated[0]}")
    try:
        return _FIELDS_OF(entry)
    except KeyError as error:
        raise ValueError(f"has no {error.args[0]}") from None


def _dtype(name: Any) -> DType:
    if type(name) is dict and list(name.values()) == [None]:  # the library also takes {"F32": null}
        (name,) = name
    if isinstance(name, str) and name in SAFETENSORS_DTYPES:
        return SAFETENSORS_DTYPES[name]
    meant = dtype_named(_brief(name).strip("'"))
    hint = f", which loaders know only as {meant.name}" if meant and meant.name in SAFETENSORS_DTYPES else ""
    raise ValueError(f"has the unknown dtype {_brief(name)}{hint}")


def _are_sizes(value: Any) -> bool:
    if type(value) is not list:
        return False
    for number in value:  # noqa: SIM110  # `all` is slower
        if type(number) is not int or not 0 <= number < LIMIT:
            return False
    return True


def _check_coverage(header: Header, data_start: int, size: int, all_known: bool) -> None:
    """Checks that the tensors tile the data exactly. A gap is not reported if a bad entry may account for it."""
    spans = [(tensor.extents[0].offset, tensor.size, i) for i, tensor in enumerate(header.tensors)]
    spans.sort()
    header.tensors = [header.tensors[i] for _, _, i in spans]
    end, last, cut = data_start, "", []
    for tensor, (offset, length, _) in zip(header.tensors, spans, strict=True):
        if offset < end:
            header.flaws.append(Flaw("bad-header", f"Its data starts inside that of {_brief(last)}", tensor.name))
            tensor.is_readable = False
        elif offset > end and all_known:
            problem = f"Its data follows a gap of {_bytes(offset - end)} that no tensor covers"
            header.flaws.append(Flaw("bad-header", problem, tensor.name))
        if offset + length > size:
            cut.append(tensor.name)
            tensor.is_readable = False
        if offset + length > end:
            end, last = offset + length, tensor.name
    if cut:
        header.flaws.append(cut_off("The file", size, end, cut))
    elif end < size and all_known:
        header.surplus = size - end
        header.flaws.append(Flaw("trailing-bytes", f"The file goes on for {_bytes(size - end)} after its last tensor"))


def _bytes(count: int) -> str:
    return counted(count, "byte")


def _brief(value: Any) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring, shortener.maxlevel = 120, 2
    return shortener.repr(value)


FORMAT = Format("a safetensors file", (".safetensors", ".sft"), recognises, read_file, write)
