"""Work on tiles that several commands share: comparing two sides, and counting values into bins."""

from array import array
from collections.abc import Mapping, Sequence

from tensorcheck.devices.base import Device
from tensorcheck.devices.runtime.buffers import blank
from tensorcheck.devices.workspace import Comparison, Tolerance
from tensorcheck.dtypes import U8
from tensorcheck.execution import plan
from tensorcheck.execution.calculators import calculator_for
from tensorcheck.execution.plan import Tile
from tensorcheck.execution.run import Reader
from tensorcheck.formulas.histogram import Bins
from tensorcheck.records.tensors import Tensor
from tensorcheck.storage.arrays import Array


def compare(
    device: Device, kind: Comparison, sides: Sequence[Array], length: int, record_bytes: int, tolerance: Tolerance
) -> bytes:
    """Gives a record for each `length` values of two sides."""
    x, y = sides
    records = blank(U8, x.count // length * record_bytes)
    with calculator_for(device) as calculator:
        calculator.compare(kind, x, y, length, records, tolerance)
    return bytes(records.owner)


def histograms(reader: Reader, bins: Mapping[Tensor, Bins]) -> dict[str, list[int]]:
    """Gives the counts of each tensor that has values, with one more for those that fall into no bin."""

    def count(device: Device, tile: Tile, x: Array) -> "array[int]":
        with calculator_for(device) as calculator:
            return calculator.tally(x, named[tile.name])

    named = {tensor.name: own for tensor, own in bins.items()}
    totals: dict[str, list[int]] = {}
    for tile, counts in reader.map(count, (tile for tensor in bins for tile in plan.flat(tensor.as_stored()))):
        before = totals.get(tile.name)
        totals[tile.name] = list(map(int.__add__, before, counts)) if before else list(counts)
    return totals
