"""The work of a scan: it summarises tiles, and merges their summaries in order into each tensor's measurement."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from tensorcheck.devices.base import (
    MAX_ROW,
    Device,
    KernelSpec,
    Partial,
    Partials,
    Segment,
    Task,
    fits_a_task,
)
from tensorcheck.devices.runtime.buffers import thread_buffer
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import BYTE_GROUP, F32
from tensorcheck.encodings.matrix import Matrix
from tensorcheck.encodings.quantised import Quantised
from tensorcheck.execution import bundles, plan
from tensorcheck.execution.bundles import Bundle
from tensorcheck.execution.plan import Tile
from tensorcheck.execution.run import Reader
from tensorcheck.execution.values import Values
from tensorcheck.formulas import statistics
from tensorcheck.formulas.statistics import Summary
from tensorcheck.records.tensors import Extent, Member, Tensor
from tensorcheck.statistics import LEAST_HOLE_BYTES, Measurement, measurement_of
from tensorcheck.storage.arrays import Array, Memory

MAX_ROWS = 1 << 21  # in a tensor whose row norms are kept
CODE_BYTES = 4 << 20  # in a tile of a quantised tensor

Results = Iterator[tuple[Tile, Any]]  # a `Partial` for each tile, but `Partials` for a bundle


def measure(reader: Reader, tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, Measurement]]:
    """Reads each value once. The tensors are all of files, or all dense arrays in one place, or one strided array."""
    planned, results = read_all(reader, tensors, set())
    for tensor in planned:
        for own, summary, _ in merged(reader, tensor, results, with_rows=False):
            yield own, measurement_of(own, summary)


def by_dtype(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Sorts tensors as they are best read, since a device's task holds one dtype."""
    return sorted(tensors, key=lambda tensor: tensor.dtype.name)


def read_all(reader: Reader, tensors: Iterable[Tensor], with_rows: set[Tensor]) -> tuple[list[Tensor], Results]:
    """Gives the tensors in the order in which they are read, and the results of their tiles."""
    planned = by_dtype(tensors)
    size = task_bytes(reader.device, planned[0].as_stored()) if planned else 0
    return planned, reader.run(summarise, tiles_of(planned, size, with_rows), size)


def prepare(reader: Reader, tensors: list[Tensor], with_rows: set[Tensor]) -> None:
    """Tells the device which kernels a scan of these tensors takes."""
    if reader.cluster:
        return
    needs = {KernelSpec(dtype) for dtype in {tensor.dtype for tensor in tensors}}
    needs |= {KernelSpec(table.dtype, has_rows=True) for table in with_rows if _row_of(_frame(table, with_rows=True))}
    for encoding in (tensor.as_stored().encoding for tensor in tensors if tensor.encoding):
        if isinstance(encoding, Quantised):
            needs.add(KernelSpec(F32, encoding.decoder))
        if matrix := _with_stored_codes(encoding):
            needs.add(KernelSpec(matrix.parts["codes"].tensor.dtype))
    reader.device.prepare(needs, reader.threads)


def task_bytes(device: Device, tensor: Tensor) -> int:
    source = tensor.extents[0].source
    return device.task_bytes(source.array(tensor) if isinstance(source, Memory) else None)


def tiles_of(tensors: Iterable[Tensor], size: int, with_rows: set[Tensor]) -> Iterator[Tile]:
    """Cuts each tensor in the order of its bytes, into tiles of at most `size` bytes."""
    for tensor in tensors:
        stored = tensor if tensor.is_plain else tensor.as_stored()
        frame = _frame(tensor, stored is tensor and tensor in with_rows)
        if len(tensor.extents) > 1 and (runs := _runs(tensor, frame)):
            for piece, box, start in runs:
                yield from (tile._replace(frame=frame) for tile in cut(piece, size, box, start))
        else:
            yield from cut(stored, size, frame)


def cut(tensor: Tensor, size: int, frame: Box, start: int = 0) -> Iterator[Tile]:
    most = size * 8 // tensor.dtype.bits // BYTE_GROUP * BYTE_GROUP
    if isinstance(tensor.encoding, Quantised):
        most = tensor.encoding.tile_values(min(size, CODE_BYTES))
    return plan.cut((tensor,), frame, most, MAX_ROWS, start)


def _runs(tensor: Tensor, frame: Box) -> list[tuple[Tensor, Box, int]]:
    """Extents that each hold a range of positions, as the rows of a rank do, are read as dense tensors.

    Gives for each a tensor that is right only within that range, the range's part of the frame, and its start.
    """
    runs = []
    for extent in tensor.extents:
        if not (run := tensor.positions_in(extent)) or (frame.outer > 1 and len(run) % frame.length):
            return []
        dense = Extent(extent.source, extent.offset - tensor.bytes_for(run.start))
        box = Box(len(run) // frame.length, frame.length, 1) if frame.outer > 1 else Box(1, len(run), 1)
        runs.append((replace(tensor, extents=(dense,)), box, run.start))
    return sorted(runs, key=lambda run: run[2])


def _frame(tensor: Tensor, with_rows: bool) -> Box:
    """Gives a slot for each row if their norms are wanted and the tensor is within the limits on those, or else one."""
    count, rows = tensor.count, tensor.shape[0] if with_rows and tensor.shape else 0
    row = count // rows if 0 < rows <= MAX_ROWS else 0
    return Box(rows, row, 1) if 0 < row <= MAX_ROW and row * tensor.dtype.bits % 8 == 0 else Box(1, count, 1)


def summarise(device: Device, values: Values, tiles: list[Tile]) -> list[Any]:
    """Hands the device as many tiles at once as it can take. What it cannot read by itself is first put in a buffer."""
    partials: list[Partial | Partials] = []
    for _, alike in groupby(tiles, _way_of_reading):
        rest = list(alike)
        tensor = rest[0].tensors[0]
        if isinstance(tensor, Bundle):
            partials.append(bundles.summarise(device, values, tensor))
            continue
        if isinstance(tensor.encoding, Quantised) and tensor.count:
            partials += (_decoded(device, values, tile) for tile in rest)
            continue
        wants_crcs = bool(tensor.extents[0].source.checked) and device.gives_crcs()
        origin, most = values.origin(tensor, wants_crcs, device.shows_reads()), task_bytes(device, tensor)
        dtype, is_gathered = tensor.dtype, isinstance(origin, Array)
        for batch in _batches(rest, 0 if is_gathered else most):  # a strided array is gathered into one buffer
            free, segments, names = 0 if origin else thread_buffer(most), [], []
            for (tensor,), frame, _, first, length, size in batch:
                offset, free = values.offset_of(origin, tensor, first, length, free), free + size
                segments.append(Segment(offset, first, length, _row_of(frame)))
                names.append(tensor.name)
            task = values.task(origin, dtype, segments, names, wants_crcs)
            found = device.summarise(task)
            partials += found
            if task.wants_crcs:
                values.note_crcs(batch, found.crcs)
    return partials


def _row_of(frame: Box) -> int:
    """Gives the length of the rows whose norms are wanted, or 0. Only such a tensor's frame has several rows."""
    return frame.length if frame.outer > 1 else 0


def _decoded(device: Device, values: Values, tile: Tile) -> Partial:
    """Summarises a tile of a quantised tensor, and also its codes if they are a stored tensor."""
    (tensor,), frame, _, first, length, _ = tile
    coded, codes_address = values.coded(tensor, range(first, first + length))
    segment = Segment(coded.address, first, length, _row_of(frame))
    (partial,) = device.summarise(Task(coded, F32, [segment], [tensor.name]))
    if not (matrix := _with_stored_codes(tensor.encoding)):
        return partial
    codes, start, stop = matrix.parts["codes"].tensor, matrix.code_at(first), matrix.code_at(first + length)
    stop = codes.count if first + length == tensor.count else stop
    segment = Segment(codes_address + codes.dtype.size(start), start, stop - start, 0)
    (of_codes,) = device.summarise(Task(Memory(None, None), codes.dtype, [segment], [codes.name]))
    return partial._replace(codes=of_codes.summary)


def _with_stored_codes(encoding: object) -> Matrix | None:
    """Gives the encoding if its codes are a stored tensor that is read in order, and so is summarised on the way."""
    return encoding if isinstance(encoding, Matrix) and not encoding.is_transposed else None


def _way_of_reading(tile: Tile) -> object:
    """Plain dense tensors of one dtype and one source share a task, as do the members of one file."""
    (tensor,) = tile.tensors
    if not tensor.is_plain or isinstance(tensor, Bundle):
        return tensor
    source = tensor.extents[0].source
    if isinstance(source, Member):
        return tensor.dtype, source.file, source.is_plain
    return tensor.dtype, source


def _batches(tiles: list[Tile], most: int) -> Iterator[list[Tile]]:
    start = size = 0
    for stop, tile in enumerate(tiles):
        if stop > start and not fits_a_task(size + tile.size, stop - start + 1, most):
            yield tiles[start:stop]
            start, size = stop, 0
        size += tile.size
    yield tiles[start:]


def merged(
    reader: Reader, tensor: Tensor, results: Results, with_rows: bool
) -> Iterator[tuple[Tensor, Summary, Sequence[float]]]:
    """Merges the next results, which are those of the tensor's tiles, and gives its summary and its row norms.

    A weight that is made of siblings is followed by its codes.
    """
    total = join(tensor.count, results)
    summary, row_norms = total.summary, total.row_norms
    if not tensor.is_plain and tensor.stored_axes():
        # It was read in the order of its bytes, which shows neither its rows nor its first NaN.
        wants_runs = tensor.path is None and tensor.bytes_for(summary.census.zeros) >= LEAST_HOLE_BYTES
        if with_rows or wants_runs or not summary.is_finite:
            again = _in_row_order(reader.aside(tensor), tensor, with_rows)
            runs = again.summary.runs if wants_runs else summary.runs
            summary, row_norms = summary._replace(census=again.summary.census, runs=runs), again.row_norms
    yield tensor, summary, row_norms
    if total.codes and isinstance(tensor.encoding, Matrix):
        yield tensor.encoding.stored["codes"], total.codes, ()


def _in_row_order(reader: Reader, tensor: Tensor, with_rows: bool) -> Partial:
    (in_rows,) = reader.in_row_order(tensor)
    size = task_bytes(reader.device, in_rows)
    tiles = cut(in_rows, size, _frame(tensor, with_rows))
    return join(tensor.count, reader.run(summarise, tiles, size))


def join(count: int, results: Results) -> Partial:
    """Merges the next results, which cover so many values."""
    total: Partial = next(results)[1]
    while total.summary.runs.length < count:
        _, more = next(results)
        total.row_norms.extend(more.row_norms)
        codes = total.codes and more.codes and statistics.merge(total.codes, more.codes)
        total = Partial(statistics.merge(total.summary, more.summary), total.row_norms, 0, codes)
    return total
