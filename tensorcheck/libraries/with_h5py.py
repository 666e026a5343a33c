"""What h5py is asked, in a helper process: where each dataset lies, and what a filtered chunk holds."""

import io
import math
from collections.abc import Iterator
from typing import IO, Any

import h5py
import numpy as np
from h5py import h5d, h5l, h5o, h5p, h5s, h5t, h5z

from tensorcheck.errors import LimitError
from tensorcheck.libraries.protocol import note_progress

# These take all their settings from a chunk's shape and dtype, or from their first values.
FILTERS = h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32, h5z.FILTER_SZIP, h5z.FILTER_LZF
NOT_NUMBERS = h5t.STRING, h5t.REFERENCE, h5t.TIME
METADATA = "keras_version", "backend", "model_config"
MAX_NESTING = 200

Record = dict[str, Any]  # with the fields of `formats.hdf5.Dataset`


def describe(stream: IO[bytes], most: int) -> tuple[dict[str, str], list[Record]]:
    """Gives the file's metadata and its datasets. It may have `most` links and chunks."""
    records, count = [], 0
    with h5py.File(stream, "r") as file:
        for record in _below(file, (), {h5o.get_info(file.id).addr}):
            note_progress()
            records += [record] if record else []
            count += 1 + len(record.get("chunks", ()))
            if count > most:
                raise LimitError.beyond(most, "datasets and chunks in an HDF5 file")
        texts = {key: file.attrs[key] for key in METADATA if key in file.attrs}
    return {key: text.decode() if isinstance(text, bytes) else str(text) for key, text in texts.items()}, records


def _below(group: Any, way: tuple[str, ...], seen: set[int]) -> Iterator[Record]:
    """Gives a record for each link, and follows only the hard ones. A soft one is another name for one of those."""
    if len(way) > MAX_NESTING:
        raise LimitError.beyond(MAX_NESTING, "levels of nesting")
    for listed in (*group.attrs.get("layer_names", ()), *group.attrs.get("weight_names", ())):  # as older Keras writes
        name = listed.decode(errors="replace") if isinstance(listed, bytes) else str(listed)
        if name not in group:
            yield {"way": (*way, name), "is_lost": True}
    for key in group.id:
        own, kind = (*way, key.decode(errors="replace")), group.id.links.get_info(key).type
        if kind != h5l.TYPE_HARD:
            is_an_alias = kind == h5l.TYPE_SOFT
            yield {} if is_an_alias else {"way": own, "unread": "it is a link to another file, which is not followed"}
            continue
        item = group[key]
        yield {"way": own, **_described(item)} if isinstance(item, h5py.Dataset) else {}
        if isinstance(item, h5py.Group) and (address := h5o.get_info(item.id).addr) not in seen:
            seen.add(address)
            yield from _below(item, own, seen)


def _described(dataset: Any) -> Record:
    stored, plist = dataset.id.get_type(), dataset.id.get_create_plist()
    if stored.get_class() in NOT_NUMBERS or dataset.shape is None:
        return {"unread": "it holds no numbers", "has_numbers": False}
    if plist.get_layout() == h5d.VIRTUAL or plist.get_external_count():
        return {"unread": "its values lie in other files, which are not opened"}
    dtype = dataset.dtype
    if dtype.kind == "V" and dtype.itemsize == 2 and dataset.attrs.get("dtype") == "bfloat16":  # as Keras marks it
        name = "bfloat16"
    elif dtype.kind in "biufc" and stored.equal(h5t.py_create(dtype, logical=True)):
        name = dtype.name
    else:
        return {"unread": f"its values are {dtype} or of a layout of their own, which is not read"}
    record = {"dtype": name, "shape": dataset.shape, "is_big_endian": dtype.byteorder == ">"}
    if plist.get_layout() == h5d.COMPACT:
        return record | {"data": dataset[...].tobytes()}
    if plist.get_layout() != h5d.CHUNKED:
        size = dataset.id.get_storage_size()
        return record | {"chunks": [((0,) * dataset.ndim, 0, dataset.id.get_offset(), size)] if size else []}
    if dataset.file.userblock_size and h5py.version.hdf5_version_tuple < (2,):  # some of which give wrong offsets
        return {"unread": "it lies in chunks after a block of the user's, which takes HDF5 2.0; upgrade h5py"}
    filters = [plist.get_filter(number)[:3] for number in range(plist.get_nfilters())]
    if unknown := [code for code, _, _ in filters if code not in FILTERS or not h5z.filter_avail(code)]:
        return {"unread": f"it is packed by HDF5's filter {unknown[0]}, which is not undone"}
    chunks: list[tuple[Any, ...]] = []
    dataset.id.chunk_iter(lambda chunk: chunks.append(tuple(chunk)))
    return record | {"chunk_shape": dataset.chunks, "chunks": chunks, "filters": tuple(filters)}


def decode(stream: IO[bytes], shape: tuple[int, ...], width: int, filters: Any, mask: int) -> bytes:
    """Undoes a chunk's filters, by making it the one chunk of a file in memory. Only the width of its dtype matters."""
    plist, dtype = h5p.create(h5p.DATASET_CREATE), np.dtype(f"u{width}" if width <= 8 else f"c{width}")
    plist.set_chunk(shape)
    for number, (code, flags, values) in enumerate(filters):
        if not mask >> number & 1:  # or else it was skipped for this chunk
            plist.set_filter(code, flags, values)
    out = np.zeros(math.prod(shape), dtype)
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = h5d.create(file.id, b"chunk", h5t.py_create(dtype), h5s.create_simple(shape), plist)
        dataset.write_direct_chunk((0,) * len(shape), stream.read())
        dataset.close()
        file["chunk"].read_direct(out.reshape(shape))
    return out.tobytes()
