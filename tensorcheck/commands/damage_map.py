"""Finds where in a tensor its bad values lie, for `show`."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorcheck.devices.base import Device
from tensorcheck.devices.runtime.buffers import blank, view
from tensorcheck.devices.workspace import Box, groups
from tensorcheck.dtypes import U8, Specials
from tensorcheck.execution import plan
from tensorcheck.execution.run import Reader
from tensorcheck.formulas.bands import GRADE
from tensorcheck.records import Finding
from tensorcheck.records.comparisons import BadValues, DamageMap
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.magnitudes import HUGE_VALUE, SATURATED, WARNING_ABOVE
from tensorcheck.storage.arrays import Array

MAP_LINES, MAP_COLUMNS = 16, 64
LETTERS = "0.HIN"  # for each grade
FIRST_OF_A_FINDING = "*"
KINDS = {2: "too large", 3: "Inf", 4: "NaN"}  # the grades that are bad
MAX_LISTED = 10_000  # bad values
NAN_IS_LARGEST = Specials.IEEE, Specials.ALL_ONES_NAN  # as a bit pattern


class _GradedTile(NamedTuple):
    """A tile's cells, from a line and a column on. Each of its first bad values has a position and a grade."""

    top: int
    left: int
    cells: NDArray[np.uint8]
    bad: int
    firsts: list[tuple[int, int]]


def map_damage(tensor: Tensor, findings: Sequence[Finding], reader: Reader) -> tuple[DamageMap, BadValues | None]:
    """Draws the tensor as a matrix of cells, each of which shows the worst of its values, and lists the bad ones."""
    rules = {finding.rule for finding in findings}
    axes = [length for length in tensor.shape if length > 1]
    rows = axes[0] if len(axes) > 1 else 1
    frame = Box(1, rows, tensor.count // rows)
    height, width = groups(rows, MAP_LINES), groups(frame.inner, MAP_COLUMNS)
    limit = WARNING_ABOVE.default if HUGE_VALUE.name in rules else sys.float_info.max
    limit = math.nextafter(tensor.dtype.largest, 0) if SATURATED.name in rules else limit

    def graded(device: Device, x: Array, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        out, workspace = blank(U8, x.count), device.workspace(1)
        with workspace:
            workspace.apply(GRADE, [x], Box.whole(x), out, [limit])
        return np.frombuffer(out.owner, np.uint8).reshape(shape)

    def worst(device: Device, tile: plan.Tile, x: Array) -> _GradedTile:
        shape, (top, left) = (tile.box.length, tile.box.inner), divmod(tile.first, frame.inner)
        rows, columns = _cell_starts(top, shape[0], height), _cell_starts(left, shape[1], width)
        if x.gpu is None and x.dtype.specials in NAN_IS_LARGEST:  # then a cell's worst value is its largest
            peaks = _peaks(x, shape, rows, columns)
            cells = graded(device, replace(x, address=peaks.ctypes.data, shape=(peaks.size,)), peaks.shape)
            if cells.max() < min(KINDS):
                return _GradedTile(top // height, left // width, cells, 0, [])
        grades = graded(device, x, shape)
        cells = _largest_of_cells(grades, rows, columns)
        return _GradedTile(top // height, left // width, cells, *_first_bad(grades, tile.first, frame.inner))

    cells = np.zeros((groups(rows, height), groups(frame.inner, width)), np.uint8)
    reader.counter.total += tensor.size
    sides = reader.in_row_order(tensor)
    total, earliest = 0, list[tuple[int, int]]()
    tiles = plan.cut(sides, frame, plan.room(sides), most_slots=plan.room(sides))
    for _, (top, left, grades, count, firsts) in reader.map(worst, tiles):
        total, earliest = total + count, sorted(earliest + firsts)[:MAX_LISTED] if firsts else earliest
        part = cells[top : top + grades.shape[0], left : left + grades.shape[1]]
        np.maximum(part, grades, out=part)
    letters = np.array(list(LETTERS))[cells]
    for finding in findings:
        position = sum(i * math.prod(tensor.shape[axis + 1 :]) for axis, i in enumerate(finding.index or ()))
        cell = position // frame.inner // height, position % frame.inner // width
        letters[cell] = FIRST_OF_A_FINDING if letters[cell] == LETTERS[1] else letters[cell]
    bad = BadValues(total, [(tensor.index(position), KINDS[grade]) for position, grade in earliest])
    return DamageMap(["".join(line) for line in letters], height, width), bad if total else None


def _cell_starts(first: int, length: int, size: int) -> list[int]:
    """Says where cells begin along one axis of a tile, which itself begins at `first`."""
    return [0, *range(size - first % size, length, size)]


def _largest_of_cells(matrix: NDArray[Any], rows: list[int], columns: list[int]) -> NDArray[Any]:
    lines = [band.max(0) for band in np.split(matrix, rows[1:])]  # `reduceat` is slow down the columns
    return np.array([np.maximum.reduceat(line, columns) for line in lines])


def _peaks(x: Array, shape: tuple[int, int], rows: list[int], columns: list[int]) -> NDArray[Any]:
    """Gives the bit pattern of each cell's largest magnitude, which is its largest pattern as signed or as unsigned."""
    data, width = view(x.address, x.dtype.size(x.count)), x.dtype.size(1)
    both = (_largest_of_cells(np.frombuffer(data, f"{kind}{width}").reshape(shape), rows, columns) for kind in "iu")
    magnitude = (1 << x.dtype.exponent + x.dtype.mantissa) - 1
    return np.array([largest.view(f"u{width}") & magnitude for largest in both]).max(0)  # type: ignore[no-any-return]


def _first_bad(grades: NDArray[np.uint8], first: int, row: int) -> tuple[int, list[tuple[int, int]]]:
    """Counts a tile's bad values, and gives the positions and the grades of the first."""
    is_bad, flat = (grades >= min(KINDS)).ravel(), grades.ravel()
    count, places = int(is_bad.sum()), list[int]()
    for start in range(0, len(is_bad), MAX_LISTED):
        if len(places) >= min(count, MAX_LISTED):
            break
        places += (is_bad[start : start + MAX_LISTED].nonzero()[0] + start).tolist()
    width = grades.shape[1]
    return count, [(first + place // width * row + place % width, int(flat[place])) for place in places]
