"""What tensorstore is asked, in a helper process: what a node of OCDBT lists, and what a chunk of Zarr holds."""

import json
from typing import IO, Any

import tensorstore

from tensorcheck.compressions import decompressed

CRC_BYTES = 4
BLOSC_SIZE = slice(4, 8)  # where its header gives the number of plain bytes
ANY_BLOSC = {"cname": "lz4", "clevel": 1, "shuffle": "noshuffle", "blocksize": 0}  # a chunk's header has its own


def dump(stream: IO[bytes], place: str | None) -> Any:
    """Parses a manifest, or else a node of the tree. `place` is `BASE:PATH`, of the file in which that node lies."""
    store, data = _store(tensorstore.Context()), stream.read()
    store[place.replace(":", "", 1) if place else "manifest.ocdbt"] = data
    return tensorstore.ocdbt.dump(store, place and f"btreenode:{place}:0:{len(data)}").result()


def check(stream: IO[bytes], description: str) -> None:
    """Raises unless the codecs of an array are known."""
    _array(tensorstore.Context(), json.loads(description))


def decode(stream: IO[bytes], codecs: tuple[str, ...], size: int, description: str | None) -> bytes:
    """Gives a chunk's `size` bytes, in row-major order and little-endian. It has a description if they lie otherwise.

    The codecs are undone one by one. Given them all, tensorstore would stop at the last value that it needs, and miss
    a checksum that is wrong or cut off.
    """
    data = stream.read()
    for codec in reversed(codecs):
        data = _undone(codec, data, most=2 * size + 1024)  # an inner codec may have added to it
    if not description:
        return data
    stated = json.loads(description)
    if stated["zarr_format"] == 2:
        return _only_chunk(stated | {"compressor": None}, data)
    return _only_chunk(stated | {"codecs": stated["codecs"][: len(stated["codecs"]) - len(codecs)]}, data)


def _undone(name: str, data: bytes, most: int) -> bytes:
    if name == "crc32c":
        codec, size = {"name": name, "configuration": {}}, len(data) - CRC_BYTES
    elif name == "blosc":
        codec, size = {"name": name, "configuration": ANY_BLOSC}, int.from_bytes(data[BLOSC_SIZE], "little")
    else:
        return decompressed(name, data, most)
    if size > most:
        raise ValueError("it is too long")
    stated = {"zarr_format": 3, "node_type": "array", "data_type": "uint8", "fill_value": 0, "shape": [size]}
    stated["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": [size]}}
    return _only_chunk(stated | {"chunk_key_encoding": {"name": "v2"}, "codecs": [{"name": "bytes"}, codec]}, data)


def _only_chunk(stated: dict[str, Any], data: bytes) -> bytes:
    """Gives the values of the array that is so described, and whose one chunk is the data."""
    context = tensorstore.Context()
    array = _array(context, stated)
    _store(context)[".".join("0" * array.rank) or "0"] = data
    return bytes(array.read(order="C").result().tobytes())


def _store(context: Any) -> Any:
    """Gives a store in memory, which lasts as long as its context."""
    return tensorstore.KvStore.open("memory://", context=context).result()


def _array(context: Any, stated: dict[str, Any]) -> Any:
    driver, key = ("zarr", ".zarray") if stated["zarr_format"] == 2 else ("zarr3", "zarr.json")
    _store(context)[key] = json.dumps(stated)
    return tensorstore.open({"driver": driver, "kvstore": "memory://"}, context=context, read=True).result()
