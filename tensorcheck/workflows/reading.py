"""Streams the values of tensors through a device: one tensor at a time, or two side by side."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TypeVar

from tensorcheck import engine, tiles
from tensorcheck.calculators import calculator_for
from tensorcheck.devices.base import Device
from tensorcheck.devices.runtime.buffers import blank, thread_buffer
from tensorcheck.devices.runtime.cores import thread_count
from tensorcheck.devices.workspace import Box, Comparison, Tolerance
from tensorcheck.dtypes import U8
from tensorcheck.formulas.histogram import Bins
from tensorcheck.records import Measurement
from tensorcheck.storage import Array, LocalFile
from tensorcheck.tiles import Tile
from tensorcheck.workflows.weights import Entry

SIDE_BYTES = 2 << 20  # of a tile
ALL_BUFFERS = 48 << 20  # bytes

Group = tuple[Entry, ...]  # tensors of one shape
Result = TypeVar("Result")


@dataclass
class Reader:
    device: Device
    threads: int | None = None
    progress: Callable[[int, int], None] | None = None
    done: int = 0
    total: int = 0

    def advance(self, size: int) -> None:
        self.done += size
        if self.progress:
            self.progress(self.done, self.total)

    def measure(self, entries: Iterable[Entry]) -> Iterator[Measurement]:
        for _, (first, *rest) in groupby(sorted(entries, key=_paths), _paths):
            with first.member.reopened() as file:
                tensors = [entry.tensor for entry in (first, *rest)]
                yield from engine.measure(file, tensors, self.device, thread_count(self.threads), advance=self.advance)

    def tally(self, entries: Iterable[Entry], bins: Callable[[str], Bins]) -> dict[str, list[int]]:
        """The counts of each tensor that has values, with one more for those that are not finite."""

        def count(tile: Tile, x: Array) -> "array[int]":
            with calculator_for(self.device) as calculator:
                return calculator.tally(x, bins(tile.tensor.name))

        totals: dict[str, list[int]] = {}
        for tile, counts in self.tiles(((entry,) for entry in entries), flat, count):
            before = totals.get(name := tile.tensor.name)
            totals[name] = list(map(int.__add__, before, counts)) if before else list(counts)
        return totals

    def comparer(self, kind: Comparison, record_bytes: int, tolerance: Tolerance = (0.0, 0.0)) -> Callable[..., bytes]:
        """Work for `tiles`, which gives a record for each row of a tile."""

        def compare(tile: Tile, x: Array, y: Array) -> bytes:
            records = blank(U8, tile.box.slots * record_bytes)
            with calculator_for(self.device) as calculator:
                calculator.compare(kind, x, y, tile.box.length, records, tolerance)
            return bytes(records.owner)

        return compare

    def tiles(
        self,
        groups: Iterable[Group],
        cut: Callable[[Group], Iterable[Tile]],
        work: Callable[..., Result],
        side_bytes: int = SIDE_BYTES,
    ) -> Iterator[tuple[Tile, Result]]:
        """`work(tile, *values)` for each tile that `cut` makes of a group's first tensor. Those come together."""
        workers = self.device.tile_workers(min(thread_count(self.threads), max(ALL_BUFFERS // (2 * side_bytes), 1)))

        def run(files: Sequence[LocalFile], named: dict[str, Group], batch: list[Tile]) -> list[tuple[Tile, Result]]:
            start, results = thread_buffer(2 * side_bytes), []
            for tile in batch:
                parts = (tile._replace(tensor=entry.tensor) for entry in named[tile.tensor.name])
                results.append((tile, work(tile, *map(tiles.read, files, parts, (start, start + side_bytes)))))
            return results

        ordered = sorted(groups, key=lambda group: (_paths(*group), group[0].tensor.offset))
        for _, neighbours in groupby(ordered, lambda group: _paths(*group)):
            named = {group[0].tensor.name: group for group in neighbours if group[0].tensor.count}
            with ExitStack() as stack:
                files = [stack.enter_context(entry.member.reopened()) for entry in next(iter(named.values()), ())]
                plan = tiles.batches(tile for group in named.values() for tile in cut(group))
                for batch in stack.enter_context(closing(engine.in_order(partial(run, files, named), plan, workers))):
                    for tile, result in batch:
                        self.advance(sum(entry.tensor.dtype.size(tile.length) for entry in named[tile.tensor.name]))
                        yield tile, result


def room_for(group: Group) -> int:
    """How many values of each of its tensors fit a buffer."""
    return min(tiles.room(entry.tensor.dtype, SIDE_BYTES) for entry in group)


def flat(group: Group) -> Iterator[Tile]:
    return tiles.cut(group[0].tensor, Box(1, group[0].tensor.count, 1), room_for(group))


def size_of(groups: Iterable[Group]) -> int:
    return sum(entry.tensor.size for group in groups for entry in group)


def _paths(*entries: Entry) -> list[str]:
    return [entry.member.path for entry in entries]
