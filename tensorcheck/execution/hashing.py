"""Hashes the blocks that no work on values has met: those of headers, of documents and of files that are not read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from tensorcheck.devices.base import READ_BYTES, Device
from tensorcheck.devices.cpu.device import Cpu
from tensorcheck.devices.runtime.buffers import thread_buffer, view
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import U8
from tensorcheck.errors import ReadError
from tensorcheck.execution import plan
from tensorcheck.execution.plan import Order, Tile
from tensorcheck.execution.run import Reader
from tensorcheck.execution.values import Values
from tensorcheck.records.tensors import Extent, Hashing, Tensor
from tensorcheck.storage.base import FileVersion
from tensorcheck.words import joined

Wanted = Mapping[Hashing, Iterable[int]]  # the numbers of blocks


def complete(reader: Reader, files: Mapping[FileVersion, Wanted]) -> dict[FileVersion, ReadError]:
    """Adds to `reader.hashes` what it lacks of the wanted blocks. Gives the files that fail, or that have changed."""
    orders, failures, size = [], {}, 0
    for version, wanted in files.items():
        lacking = {h: [h.span(n) for n in numbers if n not in reader.hashes[h]] for h, numbers in wanted.items()}
        spans = joined(span for spans in lacking.values() for span in spans)
        if spans:
            hashings = [hashing for hashing in lacking if lacking[hashing]]
            orders.append(Order(version, _tiles(version, spans), hashings={version: hashings}))
            size += sum(map(len, spans))
    reader.meter.total += size
    is_small = size <= plan.JOB_BYTES and not any(version.is_remote for version in files)
    own = replace(reader, device=Cpu(), threads=0, cluster=None) if is_small else replace(reader, device=Cpu())
    with closing(own.stream(_read, orders, plan.JOB_BYTES)) as stream:
        for version, results in stream:
            try:
                for _ in results:
                    pass
                version.verify()
            except ReadError as error:
                failures[version] = error.with_traceback(None)
    return failures


def _tiles(version: FileVersion, spans: Sequence[range]) -> Iterator[Tile]:
    for span in spans:
        yield from plan.cut(
            (Tensor(version.path, U8, (len(span),), (Extent(version, span.start),)),),
            Box(1, len(span), 1),
            plan.JOB_BYTES,
        )


def _read(device: Device, values: Values, tiles: list[Tile]) -> list[None]:
    """The bytes are hashed as they are read, and nothing else is wanted of them."""
    buffer = view(thread_buffer(READ_BYTES), READ_BYTES)
    for tile in tiles:
        source, offset, _, _ = tile.tensors[0].extents[0]
        for done in range(0, tile.size, READ_BYTES):
            values.fill(source, buffer[: tile.size - done], offset + tile.first + done)
    return [None] * len(tiles)
