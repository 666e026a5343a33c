"""Neighbouring tensors that are planned, read and judged as one, since Python's work on each outweighs its read."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, repeat

from tensorcheck.devices.base import MAX_SEGMENTS, READ_BYTES, Device, Partials, Segment, fits_a_task
from tensorcheck.devices.runtime.buffers import thread_buffer
from tensorcheck.execution import plan
from tensorcheck.execution.values import Values
from tensorcheck.records.tensors import Member, Tensor
from tensorcheck.storage.arrays import Memory

MIN_PARTS = 2


@dataclass(slots=True, eq=False)
class Bundle(Tensor):
    """In a file its parts follow each other without a gap, so to all but a device it is one flat tensor."""

    parts: Sequence[Tensor] = ()
    counts: Sequence[int] = ()


def bundled(tensors: Sequence[Tensor], most_bytes: int, apart: set[Tensor]) -> list[Tensor]:
    """Puts a bundle in the place of each long run of plain tensors. Those that must stay `apart` end a run."""
    return list(tensors if len(tensors) < MIN_PARTS else _runs(tensors, most_bytes, apart))


def _runs(tensors: Iterable[Tensor], most_bytes: int, apart: set[Tensor]) -> Iterator[Tensor]:
    run: list[Tensor] = []
    counts: list[int] = []
    is_open, source, dtype, end, size = False, None, None, 0, 0  # of the run
    shape, count, its_size = None, 0, 0  # of the last tensor, whose shape the next is likely to share
    for tensor in tensors:
        its_source, offset, _, _ = tensor.extents[0]
        if tensor.shape is not shape or tensor.dtype is not dtype:
            shape, count = tensor.shape, tensor.count
            its_size = tensor.dtype.size(count)
        may_join = count > 0 and tensor.is_plain and tensor not in apart
        follows = its_source is source and tensor.dtype is dtype and (offset == end or type(source) is Memory)
        has_room = fits_a_task(size + its_size, len(run) + 1, most_bytes)
        if not (is_open and may_join and follows and has_room):
            yield from _as_one(run, counts)
            run, counts, source, dtype, size = [], [], its_source, tensor.dtype, 0
            is_open = may_join and type(source) is not Member  # each of which has a checksum of its own
        run.append(tensor)
        counts.append(count)
        end, size = offset + its_size, size + its_size
    yield from _as_one(run, counts)


def _as_one(run: list[Tensor], counts: list[int]) -> list[Tensor]:
    return run if len(run) < MIN_PARTS else [_bundle(run, counts)]


def bundled_pairs(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    """The same for a comparison, which takes parts of one length that follow each other on both sides."""

    def run_of(numbered: tuple[int, tuple[Tensor, Tensor]]) -> object:
        """Gives a key that the pairs of one run share. It holds the places at which a pair numbered 0 would lie."""
        number, (x, y) = numbered
        if not (x.is_plain and y.is_plain):
            return number
        (of_x, at_x, _, _), (of_y, at_y, _, _) = x.extents[0], y.extents[0]
        count, dtype_x, dtype_y = math.prod(x.shape), x.dtype, y.dtype
        starts = 8 * at_x - number * count * dtype_x.bits, 8 * at_y - number * count * dtype_y.bits
        return count, starts, dtype_x, dtype_y, of_x, of_y

    for _, numbered in groupby(enumerate(pairs), run_of):
        run = [pair for _, pair in numbered]
        count = run[0][0].count
        most = min(plan.room(run[0]) // count, MAX_SEGMENTS) if count else 0
        if min(most, len(run)) < MIN_PARTS or any(side.dtype.is_complex for side in run[0]):
            yield from run
            continue
        for start in range(0, len(run), most):
            xs, ys = zip(*run[start : start + most], strict=True)
            yield _bundle(xs, [count] * len(xs)), _bundle(ys, [count] * len(ys))


def _bundle(parts: Sequence[Tensor], counts: Sequence[int]) -> Bundle:
    return Bundle(parts[0].name, parts[0].dtype, (sum(counts),), parts[0].extents, parts=parts, counts=counts)


def summarise(device: Device, values: Values, bundle: Bundle) -> Partials:
    """Summarises each part. A tiny bundle is read from its file in one call, and a larger one by the device."""
    origin = values.origin(bundle, shows_reads=device.shows_reads())
    offsets: Iterable[int]
    if isinstance(bundle.extents[0].source, Memory):
        offsets = [part.extents[0].offset for part in bundle.parts]
    else:
        origin = origin if bundle.size > READ_BYTES else None
        start = values.offset_of(origin, bundle, 0, bundle.count, 0 if origin else thread_buffer(device.task_bytes()))
        offsets = accumulate(map(bundle.dtype.size, bundle.counts[:-1]), initial=start)
    fields = zip(offsets, repeat(0), bundle.counts, repeat(0))
    segments: list[Segment] = list(map(tuple.__new__, repeat(Segment), fields))  # four times as fast as its own call
    names = [part.name for part in bundle.parts]
    return device.summarise(values.task(origin, bundle.dtype, segments, names))
