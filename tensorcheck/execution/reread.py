"""Reads a tensor again for a rule that it has tripped."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

from tensorcheck.devices.base import Device
from tensorcheck.devices.runtime.buffers import as_array, thread_buffer, view, zeros
from tensorcheck.devices.runtime.threads import Result
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import BOOL, BYTE_GROUP, F64, MAX_VALUE_BYTES
from tensorcheck.execution import plan, summaries
from tensorcheck.execution.plan import Tile
from tensorcheck.execution.run import Reader
from tensorcheck.formulas import COPY
from tensorcheck.formulas.bands import IN_BANDS
from tensorcheck.records import TensorReport
from tensorcheck.records.tensors import Source, Tensor, file_of
from tensorcheck.statistics import LEAST_FILL_BYTES, Matches, Measurement, Question, measurement_of
from tensorcheck.storage.arrays import Array, Memory

PIECE = 1 << 18  # values
SAMPLES, SAMPLE_VALUES = 32, 8192


class _ByteRun(NamedTuple):
    start: int
    length: int
    byte: int


@dataclass(eq=False, repr=False)
class Rereader:
    reader: Reader
    _latest: tuple[Tensor, Tensor] | None = None

    def find(self, tensor: Tensor, low: float, high: float, either_sign: bool) -> Matches:
        bands = low, high, *((-high, -low) if either_sign else (low, high))
        found = [matches for matches in self._in_pieces(tensor, partial(search, bands)) if matches.number]
        return Matches(sum(matches.number for matches in found), found[0].first if found else tensor.count)

    def measure(self, tensor: Tensor, spans: Iterable[range]) -> Iterator[Measurement]:
        reader, spans = self.reader.aside(tensor), list(spans)
        readable = self._readable(reader, tensor)
        size = summaries.task_bytes(reader.device, readable)
        tiles = (tile for span in spans for tile in summaries.cut(readable, size, Box(1, len(span), 1), span.start))
        results = reader.run(summaries.summarise, tiles, size)
        measured = [measurement_of(tensor, summaries.join(len(span), results).summary) for span in spans]
        reader.confirm(_files_of(tensor))
        return iter(measured)

    def ask(self, tensor: Tensor, question: Question) -> Sequence[float]:
        return {"typical": self._typical, "fill": self._fill, "fractions": self._fractions}[question](tensor)

    def _typical(self, tensor: Tensor) -> Sequence[float]:
        """Gives the RMS of a typical block: the upper quartile of some, since half a matrix may be dead channels."""
        step = tensor.count // SAMPLES // BYTE_GROUP * BYTE_GROUP
        size = min(max(step, BYTE_GROUP), SAMPLE_VALUES)
        starts = range(0, tensor.count - size + 1, max(step, size))
        blocks = (
            found.statistics for found in self.measure(tensor.as_stored(), (range(at, at + size) for at in starts))
        )
        sizes = sorted(block.l2 / math.sqrt(size - (block.zeros or 0)) for block in blocks if block.l2)
        return sizes[(len(sizes) - 1) * 3 // 4 :][:1]

    def _fill(self, tensor: Tensor) -> Sequence[float]:
        """Gives the longest run of one byte other than 0. A pass of the kernel rules one out sooner than a search."""
        stored = tensor.as_stored()
        if not all(whole.flat for whole in self.measure(stored, [range(tensor.count)])):
            return ()
        longest = last = _ByteRun(0, 0, 0)
        for run in chain.from_iterable(self._in_pieces(stored, _runs_of_one_byte)):
            goes_on = run.start == last.start + last.length and run.byte == last.byte
            last = last._replace(length=last.length + run.length) if goes_on else run
            if last.byte and last.length > longest.length:
                longest = last
        return longest

    def _fractions(self, tensor: Tensor) -> Sequence[float]:
        places = [place for piece in self._in_pieces(tensor, _fractional_places) for place in piece]
        return (len(places), places[0]) if places else ()

    def _in_pieces(self, tensor: Tensor, work: Callable[[Device, Tile, Array], Result]) -> Iterator[Result]:
        reader = self.reader.aside(tensor)
        tiles = plan.cut((self._readable(reader, tensor),), Box(1, tensor.count, 1), PIECE)
        yield from (result for _, result in reader.map(work, tiles, MAX_VALUE_BYTES * PIECE))
        reader.confirm(_files_of(tensor))

    def _readable(self, reader: Reader, tensor: Tensor) -> Tensor:
        """Copies a tensor that lies on a GPU or in a slow order, and keeps the copy until another is asked for."""
        if not self._latest or self._latest[0] is not tensor:
            source = tensor.extents[0].source
            if isinstance(source, Memory):
                copy = reader.device.adopt(source.array(tensor))
                self._latest = tensor, Memory(None, copy).tensor(tensor.name, copy)
            else:
                self._latest = tensor, reader.in_row_order(tensor)[0]
        return self._latest[1]


def statistics_of(tensor: Tensor, reader: Reader) -> TensorReport:
    """Measures one tensor, wherever it lies, for a command that has not measured it."""
    return next(Rereader(reader).measure(tensor, [range(tensor.count)])).statistics


def _files_of(tensor: Tensor) -> set[Source]:
    return {file_of(extent.source) for extent in tensor.extents}


def marks_in(bands: tuple[float, ...], device: Device, values: Array) -> bytes:
    """Gives a 1 for each value that lies in either band, and a 0 for any other."""
    marks = Array(thread_buffer(PIECE, "marks"), BOOL, (values.count,), (1,), None, None)
    device.workspace(1).apply(IN_BANDS, [values], Box.whole(values), marks, bands)
    return bytes(view(marks.address, values.count))


def search(bands: tuple[float, ...], device: Device, tile: Tile, values: Array) -> Matches:
    text = marks_in(bands, device, values)
    place = text.find(1)
    return Matches(text.count(1, place), tile.first + place) if place >= 0 else Matches(0, 0)


def _runs_of_one_byte(device: Device, tile: Tile, values: Array) -> list[_ByteRun]:
    """Gives each run that meets a probe, as all long ones do, or an end of the tile."""
    data, offset = view(values.address, values.dtype.size(tile.length)), values.dtype.size(tile.first)
    runs, stop = [], 0
    for probe in *range(0, len(data), LEAST_FILL_BYTES), len(data) - 1:
        if probe >= stop:
            byte = bytes(data[probe : probe + 1])
            start = stop + len(bytes(data[stop:probe]).rstrip(byte))
            stop = next(re.compile(re.escape(byte) + b"+").finditer(data, probe)).end()
            runs.append(_ByteRun(offset + start, stop - start, byte[0]))
    return runs


def _fractional_places(device: Device, tile: Tile, values: Array) -> list[int]:
    numbers = zeros("d", tile.length)
    device.workspace(1).apply(COPY, [values], Box.whole(values), as_array(numbers, F64))
    return [tile.first + i for i, x in enumerate(numbers) if math.isfinite(x) and not x.is_integer()]
