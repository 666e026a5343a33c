"""Zarr's arrays, of versions 2 and 3. We find each chunk ourselves, so none that is lost passes for the fill value."""

import json
import math
import os
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import product
from typing import Any, NamedTuple

from tensorcheck import libraries
from tensorcheck.dtypes import DType, dtype_named
from tensorcheck.errors import OtherFormatError
from tensorcheck.formats import limits
from tensorcheck.formats.base import Claim, Format, Header, Names, Neighbourhood, OpenFile, Skipped, damage
from tensorcheck.formats.documents import parse_json
from tensorcheck.formats.grid import Corner, Grid
from tensorcheck.formats.keyed import Files, FlawedError, Store
from tensorcheck.formats.parts import FilePart, for_each
from tensorcheck.formats.pickles.views import sizes
from tensorcheck.records import Flaw
from tensorcheck.words import listed

DESCRIPTIONS, OTHER_DOCUMENTS = ("zarr.json", ".zarray"), (".zgroup", ".zattrs")
FIRST_CHUNK = re.compile(r"(.+?)/(?:c[./])?0(?:[./]0)*")
NOT_NUMBERS = "string", "bytes", "fixed_length_utf32", "null_terminated_bytes", "numpy.datetime64", "numpy.timedelta64"
KEYS = """
    zarr_format node_type shape data_type chunk_grid chunk_key_encoding fill_value codecs attributes
    storage_transformers dimension_names consolidated_metadata
""".split()  # noqa: SIM905
KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
ABSENT = (1 << 64) - 1  # as an offset and a size in a shard's index
MALFORMED = ValueError, LookupError, TypeError, AttributeError


class _Layout(NamedTuple):
    """How an array is stored, in either version. Without shards, each chunk is a value of its own."""

    dtype: str
    shape: Any
    chunk_shape: Any
    prefix: str  # of a chunk's key
    separator: str
    codecs: list[str] | None  # after the values have been laid out as we read them, or None if they are not
    of_a_chunk: dict[str, Any]  # describes an array that is one such chunk
    shard_shape: tuple[int, ...] | None = None
    is_index_first: bool = False
    has_index_crc: bool = False


def claim(folder: Neighbourhood, names: Sequence[str]) -> Claim:
    return Claim(FORMAT, names[0])


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    """Reads an array, which takes its folder's name, or all those below a group."""
    header = Header()
    files = Files(folder)
    arrays = add_arrays(header, files, file, os.path.basename(folder.path).removesuffix(".zarr"))
    header.flaws += (*_lost_descriptions(files.keys, arrays), *_lost_arrays(files, arrays))
    header.flaws += faults_of(files, sorted(key for key in files.keys if key.rpartition("/")[2] in OTHER_DOCUMENTS))
    header.companions = files.versions_but(file)
    return header


def faults_of(store: Store, documents: Iterable[str]) -> Iterator[Flaw]:
    """Parses JSON files that say nothing of the values, but that a loader reads too."""
    for key in documents:
        try:
            if _document(store, key).get("zarr_format") != 2 and key.endswith(".zgroup"):
                yield damage(f"{key} does not describe a group")
        except FlawedError as error:
            yield error.flaw


def add_arrays(header: Header, store: Store, file: OpenFile, own_name: str = "") -> set[str]:
    """Adds every array of a store, and gives their ways. A name is the way, with dots for its slashes."""
    ways, names, count = set(), Names(), 0
    for key in sorted(key for key in store.keys if key.rpartition("/")[2] in DESCRIPTIONS):
        way = key.rpartition("/")[0]
        ways.add(way)
        name = names.unique(way.replace("/", ".") or own_name)
        try:
            if not (layout := _layout_at(store, key)):
                ways.remove(way)
                continue
            grid = _grid(name, layout)
            if (count := count + grid.count) > limits.MAX_CHUNKS:
                raise limits.beyond(limits.MAX_CHUNKS, "chunks")
            _fill(grid, layout, store, way, file)
        except FlawedError as error:
            header.flaws.append(error.flaw._replace(tensor=name))
        except OtherFormatError as error:
            header.skipped.append(Skipped(f"{name}: {error}", has_numbers=not isinstance(error, _TextError)))
        else:
            header.tensors.append(grid.tensor(FilePart.whole(file).extent()))
            header.flaws += filter(None, [grid.flaw])
    if not (header.tensors or header.flaws or header.skipped):
        header.flaws.append(Flaw("no-tensors", "It is well formed, but holds no arrays"))
    limits.check_views(header.tensors, store.size)
    return ways


class _TextError(OtherFormatError):
    """An array holds no numbers."""


def _lost_descriptions(keys: Iterable[str], arrays: set[str]) -> Iterator[Flaw]:
    """Finds the first chunks of arrays that have no description, which a loader would not list."""
    for first in filter(None, map(FIRST_CHUNK.fullmatch, sorted(keys))):
        steps = first[0].split("/")
        if arrays.isdisjoint("/".join(steps[:depth]) for depth in range(len(steps))):
            yield Flaw("missing-shard", f"{first[1]} has chunks, and the file that describes them is missing")


def _lost_arrays(store: Store, arrays: set[str]) -> Iterator[Flaw]:
    """Finds those that the consolidated metadata lists, and that a loader would therefore give as the fill value."""
    with suppress(FlawedError, *MALFORMED):  # it has none, or its fault is reported with the other descriptions
        if ".zmetadata" in store.keys:
            keys = _document(store, ".zmetadata")["metadata"]
            ways = [key.rpartition("/")[0] for key in keys if key.endswith(".zarray")]
        else:
            nodes = (
                _document(store, "zarr.json")["consolidated_metadata"]["metadata"] if "zarr.json" in store.keys else {}
            )
            ways = [way for way, node in nodes.items() if node["node_type"] == "array"]
        if lost := [way for way in ways if way not in arrays]:
            yield Flaw("missing-shard", f"The store lacks {listed(lost)}, which its consolidated metadata lists")


def _document(store: Store, key: str) -> dict[str, Any]:
    part = store.value(key)
    if part.size > limits.MAX_CONFIG_BYTES:
        raise limits.beyond(limits.MAX_CONFIG_BYTES, "bytes in an array's description")
    try:
        return parse_json(part.read(0, part.size))
    except ValueError as error:
        raise FlawedError(damage(f"{key} {error}")) from None


def _layout_at(store: Store, key: str) -> _Layout | None:
    """Gives None for a group."""
    stated = _document(store, key)
    try:
        if stated["zarr_format"] != (2 if key.endswith(".zarray") else 3):
            raise ValueError
        if stated["zarr_format"] == 2:
            return _of_version_2(stated)
        if any(key not in KEYS and value["must_understand"] is not False for key, value in stated.items()):
            raise ValueError
        return {"group": lambda _: None, "array": _of_version_3}[stated["node_type"]](stated)
    except MALFORMED:
        raise FlawedError(damage(f"{key} does not describe an array")) from None


def _of_version_2(stated: dict[str, Any]) -> _Layout:
    dtype, compressor, chunks = stated["dtype"], stated["compressor"], stated["chunks"]
    if not isinstance(dtype, str):
        raise OtherFormatError("its values are records, which are not read")
    is_as_read = stated["order"] == "C" and not stated["filters"] and not dtype.startswith(">")
    if dtype[0] in "<>|":
        if dtype[1] in "SUOMm":
            raise _TextError("it holds no numbers")
        dtype = "bool" if dtype[1:] == "b1" else f"{KINDS.get(dtype[1], dtype[1])}{8 * int(dtype[2:])}"
    codecs = ([compressor["id"]] if compressor else []) if is_as_read else None
    own = {
        key: stated[key] for key in ("zarr_format", "dtype", "chunks", "compressor", "order", "filters", "fill_value")
    }
    own |= {"shape": chunks, "fill_value": None, "filters": stated["filters"] or None}
    if compressor and compressor["id"] == "zstd":  # numcodecs adds a key that tensorstore does not know
        own["compressor"] = {"id": "zstd"}
    separator = {".": ".", "/": "/"}[stated.get("dimension_separator", ".")]
    return _Layout(dtype, stated["shape"], chunks, "", separator, codecs, own)


def _of_version_3(stated: dict[str, Any]) -> _Layout:
    dtype, grid, keys, codecs = (stated[key] for key in ("data_type", "chunk_grid", "chunk_key_encoding", "codecs"))
    dtype = dtype if isinstance(dtype, str) else str(dtype["name"])
    if dtype in NOT_NUMBERS:
        raise _TextError("it holds no numbers")
    if grid["name"] != "regular" or stated.get("storage_transformers"):
        raise OtherFormatError("its chunks are not laid out on a regular grid")
    prefix, usual = {"default": ("c", "/"), "v2": ("", ".")}[keys["name"]]
    separator = {".": ".", "/": "/"}[keys.get("configuration", {}).get("separator", usual)]
    chunks, shards = grid["configuration"]["chunk_shape"], {}
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        inner = codecs[0]["configuration"]
        of_the_index = [codec["name"] for codec in inner["index_codecs"]]
        if of_the_index not in (["bytes"], ["bytes", "crc32c"]) or not _is_little_endian(inner["index_codecs"][0]):
            raise OtherFormatError("the index of its shards has a form that is not read")
        shards = {"shard_shape": sizes(chunks), "has_index_crc": len(of_the_index) > 1}
        shards["is_index_first"] = {"start": True, "end": False}[inner.get("index_location", "end")]
        outer, chunks, codecs = sizes(chunks), sizes(inner["chunk_shape"]), inner["codecs"]
        if any(not step or not length or length % step for length, step in zip(outer, chunks, strict=True)):
            raise ValueError
    names = [str(codec["name"]) for codec in codecs]
    if "sharding_indexed" in names:
        raise OtherFormatError("it has shards within other codecs, whose chunks cannot be counted")
    own = {key: stated[key] for key in ("zarr_format", "node_type", "data_type", "fill_value")}
    own |= {"shape": chunks, "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}}}
    own |= {"chunk_key_encoding": {"name": "v2"}, "codecs": codecs}
    is_as_read = names[0] == "bytes" and _is_little_endian(codecs[0])
    return _Layout(dtype, stated["shape"], chunks, prefix, separator, names[1:] if is_as_read else None, own, **shards)  # type: ignore[arg-type]


def _is_little_endian(codec: dict[str, Any]) -> bool:
    return {"little": True, "big": False}[codec.get("configuration", {}).get("endian", "little")]


def _grid(name: str, layout: _Layout) -> Grid:
    dtype: DType | None = dtype_named(layout.dtype)
    if not dtype or dtype.bits < 8 or dtype.numpy_name != layout.dtype:
        raise OtherFormatError(f"its values are {layout.dtype[:100]}, which is not read")
    try:
        return Grid(name, dtype, layout.shape, layout.chunk_shape)
    except ValueError as error:
        raise FlawedError(damage(f"It {error}")) from None


def _fill(grid: Grid, layout: _Layout, store: Store, way: str, file: OpenFile) -> None:
    """Adds the chunks that are there."""
    codec: tuple[Any, ...] = () if layout.codecs == [] else ("zstd",)
    if layout.codecs not in ([], ["zstd"]) and grid.count:
        codec = "tensorstore", _checked(json.dumps(layout.of_a_chunk))
    outer, is_sharded = layout.shard_shape or grid.chunk_shape, layout.shard_shape is not None
    counts = [range(-(-length // (step or 1))) for length, step in zip(grid.shape, outer, strict=True)]

    def chunks_at(index: tuple[int, ...]) -> list[tuple[Corner, FilePart]] | Flaw:
        key = f"{way}/{layout.separator.join(filter(None, (layout.prefix, *map(str, index)))) or '0'}".lstrip("/")
        corner = tuple(number * step for number, step in zip(index, outer, strict=True))
        try:
            if key not in store.keys:
                return []
            part = store.value(key)
            if not part.size:
                return Flaw("truncated", f"{key} is empty")
            return list(_in_a_shard(key, part, corner, layout)) if is_sharded else [(corner, part)]
        except FlawedError as error:
            return error.flaw

    for found in for_each(file, chunks_at, product(*counts) if grid.count else ()):
        if isinstance(found, Flaw):
            grid.spoil(found)
            continue
        for corner, part in found:
            grid.add(corner, part, *codec)


@lru_cache(256)
def _checked(description: str) -> str:
    """Raises unless tensorstore knows an array's codecs, so that its later refusal of a chunk means damage."""
    try:
        libraries.call("tensorstore", "check", lambda *_: b"", 0, description)
    except libraries.RefusedError as error:
        raise OtherFormatError(f"tensorstore cannot decode it: {error}") from None
    return description


def _in_a_shard(key: str, part: FilePart, corner: Corner, layout: _Layout) -> Iterator[tuple[Corner, FilePart]]:
    """Gives the chunks that a shard's index lists, by an offset and a size for each."""
    spans = zip(corner, layout.shard_shape or (), layout.chunk_shape, strict=True)
    axes = [range(start, start + length, step) for start, length, step in spans]
    if (count := math.prod(map(len, axes))) > limits.MAX_CHUNKS:
        raise limits.beyond(limits.MAX_CHUNKS, "chunks")
    size = 16 * count + 4 * layout.has_index_crc
    index = part.read(0 if layout.is_index_first else max(part.size - size, 0), size)
    places = index[: 16 * count]
    if len(index) < size or (layout.has_index_crc and _crc32c(places) != int.from_bytes(index[-4:], "little")):
        raise FlawedError(damage(f"{key} is cut short, or its index is damaged"))
    for own, (offset, length) in zip(product(*axes), struct.iter_unpack("<QQ", places), strict=True):
        if (offset, length) != (ABSENT, ABSENT):
            if offset + length > part.size:
                raise FlawedError(Flaw("truncated", f"{key} ends before a chunk that its index lists"))
            yield own, part.part(offset, length)


def _crc32c(data: bytes | bytearray) -> int:
    crc, table = 0xFFFFFFFF, _crc_table()
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


@cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [crc >> 1 ^ (0x82F63B78 if crc & 1 else 0) for crc in table]  # Castagnoli's polynomial, reflected
    return table


FORMAT = Format("a Zarr store", (), lambda start: False, read_file)
