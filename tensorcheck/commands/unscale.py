"""Divides the gradients in a file, or in a folder of them, by their loss scale."""

from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import BinaryIO, NamedTuple

from tensorcheck import devices
from tensorcheck.checkpoints.checkpoint import CheckpointFile
from tensorcheck.checkpoints.combine import Combined, load_all
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands.unscale_output import UnscaleOutput
from tensorcheck.devices.base import Device
from tensorcheck.devices.runtime.buffers import as_array, blank, thread_buffer, zeros
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import ARITHMETIC, BOOL, F16, F64
from tensorcheck.errors import TensorcheckError
from tensorcheck.execution import plan
from tensorcheck.execution.calculators import calculator_for, refuse_what_it_lacks
from tensorcheck.execution.plan import Tile
from tensorcheck.execution.run import Reader
from tensorcheck.execution.values import Values
from tensorcheck.formats.base import Format
from tensorcheck.formats.registry import SAFETENSORS
from tensorcheck.formulas.finiteness import IS_FINITE
from tensorcheck.records import Finding
from tensorcheck.records.operators import UnscaleReport
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.operators import OVERFLOW, UNDERFLOW
from tensorcheck.rules.structure import crc_findings
from tensorcheck.storage.arrays import Array
from tensorcheck.storage.outputs import Abandoned

MAX_WORKERS = 4  # each keeps a few jobs ahead of the one thread that writes, which sets the pace


class _Overflow(NamedTuple):
    first: int
    inputs: int  # that were not finite
    results: int


class _Unscaled(NamedTuple):
    """A tile's result, with the counts of the F16 values that were not zero before and after."""

    values: Array
    overflow: _Overflow | None = None
    before: int = 0
    after: int = 0


def unscale(source: str, target: str, scale: float, reader: Reader) -> UnscaleReport:
    """Writes `target` whether or not anything overflows, unless the source is damaged."""
    inputs = load_all([source], Selection())
    reader = replace(reader, threads=min(reader.threads, MAX_WORKERS))
    findings, tensors = list(inputs.findings), list[Tensor]()
    _refuse_what_is_skipped(inputs)
    if inputs.is_sound:
        output = UnscaleOutput(source, target, inputs)
        _check(inputs.readable, reader.device)
        reader.counter.total = sum(tensor.size for tensor in inputs.readable)
        with suppress(Abandoned), output.opened() as create:
            for file in inputs.files:
                with create(file.path) as out:
                    found = _rewrite(file, output.format_for(file), out, scale, reader)
                    mismatches = crc_findings(reader.verify(file.tensors))
                    findings += mismatches or found
                    if mismatches:
                        raise Abandoned
            tensors = inputs.readable
    integers = sum(tensor.dtype.is_integer for tensor in tensors)
    return UnscaleReport(
        scale=scale,
        written=target if tensors else None,
        unscaled=len(tensors) - integers,
        copied=integers,
        overflowed=tuple(str(finding.tensor) for finding in findings if finding.rule == OVERFLOW.name),
        findings=tuple(findings),
        not_checked=tuple(inputs.not_checked),
        npu=reader.npu_report(),
    )


def _refuse_what_is_skipped(inputs: Combined) -> None:
    for file in inputs.files:
        is_disguised = any(t.dtype in ARITHMETIC and t.name in inputs.quantised.weights for t in file.tensors)
        if is_disguised or (inputs.is_sound and len(file.tensors) < len(file.selected)):
            raise TensorcheckError(f"cannot unscale {file.path}, which holds quantised codes")
        if file.header.skipped:
            raise TensorcheckError(f"cannot unscale all of {file.path}: {file.header.skipped[0].reason}")
        if file.header.has_objects:
            raise TensorcheckError(f"cannot unscale {file.path}, which holds pickled objects; save plain arrays")


def _check(tensors: list[Tensor], device: Device) -> None:
    floats = [tensor for tensor in tensors if not tensor.dtype.is_integer]
    for tensor in floats:
        if tensor.dtype not in ARITHMETIC or tensor.type_name != tensor.dtype.name:
            raise TensorcheckError(
                f"cannot unscale {tensor.name}: it is {tensor.type_name}, and not F16, BF16, F32, F64 or an integer"
            )
    refuse_what_it_lacks(device, floats, "use another device")


def _rewrite(file: CheckpointFile, written: Format, out: BinaryIO, scale: float, reader: Reader) -> list[Finding]:
    tiles = (tile for tensor in file.tensors for tile in plan.flat(*reader.in_row_order(tensor)))
    results, findings = reader.run(partial(_compute, scale), tiles, plan.TILE_BYTES), list[Finding]()

    def data(tensor: Tensor) -> Iterator["array[int]"]:
        overflows, done, before, after = [], 0, 0, 0
        while done < tensor.count:
            tile, part = next(results)
            yield part.values.owner
            if part.overflow:
                overflows.append(part.overflow)
            done, before, after = done + tile.length, before + part.before, after + part.after
        if overflows:
            findings.append(_overflow(tensor, overflows))
        if 2 * after < before:
            problem = f"{before - after:,} of the {before:,} values that were not zero are too small for"
            findings.append(UNDERFLOW.finding(f"{problem} {tensor.dtype.name} once divided", file.path, tensor.name))

    if written is file.format is SAFETENSORS:  # the header stays as it is, byte for byte
        header = memoryview(bytearray(file.tensors[0].extents[0].offset))
        with Values() as values:
            values.fill(file.version, header, 0)
        out.write(header)
        out.writelines(part for tensor in file.tensors for part in data(tensor))
    elif written.write:
        written.write(out, file.tensors, data, file.header.metadata)
    return findings


def _compute(scale: float, device: Device, values: Values, tiles: list[Tile]) -> list[_Unscaled]:
    """Divides all of a job's floats in one call, which on a GPU is one launch."""
    results, free = [blank(tile.tensors[0].dtype, tile.length) for tile in tiles], thread_buffer(plan.TILE_BYTES)
    xs: dict[int, Array] = {}
    for i, (tile, result) in enumerate(zip(tiles, results, strict=True)):
        if result.dtype.is_integer:
            values.tile(tile, tile.tensors[0], result.address)
        else:
            xs[i], free = values.tile(tile, tile.tensors[0], free), free + tile.size
    with calculator_for(device) as calculator:
        hits = calculator.unscale(list(xs.values()), [results[i] for i in xs], scale)
    unscaled = list(map(_Unscaled, results))
    for (i, x), hit in zip(xs.items(), hits, strict=True):
        # The other dtypes reach down to 1e-40 or further, and a smaller gradient is no loss.
        before, after = map(_non_zeros, (x, results[i])) if x.dtype is F16 else (0, 0)
        unscaled[i] = _Unscaled(results[i], _locate(x, scale, tiles[i].first) if hit else None, before, after)
    return unscaled


def _non_zeros(x: Array) -> int:
    count = zeros("d", 1)
    with calculator_for(devices.select("cpu")) as calculator:
        calculator.norm(x, Box.whole(x), 0, as_array(count, F64))
    return int(count[0])


def _locate(x: Array, scale: float, position: int) -> _Overflow:
    """Counts a tile's overflows. The CPU divides again, because an NPU that saturates leaves no sign of them."""
    result, was_finite, is_finite = blank(x.dtype, x.count), blank(BOOL, x.count), blank(BOOL, x.count)
    with calculator_for(devices.select("cpu")) as calculator:
        calculator.unscale([x], [result], scale)
        calculator.classify(IS_FINITE, x, was_finite)
        calculator.classify(IS_FINITE, result, is_finite)
    before, after = bytes(was_finite.owner), bytes(is_finite.owner)
    return _Overflow(position + after.find(0), before.count(0), after.count(0))


def _overflow(tensor: Tensor, parts: list[_Overflow]) -> Finding:
    inputs, results = sum(part.inputs for part in parts), sum(part.results for part in parts)
    causes = {"NaN or Inf in the input": inputs, f"too large for {tensor.dtype.name} once divided": results - inputs}
    what = " and ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
    index = tensor.index(parts[0].first)
    where = f", {'at' if results == 1 else 'the first at'} {list(index)}" if index else ""
    return OVERFLOW.finding(what + where, tensor.path, tensor.name, index)
