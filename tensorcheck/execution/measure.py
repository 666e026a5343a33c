"""The work of a scan: it summarises tiles, and merges their summaries in order into each tensor's measurement."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any, cast

from tensorcheck.devices.base import MAX_ROW, MAX_SEGMENTS, Device, KernelSpec, Partial, Partials, Segment, Task
from tensorcheck.devices.runtime.buffers import thread_buffer
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import F32
from tensorcheck.encodings.matrix import Matrix
from tensorcheck.encodings.quantised import Quantised
from tensorcheck.execution import bundles, plan
from tensorcheck.execution.bundles import Bundle
from tensorcheck.execution.columns import FiniteColumns
from tensorcheck.execution.plan import Tile
from tensorcheck.execution.run import Reader
from tensorcheck.execution.values import Values, start_of
from tensorcheck.formulas import statistics
from tensorcheck.formulas.statistics import MAX_BLOCK_BYTES
from tensorcheck.records import Measurement, TensorReport
from tensorcheck.records.tensors import Extent, Member, Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.sheets import Measurements, Sheet
from tensorcheck.storage.arrays import Array, Memory

MAX_ROWS = 1 << 21  # in a tensor whose row norms are kept
CODE_BYTES = 4 << 20  # in a tile of a quantised tensor

WantsRows = Callable[[Tensor], bool]
Results = Iterator[tuple[Tile, Any]]  # a `Partial` for each tile, but `Partials` for a bundle
Measured = Iterator[tuple[Tensor, Measurement]]
Aliases = dict[Tensor, list[Tensor]]


def measure(
    reader: Reader, tensors: Iterable[Tensor], wants_rows: WantsRows = lambda tensor: False
) -> Iterator[tuple[Tensor, Measurement]]:
    """Reads each value once. The tensors are all of files, or all dense arrays in one place, or one strided array."""
    in_turn = ordered(tensors)
    size = task_bytes(reader.device, in_turn[0]) if in_turn else 0
    return merged(reader, in_turn, reader.run(summarise, tiles_of(in_turn, size, wants_rows), size), wants_rows)


def ordered(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Sorts tensors as they are best read, since a device's task holds one dtype."""
    return sorted(tensors, key=lambda tensor: tensor.dtype.name)


def in_bundles(tensors: list[Tensor], size: int) -> list[Tensor]:
    """For a scan, which takes the rows of token tables, and then calls `merged_in_bundles`."""
    if len(tensors) < bundles.MIN_PARTS:
        return tensors
    return list(bundles.bundled(tensors, size, set(roles.token_tables(tensors))))


def in_file_order(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Sorts the tensors of one file for a hash that must see its bytes in turn."""
    return sorted(tensors, key=lambda tensor: tensor.bytes_in(tensor.extents[0])[1].start)


def distinct(tensors: Iterable[Tensor]) -> tuple[list[Tensor], Aliases]:
    """Tied weights are the same view under several names. Gives the first of each, and the others by their first."""
    firsts: dict[object, Tensor] = {}
    aliases: Aliases = {}
    for tensor in tensors:
        view = (
            tensor.dtype,
            tensor.shape,
            tensor.extents,
            tensor.encoding if tensor.type_name != tensor.dtype.name else None,
            roles.is_token_table(tensor),
        )
        if (first := firsts.setdefault(view, tensor)) is not tensor:
            aliases.setdefault(first, []).append(tensor)
    return list(firsts.values()), aliases


def with_aliases(measured: Measured, aliases: Aliases) -> Measured:
    for tensor, found in measured:
        yield tensor, found
        for alias in aliases.get(tensor, ()):
            yield alias, replace(found, statistics=replace(found.statistics, name=alias.name))


def prepare(reader: Reader, tensors: list[Tensor]) -> None:
    """Tells the device which kernels a scan of these tensors takes."""
    if reader.cluster:
        return
    needs = {KernelSpec(dtype) for dtype in {tensor.dtype for tensor in tensors}}
    needs |= {KernelSpec(table.dtype, has_rows=True) for table in roles.token_tables(tensors) if _rows(table).outer > 1}
    for encoding in (tensor.as_stored().encoding for tensor in tensors if tensor.encoding):
        if isinstance(encoding, Quantised):
            needs.add(KernelSpec(F32, encoding.decoder))
        if isinstance(encoding, Matrix) and not encoding.is_transposed:
            needs.add(KernelSpec(encoding.parts["codes"].tensor.dtype))
    reader.device.prepare(needs, reader.threads)


def task_bytes(device: Device, tensor: Tensor) -> int:
    source = tensor.extents[0].source
    return device.task_bytes(source.array(tensor) if isinstance(source, Memory) else None)


def tiles_of(tensors: Iterable[Tensor], size: int, wants_rows: WantsRows) -> Iterator[Tile]:
    """Cuts each tensor in the order of its bytes, into tiles of at most `size` bytes."""
    for tensor in tensors:
        stored, count = tensor.as_stored() if tensor.extents[0].strides or tensor.encoding else tensor, tensor.count
        frame = _rows(tensor) if stored is tensor and wants_rows(tensor) else Box(1, count, 1)
        if len(tensor.extents) > 1 and (runs := _runs(tensor, frame)):
            for piece, box, start in runs:
                yield from (tile._replace(frame=frame) for tile in cut(piece, size, box, start))
        elif (needed := tensor.dtype.size(count)) < size and not tensor.encoding:  # as most of 100,000 tensors are
            yield Tile((stored,), frame, frame, 0, count, needed)
        else:
            yield from cut(stored, size, frame)


def cut(tensor: Tensor, size: int, frame: Box, start: int = 0) -> Iterator[Tile]:
    most = size * 8 // tensor.dtype.bits // 4 * 4  # any 4 values fill whole bytes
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


def _rows(tensor: Tensor) -> Box:
    """Gives a frame with a slot for each row, or with one slot if the tensor is past the limits on row norms."""
    count, rows = tensor.count, tensor.shape[0] if tensor.shape else 0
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
        wants_crcs = isinstance(tensor.extents[0].source, Member) and device.gives_crcs()
        origin, most = values.origin(tensor, wants_crcs, device.shows_reads()), task_bytes(device, tensor)
        on_read = values.on_read(origin)
        dtype, is_gathered = tensor.dtype, isinstance(origin, Array)
        for batch in _batches(rest, 0 if is_gathered else most):  # a strided array is gathered into one buffer
            free, segments, names = 0 if origin else thread_buffer(most), [], []
            for (tensor,), (rows, row, _), _, first, length, size in batch:
                if origin:
                    offset = start_of(tensor) + first * dtype.bits // 8
                else:
                    offset, free = free, free + size
                    values.read(tensor, first, length, offset)
                segments.append(Segment(offset, first, length, row if rows > 1 else 0))
                names.append(tensor.name)
            task = Task(origin or Memory(None, None), dtype, segments, names, wants_crcs and bool(origin), on_read)
            partials += (found := device.summarise(task))
            if task.wants_crcs:
                values.note_crcs(batch, found.crcs)
    return partials


def _decoded(device: Device, values: Values, tile: Tile) -> Partial:
    """Codes that are a stored tensor have statistics of their own, which are taken while they are at hand."""
    (tensor,), (rows, row, _), _, first, length, _ = tile
    coded, codes_address = values.coded(tensor, range(first, first + length))
    segment = Segment(coded.address, first, length, row if rows > 1 else 0)
    (partial,) = device.summarise(Task(coded, F32, [segment], [tensor.name]))
    if not isinstance(matrix := tensor.encoding, Matrix) or matrix.is_transposed:
        return partial
    codes, start, stop = matrix.parts["codes"].tensor, matrix.code_at(first), matrix.code_at(first + length)
    stop = codes.count if first + length == tensor.count else stop
    segment = Segment(codes_address + codes.dtype.size(start), start, stop - start, 0)
    (of_codes,) = device.summarise(Task(Memory(None, None), codes.dtype, [segment], [codes.name]))
    return partial._replace(codes=of_codes.summary)


def _way_of_reading(tile: Tile) -> object:
    """Plain dense tensors of one dtype and one source share a task, as do the members of one file."""
    (tensor,) = tile.tensors
    if not tensor.is_dense or tensor.encoding or isinstance(tensor, Bundle):
        return tensor
    source = tensor.extents[0].source
    if isinstance(source, Member):
        return tensor.dtype, source.file, source.is_plain
    return tensor.dtype, source


def _batches(tiles: list[Tile], most: int) -> Iterator[list[Tile]]:
    start = size = 0
    for stop, tile in enumerate(tiles):
        if stop > start and (size + tile.size > most or stop - start == MAX_SEGMENTS):
            yield tiles[start:stop]
            start, size = stop, 0
        size += tile.size
    yield tiles[start:]


def merged(
    reader: Reader, tensors: Iterable[Tensor], results: Results, wants_rows: WantsRows
) -> Iterator[tuple[Tensor, Measurement]]:
    """`results` are those of the tensors' `tiles_of`. A weight that is made of siblings is followed by its codes."""
    for tensor in tensors:
        total = _total(tensor.count, results)
        measured = _measurement(tensor, total)
        found = measured.statistics
        is_transposed = (tensor.extents[0].strides or tensor.encoding) and tensor.stored_axes()
        if is_transposed and (found.nan or found.posinf or found.neginf or wants_rows(tensor)):
            measured = _with_row_major_places(reader.aside(tensor), tensor, measured, wants_rows(tensor))
        yield tensor, measured
        if total.codes and isinstance(tensor.encoding, Matrix):
            codes = tensor.encoding.stored["codes"]
            yield codes, _measurement(codes, Partial(total.codes, array("d")))


def merged_in_bundles(reader: Reader, tensors: Iterable[Tensor], results: Results) -> Iterator[Measurements]:
    """The same for tensors that are `in_bundles`. One with a value that is not finite gives each part by itself."""
    for is_a_bundle, alike in groupby(tensors, lambda tensor: isinstance(tensor, Bundle)):
        if is_a_bundle:
            yield from (_of_a_bundle(cast(Bundle, bundle), next(results)[1]) for bundle in alike)
        else:
            yield merged(reader, alike, results, roles.is_token_table)


def _of_a_bundle(bundle: Bundle, partials: Partials) -> Measurements:
    def measurement(row: int) -> tuple[Tensor, Measurement]:
        return bundle.parts[row], _measurement(bundle.parts[row], Partial(partials.summary(row), array("d")))

    if sum(partials.column("finite")) < bundle.count:
        return map(measurement, range(len(bundle.parts)))
    ends = (partials.column(field) for field in ("leading", "trailing", "longest"))
    return Sheet(bundle.parts, FiniteColumns(bundle, partials), partials.column("flat"), list(ends), measurement)


def _with_row_major_places(reader: Reader, tensor: Tensor, measured: Measurement, with_rows: bool) -> Measurement:
    """A transposed tensor was read in the order of its bytes, which shows neither its rows nor its first NaN."""
    (rows,), size = reader.in_row_order(tensor), reader.device.task_bytes()
    frame = _rows(tensor) if with_rows else Box(1, tensor.count, 1)
    again = join(tensor, tensor.count, reader.run(summarise, cut(rows, size, frame), size))
    places = "first_nan", "first_posinf", "first_neginf", "row_norms"
    return replace(measured, **{name: getattr(again, name) for name in places})


def join(tensor: Tensor, count: int, results: Results) -> Measurement:
    """Merges the next results, which cover `count` of the tensor's values."""
    return _measurement(tensor, _total(count, results))


def _total(count: int, results: Results) -> Partial:
    total: Partial = next(results)[1]
    while total.summary.runs.length < count:
        _, more = next(results)
        total.row_norms.extend(more.row_norms)
        codes = total.codes and more.codes and statistics.merge(total.codes, more.codes)
        total = Partial(statistics.merge(total.summary, more.summary), total.row_norms, 0, codes)
    return total


def _measurement(tensor: Tensor, total: Partial) -> Measurement:
    (census, moments, runs, flat), row_norms = total.summary, total.row_norms
    low = high = mean = std = None
    l1 = l2 = 0.0
    if moments.finite:
        low, high = census.low + 0, census.high + 0  # -0.0 becomes 0.0: which zero a device meets first is chance
        mean, std, l1, l2 = statistics.finish_moments(moments)
    report = TensorReport(
        name=tensor.name,
        dtype=tensor.type_name,
        shape=tensor.shape,
        count=runs.length,
        nan=census.nan,
        posinf=census.posinf,
        neginf=census.neginf,
        zeros=census.zeros,
        min=low,
        max=high,
        mean=mean,
        std=std,
        l1=l1,
        l2=l2,
    )
    is_exact = tensor.dtype.size(runs.longest) >= MAX_BLOCK_BYTES
    return Measurement(
        report,
        census.first_nan if census.nan else None,
        census.first_posinf if census.posinf else None,
        census.first_neginf if census.neginf else None,
        runs.leading,
        runs.trailing,
        range(runs.start, runs.start + runs.longest) if is_exact else range(0),
        row_norms,
        flat,
    )
