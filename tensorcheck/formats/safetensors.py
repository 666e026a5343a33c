"""The safetensors format: an 8-byte little-endian length, that many bytes of JSON, and then the data.

A file has no flaw here exactly when the safetensors library opens it, with three exceptions that the library lets
through: a repeated tensor name, a file without tensors, and some numbers at the very end of float64's range.
"""

import itertools
import json
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from tensorcheck.dtypes import SAFETENSORS_DTYPES, DType, dtype_named
from tensorcheck.formats import impostors, limits, strict_json
from tensorcheck.formats.base import Data, Format, Header, Neighbourhood, OpenFile, cut_off
from tensorcheck.records import Breach, Flaw
from tensorcheck.records.tensors import Extent, Source, Tensor
from tensorcheck.words import counted

if TYPE_CHECKING:
    from tensorcheck.formats.quick_json import TensorEntry

PREFIX_BYTES = 8
MAX_HEADER_BYTES = 100_000_000
LARGE_HEADER_BYTES, MANY_HEADERS = 40_000, 100  # from either of which on `quick_json` pays for its import
_headers_read = itertools.count()
METADATA = "__metadata__"
LIMIT = 1 << 64  # on any integer, and on a tensor's count of values and of bits
EMPTY_FILE = Flaw(Breach.NO_TENSORS, "The file is well formed, but holds no tensors")

Shape = tuple[int, ...]
Entries = Iterable[tuple[str, "_Entry | TensorEntry"]]  # each with its tensor's name


class _Entry(NamedTuple):
    dtype: str
    shape: Shape
    data_offsets: Sequence[int]


FIELDS = _Entry._fields
_FIELDS_OF: Callable[[Any], Sequence[Any]] = itemgetter(*FIELDS)


def recognises(start: bytes) -> bool:
    return _has_a_length(start) and start[PREFIX_BYTES:].lstrip().startswith(b"{")


def _length(start: bytes) -> int:
    return int.from_bytes(start[:PREFIX_BYTES], "little")


def _has_a_length(start: bytes) -> bool:
    return len(start) >= PREFIX_BYTES and 0 < _length(start) <= MAX_HEADER_BYTES


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    length = _length(start)
    if flaw := _check_start(start, length):
        return Header(flaws=[flaw])
    data_start = PREFIX_BYTES + length
    if file.size < data_start:
        missing = _bytes(data_start - file.size)
        problem = f"The file ends inside its header: {missing} of it and all the data are missing"
        return Header(flaws=[Flaw(Breach.TRUNCATED, problem)])
    text = start[PREFIX_BYTES:data_start] if data_start <= len(start) else file.read(PREFIX_BYTES, length)
    limits.check_header(text)
    header = Header()
    try:
        count, entries = _decode(text, header)
    except ValueError as error:
        return Header(flaws=[Flaw(Breach.BAD_HEADER, f"The header {error}")])
    del text
    if count > limits.MAX_TENSORS:
        raise limits.beyond(limits.MAX_TENSORS, "tensors")
    data_end = _add_tensors(header, entries, file.version, data_start)
    if not count:
        header.flaws.append(EMPTY_FILE)
    if data_end != file.size:  # else the tensors tile the data in their order, and need no sort to show it
        _check_coverage(header, data_start, file.size, all_known=len(header.tensors) == count)
    return header


def _decode(text: bytes | bytearray, header: Header) -> tuple[int, Entries]:
    """Counts the tensors and gives their entries. The header gets the metadata, and the flaws in the spelling."""
    if len(text) >= LARGE_HEADER_BYTES or next(_headers_read) >= MANY_HEADERS:
        from tensorcheck.formats import quick_json

        if decoded := quick_json.decode(text, METADATA):
            entries, header.metadata = decoded
            return len(entries), entries.items()
    members = strict_json.parse(text)
    if not isinstance(members, dict):
        raise ValueError("is not a JSON object")
    for name in strict_json.repeated_keys(members):
        header.flaws.append(Flaw(Breach.BAD_HEADER, "The header has more than one entry of this name", name))
    return len(members) - (METADATA in members), _entries_among(members, header)


def _entries_among(members: Mapping[str, Any], header: Header) -> Entries:
    for name, member in members.items():
        try:
            if name == METADATA:
                header.metadata = _metadata(member)
            else:
                yield name, _entry(member)
        except ValueError as error:
            header.flaws.append(_bad_entry(name, error))


def _add_tensors(header: Header, entries: Entries, source: Source, data_start: int) -> int | None:
    """Validates each entry, however it was decoded. Gives the end of the data, if each tensor follows the last."""
    kinds: dict[tuple[str, Shape], tuple[DType, Shape, int]] = {}  # layers repeat them, so each is judged once
    tensors, end, is_in_order = header.tensors, 0, True
    new = tuple.__new__  # which is twice as quick as a NamedTuple's own
    for name, entry in entries:
        key = entry.dtype, entry.shape
        start, stop = entry.data_offsets
        try:
            dtype, shape, size = kinds.get(key) or kinds.setdefault(key, _kind(*key))
            if stop - start != size:
                raise ValueError(
                    f"has the data_offsets [{start}, {stop}] for {dtype.name} {_brief(list(shape))}, which takes"
                    f" {_bytes(size)}"
                )
        except ValueError as error:
            header.flaws.append(_bad_entry(name, error))
            continue
        is_in_order, end = is_in_order and start == end, stop
        tensors.append(Tensor(name, dtype, shape, (new(Extent, (source, data_start + start, None, None)),)))
    return data_start + end if is_in_order else None


def _kind(dtype_name: str, shape: Shape) -> tuple[DType, Shape, int]:
    """Gives the dtype, the shape and the size in bytes. Raises ValueError if no tensor can have them."""
    dtype = SAFETENSORS_DTYPES.get(dtype_name)
    if not dtype:
        meant = dtype_named(dtype_name)
        hint = f", which loaders know only as {meant.name}" if meant and meant.name in SAFETENSORS_DTYPES else ""
        raise ValueError(f"has the unknown dtype {_brief(dtype_name)}{hint}")
    if len(shape) > limits.MAX_RANK:
        raise limits.beyond(limits.MAX_RANK, "axes in a tensor")
    count = math.prod(shape)
    is_too_large = count * dtype.bits >= LIMIT or math.prod(itertools.takewhile(bool, shape)) >= LIMIT
    if is_too_large:  # the library's product may overflow before it meets a 0
        raise ValueError(f"has the shape {_brief(list(shape))}, which is too large for any file")
    if count * dtype.bits % 8:
        raise ValueError(f"has {count:,} {dtype.name} values, which do not fill whole bytes")
    return dtype, shape, dtype.size(count)


def _bad_entry(name: str, error: ValueError) -> Flaw:
    return Flaw(Breach.BAD_HEADER, f"The header's entry {error}", name)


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


def _check_start(start: bytes, length: int) -> Flaw | None:
    has_length = _has_a_length(start)
    is_blank = has_length and not start[PREFIX_BYTES:].strip()  # as when it was cut before its header
    if not recognises(start) and not is_blank and (kind := impostors.identify(start)):
        return Flaw(Breach.NOT_SAFETENSORS, f"This is {kind}")
    if not has_length:
        if start.startswith(b'{"', PREFIX_BYTES):
            return Flaw(
                Breach.BAD_HEADER, f"The header's length is given as {length:,} bytes, not 2 to {MAX_HEADER_BYTES:,}"
            )
        shown = repr(start[:40])[1:]
        return Flaw(Breach.NOT_SAFETENSORS, f"The file does not begin with a header's length, but with {shown}")
    return None


def _metadata(entry: Any) -> dict[str, str]:
    if entry is None:
        return {}
    if not isinstance(entry, dict) or not all(isinstance(value, str) for _, value in strict_json.pairs(entry)):
        raise ValueError("is not a map from strings to strings")
    return dict(entry)


def _entry(member: Any) -> _Entry:
    """Checks the types of a member's fields, as `quick_json` does by its annotations."""
    dtype, shape, offsets = _fields(member)
    if type(dtype) is dict and list(dtype.values()) == [None]:  # the library also takes {"F32": null}
        (dtype,) = dtype
    if type(dtype) is not str:
        raise ValueError(f"has the dtype {_brief(dtype)}, which is not a string")
    if not _are_sizes(shape):
        raise ValueError(f"has the shape {_brief(shape)}, which is not a list of whole numbers from 0 up")
    if not _are_sizes(offsets) or len(offsets) != 2:
        raise ValueError(f"has the data_offsets {_brief(offsets)}, which are not a start and an end")
    return _Entry(dtype, tuple(shape), offsets)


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
            header.flaws.append(Flaw(Breach.BAD_HEADER, f"Its data starts inside that of {_brief(last)}", tensor.name))
            tensor.is_readable = False
        elif offset > end and all_known:
            problem = f"Its data follows a gap of {_bytes(offset - end)} that no tensor covers"
            header.flaws.append(Flaw(Breach.BAD_HEADER, problem, tensor.name))
        if offset + length > size:
            cut.append(tensor.name)
            tensor.is_readable = False
        if offset + length > end:
            end, last = offset + length, tensor.name
    if cut:
        header.flaws.append(cut_off("The file", size, end, cut))
    elif end < size and all_known:
        header.surplus = size - end
        header.flaws.append(
            Flaw(Breach.TRAILING_BYTES, f"The file goes on for {_bytes(size - end)} after its last tensor")
        )


def _bytes(count: int) -> str:
    return counted(count, "byte")


def _brief(value: Any) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring, shortener.maxlevel = 120, 2
    return shortener.repr(value)


FORMAT = Format("a safetensors file", (".safetensors", ".sft"), recognises, read_file, write)
