"""What a checkpoint holds, or one tensor in depth."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.combine import Combined, load_model
from tensorcheck.checkpoints.kinds import kind_of
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.scan.judge import judge
from tensorcheck.commands.scan.reference import Counterparts
from tensorcheck.devices.base import Device
from tensorcheck.devices.runtime.buffers import blank, view
from tensorcheck.devices.workspace import Box, groups
from tensorcheck.dtypes import U8, Specials
from tensorcheck.encodings.matrix import Matrix
from tensorcheck.encodings.weights import QuantisedWeights
from tensorcheck.errors import ReadError, TensorcheckError
from tensorcheck.execution import plan
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.compare import histograms
from tensorcheck.execution.measure import Measurer, Wanted
from tensorcheck.execution.run import ByteCounter, Reader
from tensorcheck.formulas.bands import GRADE
from tensorcheck.formulas.histogram import bins_between
from tensorcheck.records import CheckpointReport, Finding, NotChecked, TensorReport
from tensorcheck.records.comparisons import BadValues, CloseUp, DamageMap, FileHeader, Histogram, TreeReport
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.magnitudes import HUGE_VALUE, SATURATED, WARNING_ABOVE
from tensorcheck.rules.policy import Policy
from tensorcheck.rules.roles import token_tables
from tensorcheck.storage.arrays import Array
from tensorcheck.words import listed, matches, nearest

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

BINS = 20
MAP_LINES, MAP_COLUMNS = 16, 64
LETTERS = "0.HIN"  # for each grade
FIRST_OF_A_FINDING = "*"
KINDS = {2: "too large", 3: "Inf", 4: "NaN"}  # the grades that are bad
MAX_LISTED = 10_000  # bad values
NAN_IS_LARGEST = Specials.IEEE, Specials.ALL_ONES_NAN  # as a bit pattern


class _Graded(NamedTuple):
    """A tile's cells, from a line and a column on. Each of its first bad values has a position and a grade."""

    top: int
    left: int
    cells: "NDArray[np.uint8]"
    bad: int
    firsts: list[tuple[int, int]]


def show(path: str, name: str | None, is_decoded: bool, reader: Reader) -> CloseUp | TreeReport:
    """Gives one tensor in depth, or the tree of all. If the path leads to no tensor, the tree says why."""
    model = load_model(path, model_only=False)
    if name is None or not model.tensors:
        return _tree(model, is_decoded)
    weights = {weight.name: weight for weight in model.quantised.weights.values()}
    tensor = _find(model, {**model.tensors, **weights} if is_decoded else {**weights, **model.tensors}, name)
    use = model.quantised.uses.get(tensor.name)
    is_disguised = use is not None and use.role == "codes" and use.dtype is not tensor.dtype
    return _close_up(model, use.weight if use and is_disguised else tensor, reader)


def _tree(model: Combined, is_decoded: bool) -> TreeReport:
    files = []
    for place, part in model.parts:
        for file in part.files:
            own: Iterable[Tensor] = file.selected
            if is_decoded:
                own = part.quantised.applied_to({tensor.name: tensor for tensor in own}).values()
            tensors = tuple(replace(t, name=place + t.name) if place else t for t in own)
            metadata = file.header.metadata
            files.append(FileHeader(path=file.path, bytes=file.version.size, metadata=metadata, tensors=tensors))
    files += (FileHeader(path=v.path, bytes=v.size, metadata={}, tensors=()) for v in model.companions)
    gaps = *model.not_checked, NotChecked(path=None, reason="the values: only headers were read", blocking=False)
    kind = kind_of([part for _, part in model.parts])
    return TreeReport(
        path=model.path or "", kind=kind, files=tuple(files), findings=tuple(model.findings), not_checked=gaps
    )


def _judged_alone(part: Checkpoint, tensor: Tensor, stored: Tensor, reader: Reader) -> CheckpointReport:
    """Scans one tensor. `stored` is itself or its codes; codes that are asked for alone count as plain numbers."""
    file = next(file for file in part.files if stored.name in (own.name for own in file.header.tensors))
    readable = [stored] if tensor.is_readable else []
    weights = [tensor] if readable and tensor is not stored else []
    file = file._replace(selected=[part.tensors[stored.name]], tensors=readable, weights=weights)
    alone = part.but(files=[file], state=())
    if tensor is stored and tensor.name in part.quantised.weights:
        alone = alone.but(quantised=QuantisedWeights())
    measurer = Measurer(replace(reader, meter=ByteCounter()), Cache(None), Selection(), Wanted(token_tables, {}))
    ((_, statistics),) = measurer.measure([alone], file.version.is_remote)
    if failure := statistics.files[0].failure:
        raise ReadError(failure).at(file.path)
    reader.meter.advance(tensor.size)
    return judge(alone, statistics, Policy(), Counterparts())


def _close_up(model: Combined, tensor: Tensor, reader: Reader) -> CloseUp:
    """Reads one tensor. The rules see it as in a scan: among the others of its checkpoint, under its own name."""
    part, own = next(
        (part, own)
        for _, part in model.parts
        for own in (*part.tensors.values(), *part.quantised.weights.values())
        if own.extents is tensor.extents and own.encoding is tensor.encoding
    )
    stored = own.encoding.stored["codes"] if isinstance(own.encoding, Matrix) else own
    path, reader.meter.total = own.path or "", 2 * tensor.size
    report = _judged_alone(part, own, stored, reader)
    findings = [
        replace(finding, tensor=tensor.name) if finding.tensor == own.name else finding
        for finding in report.findings
        if finding.tensor == own.name or (finding.path == path and finding in part.findings)
    ]
    (found,) = report.files[0].tensors if own is stored else report.files[0].decoded
    statistics, placed = None if found.nan is None else found, [finding for finding in findings if finding.index]
    histogram = _histogram(tensor, statistics, reader) if statistics else None
    damage, bad = _damage(tensor, placed, reader) if placed else (None, None)
    is_healthy = all(finding.severity == "note" for finding in placed)
    reader.confirm(file.version for file in part.files if file.path == path)
    return CloseUp(
        path=path,
        tensor=tensor,
        statistics=statistics and replace(statistics, name=tensor.name),
        histogram=histogram,
        damage=damage,
        bad=None if is_healthy else bad,
        findings=tuple(findings),
        not_checked=tuple(gap for gap in part.not_checked if gap.path == path),
        npu=reader.npu_report(),
    )


def _find(model: Combined, tensors: Mapping[str, Tensor], name: str) -> Tensor:
    """Finds a tensor by its name, or by a glob or the end of a name that only one fits."""
    if name in tensors:
        return tensors[name]
    fitting = [known for known in tensors if matches(known, name) or known.endswith((f".{name}", f"/{name}"))]
    fitting = [known for known in fitting if known in model.tensors] or fitting
    if len(fitting) > 1:
        raise TensorcheckError(f"{name!r} fits {listed(fitting)}; name one")
    if not fitting:
        raise TensorcheckError(f"{model.path} has no tensor {name!r}; {nearest(name, tensors)}")
    return tensors[fitting[0]]


def _histogram(tensor: Tensor, found: TensorReport, reader: Reader) -> Histogram | None:
    low, high = found.min, found.max
    if low is None or high is None:
        return None
    count = 1 if low == high else BINS
    if tensor.dtype.is_integer and high < 2**52 > -low:  # each bin holds as many integers as the others
        width = groups(int(high - low) + 1, BINS)
        count = groups(int(high - low) + 1, width)
        edges = [low + i * width for i in range(count + 1)]
        bins = bins_between(low - 0.5, low - 0.5 + count * width, count)
    else:
        edges = [low * (1 - i / count) + high * (i / count) for i in range(count + 1)]
        bins = bins_between(low, high, count)
    return Histogram(edges, histograms(reader, {tensor: bins})[tensor.name][:-1])


def _damage(tensor: Tensor, findings: Sequence[Finding], reader: Reader) -> tuple[DamageMap, BadValues | None]:
    """Draws the tensor as a matrix of cells, each of which shows the worst of its values, and lists the bad ones."""
    import numpy as np

    rules = {finding.rule for finding in findings}
    axes = [length for length in tensor.shape if length > 1]
    rows = axes[0] if len(axes) > 1 else 1
    frame = Box(1, rows, tensor.count // rows)
    height, width = groups(rows, MAP_LINES), groups(frame.inner, MAP_COLUMNS)
    limit = WARNING_ABOVE.default if HUGE_VALUE.name in rules else sys.float_info.max
    limit = math.nextafter(tensor.dtype.largest, 0) if SATURATED.name in rules else limit

    def graded(device: Device, x: Array, shape: tuple[int, ...]) -> "NDArray[np.uint8]":
        out, workspace = blank(U8, x.count), device.workspace(1)
        with workspace:
            workspace.apply(GRADE, [x], Box.whole(x), out, [limit])
        return np.frombuffer(out.owner, np.uint8).reshape(shape)

    def worst(device: Device, tile: plan.Tile, x: Array) -> _Graded:
        shape, (top, left) = (tile.box.length, tile.box.inner), divmod(tile.first, frame.inner)
        rows, columns = _cell_starts(top, shape[0], height), _cell_starts(left, shape[1], width)
        if x.gpu is None and x.dtype.specials in NAN_IS_LARGEST:  # then a cell's worst value is its largest
            peaks = _peaks(x, shape, rows, columns)
            cells = graded(device, replace(x, address=peaks.ctypes.data, shape=(peaks.size,)), peaks.shape)
            if cells.max() < min(KINDS):
                return _Graded(top // height, left // width, cells, 0, [])
        grades = graded(device, x, shape)
        cells = _largest_of_cells(grades, rows, columns)
        return _Graded(top // height, left // width, cells, *_first_bad(grades, tile.first, frame.inner))

    cells = np.zeros((groups(rows, height), groups(frame.inner, width)), np.uint8)
    reader.meter.total += tensor.size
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


def _largest_of_cells(matrix: "NDArray[Any]", rows: list[int], columns: list[int]) -> "NDArray[Any]":
    import numpy as np

    lines = [band.max(0) for band in np.split(matrix, rows[1:])]  # `reduceat` is slow down the columns
    return np.array([np.maximum.reduceat(line, columns) for line in lines])


def _peaks(x: Array, shape: tuple[int, int], rows: list[int], columns: list[int]) -> "NDArray[Any]":
    """Gives the bit pattern of each cell's largest magnitude, which is its largest pattern as signed or as unsigned."""
    import numpy as np

    data, width = view(x.address, x.dtype.size(x.count)), x.dtype.size(1)
    both = (_largest_of_cells(np.frombuffer(data, f"{kind}{width}").reshape(shape), rows, columns) for kind in "iu")
    magnitude = (1 << x.dtype.exponent + x.dtype.mantissa) - 1
    return np.array([largest.view(f"u{width}") & magnitude for largest in both]).max(0)  # type: ignore[no-any-return]


def _first_bad(grades: "NDArray[np.uint8]", first: int, row: int) -> tuple[int, list[tuple[int, int]]]:
    """Counts a tile's bad values, and gives the positions and the grades of the first."""
    is_bad, flat = (grades >= min(KINDS)).ravel(), grades.ravel()
    count, places = int(is_bad.sum()), list[int]()
    for start in range(0, len(is_bad), MAX_LISTED):
        if len(places) >= min(count, MAX_LISTED):
            break
        places += (is_bad[start : start + MAX_LISTED].nonzero()[0] + start).tolist()
    width = grades.shape[1]
    return count, [(first + place // width * row + place % width, int(flat[place])) for place in places]
