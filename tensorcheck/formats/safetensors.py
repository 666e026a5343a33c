"""The safetensors format: an 8-byte little-endian length, that many bytes of JSON, and then the data.

A file has no flaw here exactly when the safetensors library opens it, with three exceptions that the library lets
through: a repeated tensor name, a file without tensors, and some numbers at the very end of float64's range.
"""

import json
import math
import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tensorcheck.dtypes import DTYPES, DType, dtype_named
from tensorcheck.formats import impostors, limits, strict_json
from tensorcheck.records import Flaw, Tensor

PREFIX_BYTES = 8
MAX_HEADER_BYTES = 100_000_000
SNIFF_BYTES = 4096
METADATA = "__metadata__"
FIELDS = ("dtype", "shape", "data_offsets")
LIMIT = 1 << 64  # on any integer, and on a tensor's count of values and of bits


@dataclass
class Layout:
    """What a header says, checked against the size of the file."""

    tensors: list[Tensor] = field(default_factory=list)  # in the order of their data
    unreadable: set[str] = field(default_factory=set)  # those whose bytes are missing, or are another's too
    metadata: dict[str, str] = field(default_factory=dict)
    flaws: list[Flaw] = field(default_factory=list)


def read_layout(read: Callable[[int, int], bytes | bytearray], size: int) -> Layout:
    """`read(offset, length)` gives the bytes of a file of `size` bytes. Raises ReadError past a limit."""
    start = bytes(read(0, SNIFF_BYTES))
    length = int.from_bytes(start[:PREFIX_BYTES], "little")
    if flaw := _check_frame(start, length, size):
        return Layout(flaws=[flaw])
    limits.check_header(text := read(PREFIX_BYTES, length))
    try:
        header = strict_json.parse(text)
        if not isinstance(header, dict):
            raise ValueError("is not a JSON object")
    except ValueError as error:
        return Layout(flaws=[Flaw("bad-header", f"The header {error}")])

    del text
    if len(header) - (METADATA in header) > limits.MAX_TENSORS:
        raise limits.beyond(limits.MAX_TENSORS, "tensors")
    layout, data_start = Layout(), PREFIX_BYTES + length
    for name in strict_json.repeated_keys(header):
        layout.flaws.append(Flaw("bad-header", "The header has more than one entry of this name", name))
    for name, entry in header.items():
        try:
            if name == METADATA:
                layout.metadata = _metadata(entry)
            else:
                layout.tensors.append(_tensor(name, entry, data_start))
        except ValueError as error:
            layout.flaws.append(Flaw("bad-header", f"The header's entry {error}", name))
    if not header.keys() - {METADATA}:
        layout.flaws.append(Flaw("no-tensors", "The file is well formed, but holds no tensors"))
    _check_coverage(layout, data_start, size, all_known=len(layout.tensors) == len(header) - (METADATA in header))
    return layout


def encode_header(tensors: Iterable[tuple[str, DType, tuple[int, ...]]], metadata: dict[str, str]) -> bytes:
    """All that goes before the data of these tensors. The library cannot write data that is not all in memory."""
    header: dict[str, object] = {METADATA: metadata}
    end = 0
    for name, dtype, shape in tensors:
        start, end = end, end + dtype.size(math.prod(shape))
        header[name] = dict(zip(FIELDS, (dtype.name, shape, (start, end)), strict=True))
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(PREFIX_BYTES, "little") + text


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


def _tensor(name: str, entry: Any, data_start: int) -> Tensor:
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
    return Tensor(name, dtype, tuple(shape), data_start + offsets[0])


def _fields(entry: Any) -> list[Any]:
    if isinstance(entry, list) and len(entry) == len(FIELDS):
        return entry
    if not isinstance(entry, dict):
        raise ValueError(f"is {_brief(entry)}, not an object with {', '.join(FIELDS)}")
    if type(entry) is not dict or len(entry) != len(FIELDS):
        strict_json.check(entry, depth=2)
        if repeated := [key for key in strict_json.repeated_keys(entry) if key in FIELDS]:
            raise ValueError(f"has more than one {repeated[0]}")
    try:
        return [entry[key] for key in FIELDS]
    except KeyError as error:
        raise ValueError(f"has no {error.args[0]}") from None


def _dtype(name: Any) -> DType:
    if type(name) is dict and list(name.values()) == [None]:  # the library also takes {"F32": null}
        (name,) = name
    if isinstance(name, str) and name in DTYPES:
        return DTYPES[name]
    meant = dtype_named(_brief(name).strip("'"))
    hint = f", which loaders know only as {meant.name}" if meant else ""
    raise ValueError(f"has the unknown dtype {_brief(name)}{hint}")


def _are_sizes(value: Any) -> bool:
    if type(value) is not list:
        return False
    for number in value:  # noqa: SIM110  # `all` is slower
        if type(number) is not int or not 0 <= number < LIMIT:
            return False
    return True


def _check_coverage(layout: Layout, data_start: int, size: int, all_known: bool) -> None:
    """The tensors must tile the data exactly. Holes are not reported if a bad entry may account for them."""
    layout.tensors.sort(key=lambda tensor: (tensor.offset, tensor.size))
    end, last, cut = data_start, "", []
    for tensor in layout.tensors:
        stop = tensor.offset + tensor.size
        if tensor.offset < end:
            layout.flaws.append(Flaw("bad-header", f"Its data starts inside that of {_brief(last)}", tensor.name))
            layout.unreadable.add(tensor.name)
        elif tensor.offset > end and all_known:
            problem = f"Its data follows a gap of {_bytes(tensor.offset - end)} that no tensor covers"
            layout.flaws.append(Flaw("bad-header", problem, tensor.name))
        if stop > size:
            cut.append(tensor.name)
        if stop > end:
            end, last = stop, tensor.name
    layout.unreadable.update(cut)
    if cut:
        names = ", ".join(cut[:3]) + (f" and {len(cut) - 3:,} more" if len(cut) > 3 else "")
        problem = f"The file lacks its last {_bytes(end - size)} (of {end:,}), which cuts off {names}"
        layout.flaws.append(Flaw("truncated", problem, cut[0]))
    elif end < size and all_known:
        layout.flaws.append(Flaw("trailing-bytes", f"The file goes on for {_bytes(size - end)} after its last tensor"))


def _bytes(count: int) -> str:
    return f"{count:,} byte{'s' * (count != 1)}"


def _brief(value: Any) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring, shortener.maxlevel = 120, 2
    return shortener.repr(value)
