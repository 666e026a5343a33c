"""What a checkpoint holds, or one tensor in depth."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tensorcheck.checkpoints.checkpoint import Checkpoint
from tensorcheck.checkpoints.combine import Combined, load_model
from tensorcheck.checkpoints.kinds import kind_of
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.scan.judge import judge
from tensorcheck.commands.scan.reference import Counterparts
from tensorcheck.devices.workspace import groups
from tensorcheck.encodings.matrix import Matrix
from tensorcheck.encodings.weights import QuantisedWeights
from tensorcheck.errors import ReadError, TensorcheckError
from tensorcheck.execution.cache import Cache
from tensorcheck.execution.compare import histograms
from tensorcheck.execution.measure import Measurer, Wanted
from tensorcheck.execution.run import ByteCounter, Reader
from tensorcheck.formulas.histogram import bins_between
from tensorcheck.records import ONLY_HEADERS, CheckpointReport, TensorReport
from tensorcheck.records.comparisons import CloseUp, FileHeader, Histogram, TreeReport
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.policy import Policy
from tensorcheck.rules.roles import token_tables
from tensorcheck.words import listed, matches, nearest

BINS = 20


def show(path: str, name: str | None, is_decoded: bool, reader: Reader) -> CloseUp | TreeReport:
    """Gives one tensor in depth, or the tree of all. If the path leads to no tensor, the tree says why."""
    model = load_model(path, model_only=False)
    if name is None or not model.tensors:
        return _tree(model, is_decoded)
    weights = {weight.name: weight for weight in model.quantised.weights.values()}
    tensor = _find(model, {**model.tensors, **weights} if is_decoded else {**weights, **model.tensors}, name)
    use = model.quantised.uses.get(tensor.name)
    is_disguised = use is not None and use.is_codes and use.dtype is not tensor.dtype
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
    gaps = *model.not_checked, ONLY_HEADERS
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
    measurer = Measurer(replace(reader, counter=ByteCounter()), Cache(None), Selection(), Wanted(token_tables, {}))
    ((_, statistics),) = measurer.measure([alone])
    if failure := statistics.files[0].failure:
        raise ReadError(failure).at(file.path)
    reader.counter.advance(tensor.size)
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
    path, reader.counter.total = own.path or "", 2 * tensor.size
    report = _judged_alone(part, own, stored, reader)
    findings = [
        replace(finding, tensor=tensor.name) if finding.tensor == own.name else finding
        for finding in report.findings
        if finding.tensor == own.name or (finding.path == path and finding in part.findings)
    ]
    (found,) = report.files[0].tensors if own is stored else report.files[0].decoded
    statistics = None if found.nan is None else found
    placed = [finding for finding in findings if finding.index]
    histogram = _histogram(tensor, statistics, reader) if statistics else None
    damage, bad = None, None
    if placed:
        from tensorcheck.commands.damage_map import map_damage  # which imports NumPy

        damage, bad = map_damage(tensor, placed, reader)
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
    if tensor.dtype.is_integer and max(high, -low) < 2**52:  # each bin holds as many integers as the others
        width = groups(int(high - low) + 1, BINS)
        count = groups(int(high - low) + 1, width)
        edges = [low + i * width for i in range(count + 1)]
        bins = bins_between(low - 0.5, low - 0.5 + count * width, count)
    else:
        edges = [low * (1 - i / count) + high * (i / count) for i in range(count + 1)]
        bins = bins_between(low, high, count)
    return Histogram(edges, histograms(reader, {tensor: bins})[tensor.name][:-1])
