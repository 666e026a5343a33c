"""Divides the gradients in a file, or in a folder of them, by their loss scale."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, NamedTuple

from tensorcheck import devices, tiles
from tensorcheck.calculators import calculator_for
from tensorcheck.devices.base import Device
from tensorcheck.devices.runtime.buffers import blank, thread_buffer
from tensorcheck.devices.runtime.cores import thread_count
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import ARITHMETIC, BOOL
from tensorcheck.engine import in_order
from tensorcheck.errors import TensorcheckError
from tensorcheck.formats.shards import is_index_name, split_of, stem_of
from tensorcheck.formulas.finiteness import IS_FINITE
from tensorcheck.records import Finding, Tensor, UnscaleReport
from tensorcheck.rules.operators import OVERFLOW
from tensorcheck.storage import Array, LocalFile
from tensorcheck.storage.files import open_file, same_file
from tensorcheck.storage.outputs import Creator, folder_atomically, write_atomically
from tensorcheck.workflows.headers import Member
from tensorcheck.workflows.inputs import Inputs, refuse_what_an_npu_lacks
from tensorcheck.workflows.selection import Selection

MAX_WORKERS = 4  # each keeps a few batches ahead of the one thread that writes, which sets the pace


class _Overflow(NamedTuple):
    first: int
    inputs: int  # that were not finite
    results: int


def unscale(
    source: str,
    target: str,
    scale: float,
    device: Device,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> UnscaleReport:
    """Writes `target` whether or not anything overflows, unless the source is damaged."""
    inputs = Inputs([source], Selection((), ()))
    tensors = [tensor for member in inputs.members for tensor in member.tensors]
    job = _Unscale(scale, device, device.tile_workers(min(thread_count(threads), MAX_WORKERS)), progress, inputs.size)
    findings = list(inputs.findings)
    if inputs.is_whole:
        _check(source, target, inputs, tensors)
        if device.npu:
            refuse_what_an_npu_lacks(
                (tensor for tensor in tensors if not tensor.dtype.is_integer), "use another device"
            )
        with _outputs(source, target, inputs) as create:
            for member in inputs.members:
                with create(member.path) as out, member.reopened() as file:
                    findings += job.rewrite(member, file, out)
    else:
        tensors = []
    integers = sum(tensor.dtype.is_integer for tensor in tensors)
    return UnscaleReport(
        scale=scale,
        written=target if inputs.is_whole else None,
        unscaled=len(tensors) - integers,
        copied=integers,
        overflowed=tuple(str(finding.tensor) for finding in findings if finding.rule == OVERFLOW.name),
        findings=tuple(findings),
        not_checked=tuple(inputs.not_checked),
        npu=device.npu_report(),
    )


def _check(source: str, target: str, inputs: Inputs, tensors: list[Tensor]) -> None:
    if any(same_file(target, path) for path in (source, *(member.path for member in inputs.members))):
        raise TensorcheckError(f"will not write over the input, {target}; give another name")
    (folder, name), (source_folder, source_name) = os.path.split(target), os.path.split(source)
    is_sibling = same_file(folder or os.curdir, source_folder or os.curdir) and stem_of(name) == stem_of(source_name)
    if os.path.isfile(target) and (is_index_name(name) or (is_sibling and split_of(name))):
        raise TensorcheckError(f"will not write over {target}, which is part of a sharded checkpoint")
    if os.path.isdir(source) and os.path.realpath(target).startswith(os.path.join(os.path.realpath(source), "")):
        raise TensorcheckError(f"will not write {target} inside the input, {source}")
    for tensor in tensors:
        if tensor.dtype not in ARITHMETIC and not tensor.dtype.is_integer:
            raise TensorcheckError(
                f"cannot unscale {tensor.name}: it is {tensor.dtype.name}, and not F16, BF16, F32, F64 or an integer"
            )


@contextmanager
def _outputs(source: str, target: str, inputs: Inputs) -> Iterator[Creator]:
    """`create(path)` opens the counterpart of an input file."""
    if not os.path.isdir(source) and not is_index_name(os.path.basename(source)):
        yield lambda _path: write_atomically(target)
        return
    top = source if os.path.isdir(source) else os.path.dirname(source) or os.curdir
    with folder_atomically(target) as create_inside:
        for index in (checkpoint.index.path for checkpoint in inputs.checkpoints if checkpoint.index):
            with open_file(index) as file, create_inside(os.path.relpath(index, top)) as out:
                out.write(file.read(0, file.size))
        yield lambda path: create_inside(os.path.relpath(path, top))


@dataclass
class _Unscale:
    scale: float
    device: Device
    workers: int
    progress: Callable[[int, int], None] | None
    total: int
    done: int = 0

    def rewrite(self, member: Member, file: LocalFile, out: BinaryIO) -> list[Finding]:
        """The header stays as it is, byte for byte."""
        out.write(file.read(0, member.tensors[0].offset))
        plan = tiles.batches(tile for t in member.tensors for tile in tiles.cut(t, Box(1, t.count, 1)))
        overflows: dict[Tensor, list[_Overflow]] = {}
        with closing(in_order(partial(self.compute, file), plan, self.workers)) as batches:
            for batch in batches:
                for tile, result, overflow in batch:
                    out.write(result.owner)
                    if overflow:
                        overflows.setdefault(tile.tensor, []).append(overflow)
                    self.done += tile.size
                if self.progress:
                    self.progress(self.done, self.total)
        return [_finding(member.path, tensor, parts) for tensor, parts in overflows.items()]

    def compute(self, file: LocalFile, batch: list[tiles.Tile]) -> list[tuple[tiles.Tile, Array, _Overflow | None]]:
        results, free = [blank(tile.tensor.dtype, tile.length) for tile in batch], thread_buffer(tiles.TILE_BYTES)
        xs: dict[int, Array] = {}
        for i, tile in enumerate(batch):
            if tile.tensor.dtype.is_integer:
                tiles.read(file, tile, results[i].address)
            else:
                xs[i] = tiles.read(file, tile, free)
                free += tile.size
        with calculator_for(self.device) as calculator:
            hits = calculator.unscale(list(xs.values()), [results[i] for i in xs], self.scale)
        found = {i: _locate(xs[i], self.scale, batch[i].position) for i, hit in zip(xs, hits, strict=True) if hit}
        return [(tile, results[i], found.get(i)) for i, tile in enumerate(batch)]


def _locate(x: Array, scale: float, position: int) -> _Overflow:
    """The CPU divides again, because an NPU that saturates leaves no sign in its results."""
    with calculator_for(devices.select("cpu")) as calculator:
        calculator.unscale([x], [result := blank(x.dtype, x.count)], scale)
    before, after = _finite(x), _finite(result)
    return _Overflow(position + after.find(0), before.count(0), after.count(0))


def _finite(x: Array) -> bytes:
    with calculator_for(devices.select("cpu")) as calculator:
        calculator.classify(IS_FINITE, x, flags := blank(BOOL, x.count))
    return bytes(flags.owner)


def _finding(path: str, tensor: Tensor, parts: list[_Overflow]) -> Finding:
    inputs, results = sum(part.inputs for part in parts), sum(part.results for part in parts)
    causes = {"NaN or Inf in the input": inputs, f"too large for {tensor.dtype.name} once divided": results - inputs}
    what = " and ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
    index = tensor.index(parts[0].first)
    where = f", {'at' if results == 1 else 'the first at'} {list(index)}" if index else ""
    return OVERFLOW.finding(what + where, path, tensor.name, index)
