"""What tensorstore is asked, in a helper process: what a node of OCDBT lists, and what a chunk of Zarr holds."""

import json
from typing import IO, Any

import tensorstore


def dump(stream: IO[bytes], place: str | None) -> Any:
    """Parses a manifest, or else a node of the tree. `place` is `BASE:PATH`, of the file in which that node lies."""
    store, data = _store(tensorstore.Context()), stream.read()
    store[place.replace(":", "", 1) if place else "manifest.ocdbt"] = data
    return tensorstore.ocdbt.dump(store, place and f"btreenode:{place}:0:{len(data)}").result()


def check(stream: IO[bytes], metadata: str) -> None:
    """Raises unless the codecs of an array are known."""
    _array(tensorstore.Context(), metadata)


def decode(stream: IO[bytes], metadata: str) -> bytes:
    """Gives the values of an array whose one chunk is the stream, in row-major order and little-endian."""
    array = _array(context := tensorstore.Context(), metadata)
    _store(context)[".".join("0" * array.rank) or "0"] = stream.read()
    return bytes(array.read(order="C").result().tobytes())


def _store(context: Any) -> Any:
    """Gives a store in memory, which lasts as long as its context."""
    return tensorstore.KvStore.open("memory://", context=context).result()


def _array(context: Any, metadata: str) -> Any:
    is_older = json.loads(metadata)["zarr_format"] == 2
    _store(context)[".zarray" if is_older else "zarr.json"] = metadata
    spec = {"driver": "zarr" if is_older else "zarr3", "kvstore": "memory://"}
    return tensorstore.open(spec, context=context, read=True).result()
