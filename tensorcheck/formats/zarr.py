"""Zarr's arrays, of versions 2 and 3. We find each chunk ourselves, so none that is lost passes for the fill value."""

import json
import math
import os
import re
import struct
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

from tensorcheck import libraries
from tensorcheck.errors import OtherFormatError
from tensorcheck.formats import limits, zarr_layout
from tensorcheck.formats.base import Claim, Format, Header, Names, Neighbourhood, OpenFile, Skipped, damage
from tensorcheck.formats.grid import Corner, Decoder, Grid, numpy_dtype
from tensorcheck.formats.keyed import MALFORMED, Files, FlawedError, Store, document
from tensorcheck.formats.parts import FilePart, for_each
from tensorcheck.formats.zarr_layout import Layout, NoNumbersError, Shards
from tensorcheck.records import Breach, Flaw
from tensorcheck.words import listed

NODE = "zarr.json"  # describes an array or a group of version 3
ARRAY, GROUP, ATTRIBUTES, CONSOLIDATED = ".zarray", ".zgroup", ".zattrs", ".zmetadata"  # the files of version 2
SUFFIXES = ".zarr", ".zarr.zip"
FIRST_CHUNK = re.compile(r"(.+?)/(?:c[./])?0(?:[./]0)*")
CODECS = {"zstd", "zlib", "gzip", "bz2", "blosc", "crc32c"}  # which `libraries.with_tensorstore` undoes
ABSENT = (1 << 64) - 1  # as an offset and a size in a shard's index
NO_ARRAYS = Flaw(Breach.NO_TENSORS, "It is well formed, but holds no arrays")
NO_ROOT = "The store around it lacks the file that describes its root group, so it cannot be opened as a whole"
MAY_BE_LOOSE = "Copy the whole store again, unless its arrays were written one by one, and are opened so."


class _Chunk(NamedTuple):
    corner: Corner
    stored: FilePart


def claim(folder: Neighbourhood, names: Sequence[str]) -> Claim:
    return Claim(FORMAT, names[0])


def read_file(file: OpenFile, start: bytes, folder: Neighbourhood) -> Header:
    """Reads an array, which takes its folder's name, or all those below a group."""
    header, files = Header(), Files(folder)
    arrays = add_arrays(header, files, file, os.path.basename(folder.path).removesuffix(".zarr"))
    limits.check_views(header.tensors, files.size)
    if not arrays:
        header.flaws.append(NO_ARRAYS)
    header.flaws += _lost_root(folder, is_a_group="" not in arrays)
    header.flaws += _lost_groups(files.keys, arrays)
    header.flaws += _lost_descriptions(files.keys, arrays)
    header.flaws += _lost_arrays(files, arrays)
    header.flaws += _damaged_documents(files)
    header.companions = files.versions_but(file)
    return header


def add_arrays(header: Header, store: Store, file: OpenFile, own_name: str = "") -> set[str]:
    """Adds every array of a store, and gives their ways. A name is the way, with dots for its slashes."""
    ways, names, chunks = set(), Names(), 0
    for key in _keys_named(store.keys, NODE, ARRAY):
        way = _way_to(key)
        name = names.unique(way.replace("/", ".") or own_name)
        try:
            layout = _layout_at(store, key)
            if not layout:
                continue
            grid = _grid(name, layout)
            chunks += grid.count
            if chunks > limits.MAX_CHUNKS:
                raise limits.beyond(limits.MAX_CHUNKS, "chunks")
            _add_chunks(grid, layout, store, way, file)
        except FlawedError as error:
            header.flaws.append(error.flaw._replace(tensor=name))
        except OtherFormatError as error:
            header.skipped.append(Skipped(f"{name}: {error}", has_numbers=not isinstance(error, NoNumbersError)))
        else:
            header.tensors.append(grid.tensor(FilePart.whole(file).extent()))
            header.flaws += filter(None, [grid.flaw])
        ways.add(way)
    return ways


def _keys_named(keys: Collection[str], *names: str) -> list[str]:
    return sorted(key for key in keys if key.rpartition("/")[2] in names)


def _way_to(key: str) -> str:
    return key.rpartition("/")[0]


def _ways_above(key: str) -> list[str]:
    """Gives the way to each folder around a key, from the store's own, which is empty."""
    steps = key.split("/")
    return ["/".join(steps[:depth]) for depth in range(len(steps))]


def _lost_root(folder: Neighbourhood, is_a_group: bool) -> Iterator[Flaw]:
    """Looks at the folder above, since the nodes of a store that has lost its root are found one by one.

    tensorstore writes arrays without any group, so an array in a folder that is only named as a store is no proof.
    """
    above = folder.parent
    is_named_a_store = above.path.endswith(SUFFIXES) and not folder.path.endswith(SUFFIXES)
    has_remains = above.has(ATTRIBUTES) or above.has(CONSOLIDATED)
    if not (is_named_a_store or has_remains) or above.has(GROUP) or above.has(NODE):
        return
    if has_remains or is_a_group:
        yield Flaw(Breach.MISSING_SHARD, NO_ROOT)
    else:
        yield Flaw(Breach.MISSING_SHARD, NO_ROOT, severity="warning", advice=MAY_BE_LOOSE)


def _lost_groups(keys: Collection[str], arrays: set[str]) -> Iterator[Flaw]:
    """Finds the folders around arrays that are no groups, below which a loader would not list anything."""
    nodes = set(map(_way_to, _keys_named(keys, NODE, ARRAY, GROUP)))
    lost = {way for array in arrays for way in _ways_above(array)} - nodes
    if lost:
        yield Flaw(Breach.MISSING_SHARD, f"The file that describes a group is missing from {listed(sorted(lost))}")


def _lost_descriptions(keys: Collection[str], arrays: set[str]) -> Iterator[Flaw]:
    """Finds the first chunks of arrays that have no description, which a loader would not list."""
    for first in filter(None, map(FIRST_CHUNK.fullmatch, sorted(keys))):
        if arrays.isdisjoint(_ways_above(first[0])):
            yield Flaw(Breach.MISSING_SHARD, f"{first[1]} has chunks, and the file that describes them is missing")


def _lost_arrays(store: Store, arrays: set[str]) -> Iterator[Flaw]:
    """Finds those that the consolidated metadata lists, and that a loader would therefore give as the fill value."""
    with suppress(FlawedError, *MALFORMED):  # it has none, or its fault is reported with the other documents
        if CONSOLIDATED in store.keys:
            ways = list(map(_way_to, _keys_named(document(store, CONSOLIDATED)["metadata"], ARRAY)))
        else:
            nodes = document(store, NODE)["consolidated_metadata"]["metadata"]
            ways = [way for way, node in nodes.items() if node["node_type"] == "array"]
        lost = [way for way in ways if way not in arrays]
        if lost:
            yield Flaw(Breach.MISSING_SHARD, f"The store lacks {listed(lost)}, which its consolidated metadata lists")


def _damaged_documents(store: Store) -> Iterator[Flaw]:
    """Parses the files that say nothing of the values, but that a loader reads too."""
    for key in _keys_named(store.keys, GROUP, ATTRIBUTES, CONSOLIDATED):
        try:
            if document(store, key).get("zarr_format") != 2 and key.endswith(GROUP):
                yield damage(f"{key} does not describe a group")
        except FlawedError as error:
            yield error.flaw


def _layout_at(store: Store, key: str) -> Layout | None:
    """Gives None for a group."""
    stated = document(store, key)
    try:
        return zarr_layout.of_version_2(stated) if key.endswith(ARRAY) else zarr_layout.of_version_3(stated)
    except MALFORMED:
        raise FlawedError(damage(f"{key} does not describe an array")) from None


def _grid(name: str, layout: Layout) -> Grid:
    dtype = numpy_dtype(layout.dtype)
    if not dtype:
        raise OtherFormatError(f"its values are {layout.dtype:.100}, which is not read")
    try:
        return Grid(name, dtype, layout.shape, layout.chunk_shape)
    except ValueError as error:
        raise FlawedError(damage(f"It {error}")) from None


def _add_chunks(grid: Grid, layout: Layout, store: Store, way: str, file: OpenFile) -> None:
    """Adds those that are there."""
    if not grid.count:
        return
    decoder, steps = _decoder(layout, grid.chunk_bytes), layout.keys.steps

    def chunks_at(index: tuple[int, ...]) -> list[_Chunk] | Flaw:
        key = f"{way}/{layout.keys.key_at(index)}".lstrip("/")
        if key not in store.keys:
            return []
        try:
            whole = _Chunk(tuple(number * step for number, step in zip(index, steps, strict=True)), store.value(key))
            if not whole.stored.size:
                return Flaw(Breach.TRUNCATED, f"{key} is empty")
            return list(_in_a_shard(key, whole, layout.shards, layout.chunk_shape)) if layout.shards else [whole]
        except FlawedError as error:
            return error.flaw

    for found in for_each(file, chunks_at, product(*map(range, layout.keys.counts))):
        if isinstance(found, Flaw):
            grid.spoil(found)
            continue
        for chunk in found:
            grid.add(chunk.corner, chunk.stored, decoder)


def _decoder(layout: Layout, chunk_bytes: int) -> Decoder | None:
    """Gives None if the chunks are plain."""
    if layout.is_row_major and layout.codecs in ((), ("zstd",)):
        return Decoder("zstd") if layout.codecs else None
    if not CODECS.issuperset(layout.codecs):
        raise OtherFormatError(f"its codecs are {', '.join(layout.codecs):.100}, which are not undone")
    description = json.dumps(layout.of_a_chunk)
    _check_with_tensorstore(description)
    return Decoder("tensorstore", (layout.codecs, chunk_bytes, None if layout.is_row_major else description))


@lru_cache(256)
def _check_with_tensorstore(description: str) -> None:
    """Raises unless tensorstore knows an array's codecs, so that its later refusal of a chunk means damage."""
    try:
        libraries.call("tensorstore", "check", lambda *_: b"", 0, description)
    except libraries.RefusedError as error:
        raise OtherFormatError(f"tensorstore cannot decode it: {error}") from None


def _in_a_shard(key: str, shard: _Chunk, shards: Shards, chunk_shape: tuple[int, ...]) -> Iterator[_Chunk]:
    """Gives the chunks that a shard's index lists, by an offset and a size for each."""
    spans = zip(shard.corner, shards.shape, chunk_shape, strict=True)
    axes = [range(start, start + length, step) for start, length, step in spans]
    part, count = shard.stored, math.prod(map(len, axes))
    if count > limits.MAX_CHUNKS:
        raise limits.beyond(limits.MAX_CHUNKS, "chunks")
    size = 16 * count + 4 * shards.has_index_crc
    index = part.read(0 if shards.is_index_first else max(part.size - size, 0), size)
    places = index[: 16 * count]
    if len(index) < size or (shards.has_index_crc and _crc32c(places) != int.from_bytes(index[-4:], "little")):
        raise FlawedError(damage(f"{key} is cut short, or its index is damaged"))
    for corner, (offset, length) in zip(product(*axes), struct.iter_unpack("<QQ", places), strict=True):
        if (offset, length) != (ABSENT, ABSENT):
            if offset + length > part.size:
                raise FlawedError(Flaw(Breach.TRUNCATED, f"{key} ends before a chunk that its index lists"))
            yield _Chunk(corner, part.part(offset, length))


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
