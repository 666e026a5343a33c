"""What a checkpoint holds, or one tensor in depth."""

import math
import sys
from collections.abc import Sequence

from tensorcheck import tiles
from tensorcheck.devices.runtime.buffers import blank
from tensorcheck.devices.runtime.cores import thread_count
from tensorcheck.devices.workspace import Box, groups
from tensorcheck.dtypes import U8
from tensorcheck.errors import TensorcheckError
from tensorcheck.formulas.bands import GRADE
from tensorcheck.formulas.histogram import bins_between
from tensorcheck.records import Finding, NotChecked, TensorReport
from tensorcheck.records.comparisons import CloseUp, DamageMap, FileHeader, Histogram, TreeReport
from tensorcheck.rules.magnitudes import HUGE_VALUE, SATURATED, WARNING_ABOVE
from tensorcheck.rules.policy import Policy
from tensorcheck.storage import Array
from tensorcheck.words import listed, matches, nearest
from tensorcheck.workflows import weights
from tensorcheck.workflows.inspection import Inspection
from tensorcheck.workflows.reading import Reader, room_for
from tensorcheck.workflows.weights import Entry, Weights

BINS = 20
MAP_LINES, MAP_COLUMNS = 16, 64
LETTERS = "0.HIN"  # for each grade
FIRST_OF_A_FINDING = "*"


def tree(path: str) -> TreeReport:
    found = weights.load(path, model_only=False)
    files = (
        FileHeader(path=m.path, bytes=m.size, metadata=m.metadata, tensors=tuple(m.selected)) for m in found.members
    )
    unread = NotChecked(path=None, reason="the values: only headers were read", blocking=False)
    return TreeReport(
        path=path, files=tuple(files), findings=tuple(found.findings), not_checked=(*found.not_checked, unread)
    )


def close_up(path: str, name: str, reader: Reader) -> CloseUp | TreeReport:
    """If the path leads to no tensor at all, the tree says why."""
    if not (found := weights.load(path, model_only=False)).entries:
        return tree(path)
    member, tensor = entry = _find(found, name)
    inspection = Inspection(member.path, {}, Policy())
    reader.total = 2 * tensor.size
    if tensor.name not in found.unreadable:
        with member.reopened() as file:
            inspection.read(file, [tensor], reader.device, thread_count(reader.threads), reader.advance)
        inspection.record(member.path, member.size, [tensor])
    statistics, placed = inspection.statistics.get(tensor.name), [f for f in inspection.findings if f.index]
    return CloseUp(
        path=member.path,
        tensor=tensor,
        statistics=statistics,
        histogram=_histogram(entry, statistics, reader) if statistics else None,
        damage=_damage(entry, placed, reader) if placed else None,
        findings=(*(f for f in found.findings if f.path == member.path), *inspection.findings),
        not_checked=tuple(gap for gap in found.not_checked if gap.path == member.path),
        npu=reader.device.npu_report(),
    )


def _find(found: Weights, name: str) -> Entry:
    """A glob or the end of a name will do, if only one tensor fits."""
    if name in found.entries:
        return found.entries[name]
    fitting = [known for known in found.entries if matches(known, name) or known.endswith((f".{name}", f"/{name}"))]
    if len(fitting) > 1:
        raise TensorcheckError(f"{name!r} fits {listed(fitting)}; name one")
    if not fitting:
        raise TensorcheckError(f"{found.path} has no tensor {name!r}; {nearest(name, found.entries)}")
    return found.entries[fitting[0]]


def _histogram(entry: Entry, found: TensorReport, reader: Reader) -> Histogram | None:
    if (low := found.min) is None or (high := found.max) is None:
        return None
    count = 1 if low == high else BINS
    if entry.tensor.dtype.is_integer and high < 2**52 > -low:  # each bin holds as many integers as the others
        width = groups(int(high - low) + 1, BINS)
        count = groups(int(high - low) + 1, width)
        edges, bins = (
            [low + i * width for i in range(count + 1)],
            bins_between(low - 0.5, low - 0.5 + count * width, count),
        )
    else:
        edges = [low * (1 - i / count) + high * (i / count) for i in range(count + 1)]
        bins = bins_between(low, high, count)
    return Histogram(edges, reader.tally([entry], lambda _: bins)[entry.tensor.name][:-1])


def _damage(entry: Entry, findings: Sequence[Finding], reader: Reader) -> DamageMap:
    """A cell shows the worst of its values."""
    import numpy as np

    tensor, rules = entry.tensor, {finding.rule for finding in findings}
    axes = [length for length in tensor.shape if length > 1]
    frame = Box(1, rows := axes[0] if len(axes) > 1 else 1, tensor.count // rows)
    height, width = groups(rows, MAP_LINES), groups(frame.inner, MAP_COLUMNS)
    limit = WARNING_ABOVE.default if HUGE_VALUE.name in rules else sys.float_info.max
    limit = math.nextafter(tensor.dtype.largest, 0) if SATURATED.name in rules else limit

    def worst(tile: tiles.Tile, x: Array) -> "tuple[int, int, np.typing.NDArray[np.uint8]]":
        with (workspace := reader.device.workspace(1)):
            workspace.apply(GRADE, [x], Box.whole(x), out := blank(U8, x.count), [limit])
        grades = np.frombuffer(out.owner, np.uint8).reshape(tile.box.length, tile.box.inner)
        top, left = divmod(tile.position, frame.inner)
        for axis, (start, size) in enumerate(((top, height), (left, width))):
            grades = np.maximum.reduceat(grades, [0, *range(size - start % size, grades.shape[axis], size)], axis)
        return top // height, left // width, grades

    cells = np.zeros((groups(rows, height), groups(frame.inner, width)), np.uint8)
    reader.total += tensor.size
    for _, (top, left, grades) in reader.tiles(
        [(entry,)], lambda group: tiles.cut(tensor, frame, room_for(group)), worst
    ):
        part = cells[top : top + grades.shape[0], left : left + grades.shape[1]]
        np.maximum(part, grades, out=part)
    letters = np.array(list(LETTERS))[cells]
    for finding in findings:
        position = sum(i * math.prod(tensor.shape[axis + 1 :]) for axis, i in enumerate(finding.index or ()))
        cell = position // frame.inner // height, position % frame.inner // width
        letters[cell] = FIRST_OF_A_FINDING if letters[cell] == LETTERS[1] else letters[cell]
    return DamageMap(["".join(line) for line in letters], height, width)
