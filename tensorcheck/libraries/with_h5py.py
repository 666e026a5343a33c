"""What h5py is asked, in a helper process: where each dataset lies, and what a filtered chunk holds."""

import io
import math
import os
from collections.abc import Iterator
from typing import IO, Any

import h5py
import numpy as np
from h5py import h5d, h5l, h5o, h5p, h5s, h5t, h5z

from tensorcheck.compressions import decompressed
from tensorcheck.errors import LimitError
from tensorcheck.libraries.protocol import note_progress
from tensorcheck.streams import PositionedStream

COMPRESSORS = h5z.FILTER_DEFLATE, h5z.FILTER_SZIP, h5z.FILTER_LZF
FILTERS = *COMPRESSORS, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32
FLETCHER_BYTES, MARK_BYTES = 4, 16
NOT_NUMBERS = h5t.STRING, h5t.REFERENCE, h5t.TIME
CHUNKS_AT_ONCE = 1000  # that are looked up between two signs of progress
METADATA = "keras_version", "backend", "model_config"

Record = dict[str, Any]  # with the fields of `formats.hdf5.Dataset`
Filter = tuple[int, int, tuple[int, ...]]  # as h5py gives and takes it: a code, flags and values


class _SkippingStream(PositionedStream):
    """Passes on a stream's bytes, but only pretends to read at the offset `skipped`."""

    def __init__(self, stream: io.BufferedReader) -> None:
        super().__init__(stream.seek(0, io.SEEK_END))
        self.stream, self.skipped = stream, -1

    def readinto(self, buffer: Any) -> int:
        self.stream.seek(self.position)
        size = len(buffer) if self.position == self.skipped else self.stream.readinto(buffer)
        self.position += size
        return size


def describe(asked: io.BufferedReader, most: int, most_levels: int) -> tuple[dict[str, str], list[bytes], list[Record]]:
    """Gives the file's metadata, the names at its top, and its datasets. It may have `most` links and chunks."""
    records, count, stream = [], 0, _SkippingStream(asked)
    with h5py.File(stream, "r") as file:
        for record in _below(stream, file, (), {h5o.get_info(file.id).addr}, most_levels):
            note_progress()
            if record:
                records.append(record)
            count += 1 + len(record.get("chunks", ()))
            if count > most:
                raise LimitError.beyond(most, "datasets and chunks in an HDF5 file")
        h5o.visit(file.id, lambda _: note_progress())  # which also follows pointers that our own walk does not need
        texts = {key: file.attrs[key] for key in METADATA if key in file.attrs}
        top_names = list(file.id)
    metadata = {key: text.decode() if isinstance(text, bytes) else str(text) for key, text in texts.items()}
    return metadata, top_names, records


def _below(
    stream: _SkippingStream, group: Any, way: tuple[str, ...], seen: set[int], most_levels: int
) -> Iterator[Record]:
    """Gives a record for each link, which is empty unless it is a dataset. A soft link is only another name."""
    if len(way) > most_levels:
        raise LimitError.beyond(most_levels, "levels of nesting")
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
        yield {"way": own, **_described(stream, item)} if isinstance(item, h5py.Dataset) else {}
        if isinstance(item, h5py.Group) and (address := h5o.get_info(item.id).addr) not in seen:
            seen.add(address)
            yield from _below(stream, item, own, seen, most_levels)


def _described(stream: _SkippingStream, dataset: Any) -> Record:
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
    if sum(code in COMPRESSORS for code, _, _ in filters) > 1:
        return {"unread": "it is compressed twice, so the size of a chunk cannot be checked"}
    listed: list[Any] = []
    dataset.id.chunk_iter(listed.append)
    chunks: list[tuple[Any, ...]] = []
    for start in range(0, len(listed), CHUNKS_AT_ONCE):
        note_progress()
        chunks += (tuple(own) for own in listed[start : start + CHUNKS_AT_ONCE] if _is_found(stream, dataset, own))
    return record | {"chunk_shape": dataset.chunks, "chunks": chunks, "filters": tuple(filters)}


def _is_found(stream: _SkippingStream, dataset: Any, chunk: Any) -> bool:
    """Whether a read finds a chunk. One whose key in the index is damaged is listed, but read as the fill value."""
    if chunk.size > stream.size:  # which is reported with its place
        return True
    stream.skipped = chunk.byte_offset
    try:
        dataset.id.read_direct_chunk(chunk.chunk_offset, out=np.empty(chunk.size, np.uint8))
    except (OSError, RuntimeError):
        return False
    finally:
        stream.skipped = -1
    return True


def decode(stream: IO[bytes], shape: tuple[int, ...], width: int, filters: tuple[Filter, ...]) -> bytes:
    """Undoes a chunk's filters. `width` is that of a value.

    Given them all, HDF5 would not notice that too few bytes came out, and would give other memory for the rest.
    """
    data, pending = stream.read(), list(filters)
    while pending:
        last = code, _, values = pending.pop()
        size = width * math.prod(shape) + FLETCHER_BYTES * sum(own[0] == h5z.FILTER_FLETCHER32 for own in pending)
        if code == h5z.FILTER_DEFLATE:
            data = decompressed("zlib", data, size)
        elif code == h5z.FILTER_SHUFFLE:
            data = _unshuffled(data, *values)
        elif code == h5z.FILTER_FLETCHER32:
            data = _only_chunk(data, [last], (len(data) - FLETCHER_BYTES,))
        elif code == h5z.FILTER_LZF:
            data = _from_lzf(data, last, size)
        elif int.from_bytes(data[:4], "little") == size:  # SZIP states it, and needs the chunk's shape
            return _only_chunk(data, [*pending, last], shape, width)
        else:
            raise ValueError("it has another size than its shape takes")
    return data


def _unshuffled(data: bytes, width: int) -> bytes:
    """The shuffle put the first bytes of all values first, and so on. Any bytes after the last whole value stayed."""
    whole = len(data) - len(data) % width
    planes = np.frombuffer(data, np.uint8, whole).reshape(width, -1)
    return np.stack(list(planes), axis=1).tobytes() + data[whole:]


def _from_lzf(data: bytes, lzf: Filter, size: int) -> bytes:
    """LZF has no size and no checksum. So a run of literal bytes is appended, which must come out at the very end."""
    mark = os.urandom(MARK_BYTES)  # which memory from an earlier chunk does not hold
    plain = _only_chunk(data + bytes([MARK_BYTES - 1]) + mark, [lzf], (size + MARK_BYTES,))
    if not plain.endswith(mark):
        raise ValueError("it has another size than its shape takes")
    return plain[:size]


def _only_chunk(data: bytes, filters: list[Filter], shape: tuple[int, ...], width: int = 1) -> bytes:
    """Has h5py undo filters, by making the data the one chunk of a file in memory."""
    plist, out = h5p.create(h5p.DATASET_CREATE), np.zeros(shape, f"u{width}" if width <= 8 else f"c{width}")
    plist.set_chunk(shape)
    for own in filters:
        plist.set_filter(*own)
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = h5d.create(file.id, b"chunk", h5t.py_create(out.dtype), h5s.create_simple(shape), plist)
        dataset.write_direct_chunk((0,) * len(shape), data)
        dataset.close()
        file["chunk"].read_direct(out)
    return out.tobytes()
