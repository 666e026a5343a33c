"""Reads a tensor again for a rule that it has tripped."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from tensorcheck.devices.base import Device
from tensorcheck.devices.runtime.buffers import thread_buffer, view
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import BOOL
from tensorcheck.execution import measure, plan
from tensorcheck.execution.plan import Tile
from tensorcheck.execution.run import Reader
from tensorcheck.formulas.bands import IN_BANDS
from tensorcheck.records import Measurement
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.subjects import Matches
from tensorcheck.storage.arrays import Array, Memory

PIECE = 1 << 18  # values


@dataclass
class Rereader:
    reader: Reader
    _latest: tuple[Tensor, Tensor] | None = None

    def find(self, tensor: Tensor, low: float, high: float, either_sign: bool) -> Matches:
        reader, bands = self.reader.aside(tensor), (low, high, *((-high, -low) if either_sign else (low, high)))
        tiles = plan.cut((self._readable(reader, tensor),), Box(1, tensor.count, 1), PIECE)
        found = [matches for _, matches in reader.map(partial(_search, bands), tiles, 8 * PIECE) if matches.number]
        return Matches(sum(matches.number for matches in found), found[0].first if found else tensor.count)

    def measure(self, tensor: Tensor, spans: Iterable[range]) -> Iterator[Measurement]:
        reader, spans = self.reader.aside(tensor), list(spans)
        readable = self._readable(reader, tensor)
        size = measure.task_bytes(reader.device, readable)
        tiles = (tile for span in spans for tile in measure.cut(readable, size, Box(1, len(span), 1), span.start))
        results = reader.run(measure.summarise, tiles, size)
        return (measure.join(tensor, len(span), results) for span in spans)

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


def _search(bands: tuple[float, ...], device: Device, tile: Tile, values: Array) -> Matches:
    marks = Array(thread_buffer(PIECE, "marks"), BOOL, (tile.length,), (1,), None, None)
    device.workspace(1).apply(IN_BANDS, [values], Box.whole(values), marks, bands)
    text = bytes(view(marks.address, tile.length))
    place = text.find(1)
    return Matches(text.count(1, place), tile.first + place) if place >= 0 else Matches(0, 0)
