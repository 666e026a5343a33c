"""The norms of the tensors in files."""

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain

from tensorcheck import devices, tiles
from tensorcheck.calculators import calculator_for
from tensorcheck.devices.base import Device
from tensorcheck.devices.runtime.buffers import as_array, thread_buffer, zeros
from tensorcheck.devices.runtime.cores import thread_count
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import F64
from tensorcheck.engine import in_order
from tensorcheck.errors import TensorcheckError
from tensorcheck.records import Finding, NormReport, NotChecked, Tensor, TensorNorm
from tensorcheck.rules.operators import HIDDEN_OVERFLOW, NON_FINITE_NORM
from tensorcheck.storage import LocalFile
from tensorcheck.storage.spool import Spool
from tensorcheck.workflows.headers import Member
from tensorcheck.workflows.inputs import Inputs, refuse_what_an_npu_lacks
from tensorcheck.workflows.selection import Selection

MAX_WORKERS = 16  # each has a tile's buffer
MAX_PARTS = 1 << 18  # numbers that wait to be joined
MAX_EMPTY_SLOTS = 1 << 24  # a header can claim any number of them for free


@dataclass(frozen=True)
class Norm:
    """Which norm is wanted."""

    p: float = 2
    squared: bool = False  # only for p = 2
    axis: int | None = None
    keepdim: bool = False

    def layout(self, tensor: Tensor) -> tuple[Box, tuple[int, ...]]:
        """The tensor as a box, and the shape of its result."""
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


def norm(
    paths: Sequence[str],
    wanted: Norm,
    selection: Selection,
    device: Device,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> NormReport:
    inputs = Inputs(paths, selection)
    _check(inputs, wanted)
    if device.npu:
        refuse_what_an_npu_lacks(
            (t for member in inputs.members for t in member.tensors), "leave it out with --exclude"
        )
    job, total = _Norms(wanted, device, device.tile_workers(min(thread_count(threads), MAX_WORKERS))), inputs.size
    for member in inputs.members:
        job.read(member, lambda done: progress(done, total) if progress else None)
    (whole,) = job.total.result() or [0.0 if job.results else None]
    if whole is not None and not math.isfinite(whole) and not job.findings:
        job.findings.append(NON_FINITE_NORM.finding("The total is beyond the range of float64", None))
    if wanted.p <= 0:
        reason = f"whether the values are finite: with p = {wanted.p:g}, a norm can be finite where they are not"
        inputs.not_checked.append(NotChecked(path=None, reason=reason, blocking=False))
    return NormReport(
        p=wanted.p,
        squared=wanted.squared,
        axis=wanted.axis,
        tensors=tuple(job.results),
        total=whole,
        is_whole=inputs.is_whole,
        findings=(*inputs.findings, *job.findings),
        not_checked=tuple(inputs.not_checked),
        npu=device.npu_report(),
    )


def _check(inputs: Inputs, wanted: Norm) -> None:
    """A name in two shards of one checkpoint is a finding. In two checkpoints, it is a slip in the command."""
    owner = {path: checkpoint.path for checkpoint in inputs.checkpoints for path in checkpoint.files}
    seen: dict[str, str] = {}
    for member in inputs.members:
        for tensor in member.tensors:
            wanted.layout(tensor)
            if (first := seen.setdefault(tensor.name, owner[member.path])) != owner[member.path]:
                raise TensorcheckError(
                    f"{tensor.name} is in both {first} and {owner[member.path]}, so the total would count it twice; "
                    "name one checkpoint"
                )


class _Join:
    """The norm of parts is the norm of their norms. Counts and squares add up."""

    def __init__(self, wanted: Norm, slots: int) -> None:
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


class _Norms:
    def __init__(self, wanted: Norm, device: Device, workers: int) -> None:
        self.wanted, self.device, self.workers = wanted, device, workers
        self.spool, self.total, self.done = Spool(), _Join(wanted, 1), 0
        self.results: list[TensorNorm] = []
        self.findings: list[Finding] = []

    def read(self, member: Member, advance: Callable[[int], None]) -> None:
        plan = tiles.batches(tile for t in member.tensors for tile in tiles.cut(t, self.wanted.layout(t)[0]))
        with member.reopened() as file, closing(in_order(partial(self.compute, file), plan, self.workers)) as batches:
            finished = self.joined(chain.from_iterable(batches), advance)
            for tensor in member.tensors:
                self.record(member.path, tensor, finished)

    def compute(self, file: LocalFile, batch: list[tiles.Tile]) -> list[tuple[tiles.Tile, "array[float]"]]:
        results = [(tile, zeros("d", tile.box.slots)) for tile in batch]
        for tile, norms in results:
            x, out = tiles.read(file, tile, thread_buffer(tiles.TILE_BYTES)), as_array(norms, F64)
            with calculator_for(self.device) as calculator:
                if self.wanted.squared:
                    calculator.squares(x, tile.box, out)
                else:
                    calculator.norm(x, tile.box, self.wanted.p, out)
        return results

    def joined(
        self, results: Iterator[tuple[tiles.Tile, "array[float]"]], advance: Callable[[int], None]
    ) -> Iterator["array[float]"]:
        join = None
        for tile, norms in results:
            join = join or _Join(self.wanted, len(norms))
            join.add(norms)
            self.done += tile.size
            advance(self.done)
            if tile.is_last:
                yield join.result()
                join = None

    def record(self, path: str, tensor: Tensor, finished: Iterator["array[float]"]) -> None:
        result = Tensor(tensor.name, F64, self.wanted.layout(tensor)[1], self.spool.size)
        done = first = faults = 0
        extremes: list[float] = []
        while done < result.count:
            norms = next(finished)
            self.spool.append(norms)
            if tensor.count:  # or its norm of 0 would be the smallest magnitude
                self.total.add(norms)
            if not math.isfinite(sum(norms)) and (bad := [i for i, x in enumerate(norms) if not math.isfinite(x)]):
                first, faults = first if faults else done + bad[0], faults + len(bad)
            known = [x for x in norms if x == x] if faults else norms
            extremes = [min(chain(known, extremes)), max(chain(known, extremes))] if known else extremes
            done += len(norms)
        low, high = extremes or (math.nan, math.nan)
        values = partial(self.spool.read, result.offset, result.size)
        self.results.append(TensorNorm(path, tensor, result.shape, low, high, values))
        npu = self.device.npu
        if not faults and npu and npu.machine.mode == "saturate" and tensor.name in npu.flagged:
            self.findings.append(
                HIDDEN_OVERFLOW.finding("The register was set, yet its norm looks finite", path, tensor.name)
            )
        elif faults and result.count == 1:
            self.findings.append(
                NON_FINITE_NORM.finding(f"Its norm is {'Inf' if extremes else 'NaN'}", path, tensor.name)
            )
        elif faults:
            index = result.index(first)
            problem = f"{faults:,} of its {result.count:,} norms {'is' if faults == 1 else 'are'} not finite"
            self.findings.append(
                NON_FINITE_NORM.finding(f"{problem}, first at {list(index)}", path, tensor.name, index)
            )
