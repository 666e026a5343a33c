"""Plans the reading of a file's tensors, and puts the results into one table."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

from tensorcheck.checkpoints.checkpoint import CheckpointFile
from tensorcheck.devices.base import Device, Partials
from tensorcheck.devices.cpu.device import Cpu
from tensorcheck.devices.runtime.buffers import thread_buffer, zeros
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import MAX_VALUE_BYTES, DType
from tensorcheck.execution import plan, summaries
from tensorcheck.execution.bundles import Bundle, bundled
from tensorcheck.execution.plan import Tile
from tensorcheck.execution.reread import PIECE, Rereader, marks_in
from tensorcheck.execution.run import Reader
from tensorcheck.execution.values import Values
from tensorcheck.records.tensors import Tensor, member_of
from tensorcheck.statistics import SUMMARY_BYTES, StatisticsTable, layout_for

Bands = Mapping[DType, tuple[float, float]]  # the lowest and highest magnitude to count in a tensor of each dtype
NOT_COUNTED = -1


class PackedRows(NamedTuple):
    """The rows of one tensor, or of the parts of a bundle."""

    summaries: bytes
    row_norms: Sequence[float] | None
    flushed: Sequence[int]


class Tabulator:
    """Reads tied weights once, and runs of small tensors as one. `in_file_order` suits a hash of the whole file."""

    def __init__(self, reader: Reader, file: CheckpointFile, with_rows: set[Tensor], in_file_order: bool) -> None:
        self.reader, self.order, self.with_rows = reader, file.measured, with_rows
        self.size = reader.device.task_bytes()
        tensors, self.aliases = file.to_measure, dict[Tensor, Tensor]()
        if file.format.is_pickled:
            tensors, self.aliases = distinct(tensors, with_rows)
        if not self.aliases:
            tensors = bundled(tensors, self.size, with_rows)
        self.planned = sorted(tensors, key=_offset) if in_file_order else summaries.by_dtype(tensors)
        summaries.prepare(reader, self.planned, with_rows)

    def tiles(self) -> Iterator[Tile]:
        return summaries.tiles_of(self.planned, self.size, self.with_rows)

    def table(self, results: summaries.Results, bands: Bands) -> StatisticsTable:
        rows = rows_of(self.reader, self.planned, results, self.with_rows, bands)
        if self.aliases:
            known = dict(rows)
            rows = chain(known.items(), ((alias, known[first]) for alias, first in self.aliases.items()))
        return table_of(self.reader, self.order, rows, bands)


def spelled(bands: Bands) -> str:
    return " ".join(f"{dtype.name}:{low!r}:{high!r}" for dtype, (low, high) in bands.items())


def distinct(tensors: Iterable[Tensor], apart: set[Tensor]) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
    """Tied weights are one view under several names. Gives the first of each, and for each other its first."""
    firsts: dict[object, Tensor] = {}
    aliases = {}
    for tensor in tensors:
        encoding = tensor.encoding if tensor.type_name != tensor.dtype.name else None
        first = firsts.setdefault((tensor.dtype, tensor.shape, tensor.extents, encoding, tensor in apart), tensor)
        if first is not tensor:
            aliases[tensor] = first
    return list(firsts.values()), aliases


def work_for(bands: Bands) -> Callable[[Device, Values, list[Tile]], Sequence[Any]]:
    """Gives the work to do on each job. With bands, each of its results comes with counts."""
    return partial(_summarise_and_count, bands) if bands else summaries.summarise


def rows_of(
    reader: Reader,
    planned: Iterable[Tensor],
    results: summaries.Results,
    with_rows: set[Tensor],
    bands: Bands,
) -> Iterator[tuple[Tensor, PackedRows]]:
    """Merges the results of `work_for(bands)`. A bundle's rows go by its first part, and need no merging."""
    counts: list[Sequence[int]] = []

    def without_counts() -> summaries.Results:
        for tile, (result, own) in results:
            counts.append(own)
            yield tile, result

    plain = without_counts() if bands else results
    for tensor in planned:
        counts.clear()
        if isinstance(tensor, Bundle):
            partials: Partials = next(plain)[1]
            flushed = counts[0] if counts else [NOT_COUNTED] * len(tensor.parts)
            yield tensor.parts[0], PackedRows(bytes(partials.summaries), None, flushed)
            continue
        for own, summary, row_norms in summaries.merged(reader, tensor, plain, tensor in with_rows):
            is_counted = own is tensor and counts and [NOT_COUNTED] not in counts
            flushed = [sum(count for (count,) in counts) if is_counted else NOT_COUNTED]
            yield own, PackedRows(layout_for(own.dtype).pack(summary), row_norms if own in with_rows else None, flushed)


def table_of(
    reader: Reader, order: Sequence[Tensor], rows: Iterable[tuple[Tensor, PackedRows]], bands: Bands
) -> StatisticsTable:
    """Puts the rows in the order of the tensors. Those that were not counted as they were read are read again."""
    places, row_norms, row = dict[Tensor, int](), {}, 0
    packed, flushed = bytearray(len(order) * SUMMARY_BYTES), zeros("q", len(order) if bands else 0)
    for first, own in rows:
        if row == len(order) or order[row] is not first:  # most come in order, and a million places take 50 MB
            places = places or {tensor: place for place, tensor in enumerate(order)}
            row = places[first]
        packed[row * SUMMARY_BYTES : row * SUMMARY_BYTES + len(own.summaries)] = own.summaries
        if own.row_norms is not None:
            row_norms[row] = own.row_norms
        if bands:
            flushed[row : row + len(own.flushed)] = array("q", own.flushed)
        row += len(own.summaries) // SUMMARY_BYTES
    for row in [row for row, count in enumerate(flushed) if count == NOT_COUNTED]:
        band = bands.get(order[row].dtype)
        flushed[row] = Rereader(reader).find(order[row], *band, True).number if band and order[row].count else 0
    return StatisticsTable(order, packed, dict(sorted(row_norms.items())), flushed)


def _summarise_and_count(bands: Bands, device: Device, values: Values, tiles: list[Tile]) -> list[tuple[Any, Any]]:
    """Gives each tile's summary, and how many values of each of its tensors lie in their band.

    A server's reply is counted while it is at hand. A local file is read again, past its hashes and CRCs.
    """
    if plan.is_remote(tiles) and not plan.is_sequential(values.hashings):
        return [(*summaries.summarise(device, values, [tile]), _counts(bands, values, tile)) for tile in tiles]
    with Values(tiles) as again:
        counts = [_counts(bands, again, tile) for tile in tiles]
    return list(zip(summaries.summarise(device, values, tiles), counts, strict=True))


def _counts(bands: Bands, values: Values, tile: Tile) -> list[int]:
    (tensor,) = tile.tensors
    lengths = tensor.counts if isinstance(tensor, Bundle) else [tile.length]
    if tensor.dtype not in bands or not tile.length:
        return [0] * len(lengths)
    member = member_of(tensor.extents[0].source)
    if (member and not member.is_plain) or not tensor.is_one_span:
        return [NOT_COUNTED]
    (low, high), buffer = bands[tensor.dtype], thread_buffer(MAX_VALUE_BYTES * PIECE)
    pieces = plan.cut((tensor,), Box(1, tile.length, 1), PIECE, start=tile.first)
    marks = (marks_in((low, high, -high, -low), Cpu(), values.tile(piece, tensor, buffer)) for piece in pieces)
    if len(lengths) == 1:
        return [sum(some.count(1) for some in marks if 1 in some)]
    joined = b"".join(marks)
    if 1 not in joined:
        return [0] * len(lengths)
    return [joined.count(1, start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


def _offset(tensor: Tensor) -> int:
    return tensor.bytes_in(tensor.extents[0])[1].start
