"""The norms of the tensors in files, or in a live object."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

from tensorcheck import devices
from tensorcheck.checkpoints.combine import Combined
from tensorcheck.checkpoints.select import Selection
from tensorcheck.devices.base import Device
from tensorcheck.devices.runtime.buffers import as_array, zeros
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import ARITHMETIC, F64
from tensorcheck.errors import OptionError, TensorcheckError
from tensorcheck.execution import plan
from tensorcheck.execution.calculators import calculator_for, refuse_what_it_lacks
from tensorcheck.execution.plan import Tile
from tensorcheck.execution.run import Reader
from tensorcheck.records import Finding, NotChecked
from tensorcheck.records.operators import NormReport, TensorNorm
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.operators import HIDDEN_OVERFLOW, NON_FINITE_NORM
from tensorcheck.rules.structure import crc_findings
from tensorcheck.storage.arrays import Array
from tensorcheck.storage.spool import Spool
from tensorcheck.words import counted

MAX_PARTS = 1 << 18  # numbers that wait to be joined
MAX_EMPTY_SLOTS = 1 << 24  # a header can claim any number of them for free


@dataclass(frozen=True)
class NormOptions:
    """Which norm is wanted."""

    p: float = 2
    squared: bool = False
    axis: int | None = None
    keepdim: bool = False
    decoded: bool = False  # whether of quantised weights, or of the tensors that store them

    def __post_init__(self) -> None:
        if self.squared and self.p != 2:
            raise OptionError(f"--squared is for the L2 norm, and cannot go with -p {self.p:g}")

    def layout(self, tensor: Tensor) -> tuple[Box, tuple[int, ...]]:
        """Gives the tensor as a box, and the shape of its result."""
        shape, rank = tensor.shape, len(tensor.shape)
        if self.axis is None:
            return Box(1, tensor.count, 1), Box.reduced_shape(shape, None, self.keepdim)
        if not -rank <= self.axis < rank:
            raise TensorcheckError(
                f"--axis {self.axis} is out of range for {tensor.name}, whose shape is {list(shape)}; "
                "choose tensors with --include or --exclude"
            )
        box = Box.along(shape, self.axis % rank)
        if not box.length and box.slots > MAX_EMPTY_SLOTS:
            raise TensorcheckError(f"{tensor.name} is empty, yet --axis {self.axis} would give {box.slots:,} norms")
        return box, Box.reduced_shape(shape, self.axis % rank, self.keepdim)


def norm(inputs: Combined, wanted: NormOptions, selection: Selection, reader: Reader) -> NormReport:
    tensors, remarks = _chosen(inputs, wanted, selection)
    _check(inputs, wanted, tensors)
    refuse_what_it_lacks(reader.device, tensors, "leave it out with --exclude")
    job = _NormReader(wanted, reader)
    job.read(tensors)
    mismatches = crc_findings(reader.verify(tensors))
    (whole,) = job.total.result() or [0.0 if job.results else None]
    if whole is not None and not math.isfinite(whole) and not job.findings:
        job.findings.append(NON_FINITE_NORM.finding("The total is beyond the range of float64", None))
    if wanted.p <= 0:
        remarks.append(f"whether the values are finite: with p = {wanted.p:g}, a norm can be finite where they are not")
    return NormReport(
        p=wanted.p,
        squared=wanted.squared,
        axis=wanted.axis,
        tensors=tuple(job.results),
        total=whole,
        is_whole=inputs.is_sound and not mismatches,
        findings=(*inputs.findings, *mismatches, *job.findings),
        not_checked=(*inputs.not_checked, *(NotChecked(path=None, reason=text, blocking=False) for text in remarks)),
        npu=reader.npu_report(),
    )


def _chosen(inputs: Combined, wanted: NormOptions, selection: Selection) -> tuple[list[Tensor], list[str]]:
    """Gives the tensors whose norms are wanted, and says what that leaves out."""
    tensors, remarks, quantised = inputs.readable, [], inputs.quantised
    spare = set() if selection.include else inputs.spare_state(())
    if 0 < len(spare) < len(inputs.tensors):  # what a trainer pickles beside the weights is no part of their norm
        tensors = [tensor for tensor in tensors if tensor.name not in spare]
        remarks.append(f"{counted(len(spare), 'tensor')} of training state or constants, which --include can take")
    has_codes_as_floats = any(inputs.tensors[name].dtype in ARITHMETIC for name in quantised.weights)
    if wanted.decoded or has_codes_as_floats:
        weights = [weight for file in inputs.files for weight in file.weights]
        tensors = [tensor for tensor in tensors if tensor.name not in quantised.uses] + weights
    elif quantised.weights:
        remarks.append(f"the values of {counted(len(quantised.weights), 'quantised weight')}, which --decoded takes")
    return tensors, remarks


def _check(inputs: Combined, wanted: NormOptions, tensors: Sequence[Tensor]) -> None:
    """Refuses an axis that a tensor lacks, and a name in two checkpoints. In two shards of one, that is a finding."""
    owner = {file.path: part.path for _, part in inputs.parts for file in part.files}
    seen: dict[str, str | None] = {}
    for tensor in tensors:
        wanted.layout(tensor)
    for file in inputs.files:
        for tensor in file.tensors:
            first = seen.setdefault(tensor.name, owner[file.path])
            if first != owner[file.path] and file.header.names_tensors:
                raise TensorcheckError(
                    f"{tensor.name} is in both {first} and {owner[file.path]}, so the total would count it twice; "
                    "name one checkpoint"
                )


class _JoinedNorm:
    """Joins the norms of parts into the norm of the whole, which is the norm of theirs. Counts and squares add up."""

    def __init__(self, wanted: NormOptions, slots: int) -> None:
        self.p, self.slots, self.parts = 1 if wanted.squared or wanted.p == 0 else wanted.p, slots, array("d")

    def add(self, norms: "array[float]") -> None:
        self.parts += norms
        if len(self.parts) > MAX_PARTS:
            self.result()

    def result(self) -> "array[float]":
        if len(self.parts) > self.slots:
            parts, self.parts = self.parts, zeros("d", self.slots)
            with calculator_for(devices.select("cpu")) as calculator:
                box = Box(1, len(parts) // self.slots, self.slots)
                calculator.norm(as_array(parts, F64), box, self.p, as_array(self.parts, F64))
        return self.parts


class _NormReader:
    """Computes the norms of tensors, tile by tile, and keeps their results and their findings."""

    def __init__(self, wanted: NormOptions, reader: Reader) -> None:
        self.wanted, self.reader = wanted, reader
        self.spool, self.total = Spool(), _JoinedNorm(wanted, 1)
        self.results: list[TensorNorm] = []
        self.findings: list[Finding] = []

    def read(self, tensors: Sequence[Tensor]) -> None:
        self.reader.counter.total = sum(tensor.size for tensor in tensors)
        finished = self.joined(self.reader.map(self.compute, chain.from_iterable(map(self.cut, tensors))))
        for tensor in tensors:
            self.record(tensor, finished)

    def cut(self, tensor: Tensor) -> Iterator[Tile]:
        sides = (tensor.as_stored(),) if self.wanted.axis is None else self.reader.in_row_order(tensor)
        return plan.cut(sides, self.wanted.layout(tensor)[0], plan.room(sides))

    def compute(self, device: Device, tile: Tile, x: Array) -> "array[float]":
        norms = zeros("d", tile.box.slots)
        out = as_array(norms, F64)
        with calculator_for(device) as calculator:
            if self.wanted.squared:
                calculator.squares(x, tile.box, out)
            else:
                calculator.norm(x, tile.box, self.wanted.p, out)
        return norms

    def joined(self, results: Iterator[tuple[Tile, "array[float]"]]) -> Iterator["array[float]"]:
        join = None
        for tile, norms in results:
            join = join or _JoinedNorm(self.wanted, len(norms))
            join.add(norms)
            if tile.is_last:
                yield join.result()
                join = None

    def record(self, tensor: Tensor, finished: Iterator["array[float]"]) -> None:
        """Takes a tensor's norms from `finished`, and notes their extremes and those that are not finite."""
        result, offset, path = Tensor(tensor.name, F64, self.wanted.layout(tensor)[1]), self.spool.size, tensor.path
        done = first = faults = 0
        extremes: list[float] = []
        while done < result.count:
            norms = next(finished)
            self.spool.append(norms)
            if tensor.count:  # or its norm of 0 would be the smallest magnitude
                self.total.add(norms)
            if not math.isfinite(sum(norms)):
                bad = [done + i for i, x in enumerate(norms) if not math.isfinite(x)]
                first = bad[0] if bad and not faults else first
                faults += len(bad)
            known = [x for x in norms if x == x] if faults else norms
            extremes = [min(chain(known, extremes)), max(chain(known, extremes))] if known else extremes
            done += len(norms)
        low, high = extremes or (math.nan, math.nan)
        values = partial(self.spool.numbers, offset, result.size)
        self.results.append(TensorNorm(tensor, result.shape, low, high, values))
        npu = devices.as_npu(self.reader.device)
        is_hidden = npu and npu.machine.mode == "saturate" and tensor.name in npu.flagged
        if faults and result.count == 1:
            problem = f"Its norm is {'Inf' if extremes else 'NaN'}"
            self.findings.append(NON_FINITE_NORM.finding(problem, path, tensor.name))
        elif faults:
            index, verb = result.index(first), "is" if faults == 1 else "are"
            problem = f"{faults:,} of its {result.count:,} norms {verb} not finite, first at {list(index)}"
            self.findings.append(NON_FINITE_NORM.finding(problem, path, tensor.name, index))
        elif is_hidden:
            problem = "The register was set, yet its norm looks finite"
            self.findings.append(HIDDEN_OVERFLOW.finding(problem, path, tensor.name))
