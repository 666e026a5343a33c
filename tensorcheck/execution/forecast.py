"""Makes the searches that a rule is sure to ask for while a remote tensor's bytes are at hand.

To read a tensor again would take a request of its own.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorcheck.devices.base import Device
from tensorcheck.devices.cpu.device import Cpu
from tensorcheck.devices.runtime.buffers import thread_buffer
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import MAX_VALUE_BYTES, DType
from tensorcheck.execution import measure, plan
from tensorcheck.execution.bundles import Bundle
from tensorcheck.execution.plan import Tile
from tensorcheck.execution.reread import PIECE, Rereader, joined, search
from tensorcheck.execution.values import Values
from tensorcheck.records.tensors import Member, Tensor
from tensorcheck.rules.subjects import Matches

Bands = Mapping[DType, tuple[float, float]]  # the lowest and highest magnitude to look for in a tensor of each dtype


def summarise_and_search(bands: Bands, device: Device, values: Values, tiles: list[Tile]) -> list[tuple[Any, Any]]:
    """Gives each tile's summary, and the matches in each of its tensors or None."""
    if not plan.is_remote(tiles) or plan.is_sequential(values.hashings):
        return [(result, None) for result in measure.summarise(device, values, tiles)]
    # One tile at a time, since only the latest reply is held.
    return [(*measure.summarise(device, values, [tile]), _searched(bands, values, tile)) for tile in tiles]


def _searched(bands: Bands, values: Values, tile: Tile) -> list[Matches] | None:
    (tensor,) = tile.tensors
    if tensor.dtype not in bands or not _is_in_one_reply(tensor):
        return None
    (low, high), buffer = bands[tensor.dtype], thread_buffer(MAX_VALUE_BYTES * PIECE)

    def matches(part: Tensor, first: int, count: int) -> Matches:
        pieces = plan.cut((part,), Box(1, count, 1), PIECE, start=first)
        found = (search((low, high, -high, -low), Cpu(), piece, values.tile(piece, part, buffer)) for piece in pieces)
        return joined(found, part)

    if isinstance(tensor, Bundle):
        return [matches(part, 0, part.count) for part in tensor.parts]
    return [matches(tensor, tile.first, tile.length)]


def _is_in_one_reply(tensor: Tensor) -> bool:
    source = tensor.extents[0].source
    is_plain = not isinstance(source, Member) or source.is_plain
    return source.is_remote and is_plain and tensor.is_dense and not (tensor.encoding and tensor.encoding.siblings)


@dataclass
class Forecast(Rereader):
    """Answers from the results of `summarise_and_search` where it can."""

    bands: Bands = field(default_factory=dict)
    _found: dict[Tensor, Matches] = field(default_factory=dict)

    def sift(self, results: measure.Results) -> Iterator[tuple[Tile, Any]]:
        """Keeps the matches, and passes the summaries on."""
        for tile, (result, found) in results:
            (tensor,) = tile.tensors
            for part, more in zip(tensor.parts if isinstance(tensor, Bundle) else [tensor], found or (), strict=False):
                self._found[part] = joined([self._found.get(part, Matches(0, 0)), more], part)
            yield tile, result

    def find(self, tensor: Tensor, low: float, high: float, either_sign: bool) -> Matches:
        if either_sign and tensor in self._found and self.bands[tensor.dtype] == (low, high):
            return self._found[tensor]
        return super().find(tensor, low, high, either_sign)
