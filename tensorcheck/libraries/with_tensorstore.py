"""What tensorstore is asked, in a helper process: what a node of OCDBT lists, and what a chunk of Zarr holds."""

import json
from typing import IO, Any

import tensorstore


def dump(stream: IO[bytes], place: str | None) -> Any:
    """Parses a manifest, or else a node of the tree. `place` is `BASE:PATH`, of the file in which that node lies."""
    store, data = _empty_store(), stream.read()
    store[place.replace(":", "", 1) if place else "manifest.ocdbt"] = data
    return tensorstore.ocdbt.dump(store, place and f"btreenode:{place}:0:{len(data)}").result()


def check(stream: IO[bytes], metadata: str) -> None:
    """Raises unless the codecs of an array are known."""
    _array(_empty_store(), metadata)


def decode(stream: IO[bytes], metadata: str) -> bytes:
    """Gives the values of an array whose one chunk is the stream, in row-major order and little-endian."""
    store = _empty_store()
    array = _array(store, metadata)
    store[".".join("0" * array.rank) or "0"] = stream.read()
    return bytes(array.read(order="C").result().tobytes())


def _empty_store() -> Any:
    return tensorstore.KvStore.open("memory://").result()


def _array(store: Any, metadata: str) -> Any:
    is_older = json.loads(metadata)["zarr_format"] == 2
    store[".zarray" if is_older else "zarr.json"] = metadata
    return tensorstore.open({"driver": "zarr" if is_older else "zarr3"}, kvstore=store, read=True).result()
