"""The divergence of each row of logits or probabilities."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorcheck.checkpoints.pair import Pair
from tensorcheck.commands.kl.tally import WORST, Divergences, worst_of
from tensorcheck.devices.base import Device
from tensorcheck.devices.cpu.workspace import CpuWorkspace
from tensorcheck.devices.runtime.buffers import blank
from tensorcheck.devices.workspace import Box, Comparison, groups
from tensorcheck.dtypes import F64, Kind
from tensorcheck.errors import TensorcheckError
from tensorcheck.execution import plan
from tensorcheck.execution.compare import compare
from tensorcheck.execution.plan import Sides, Tile
from tensorcheck.execution.run import Reader
from tensorcheck.execution.values import Values
from tensorcheck.formulas import COPY
from tensorcheck.formulas.softmax import Divergence
from tensorcheck.records import Finding, Rule
from tensorcheck.records.comparisons import KlInput, WorstRow
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules.comparisons import INFINITE_KL, NO_DISTRIBUTION, NOT_NORMALISED
from tensorcheck.storage.arrays import Array
from tensorcheck.words import counted, number

MAX_ROWS, MAX_VOCABULARY = 5_000_000, 2_000_000
TILE_ROWS, CHUNK_ROWS = 1 << 12, 1 << 15
DIVERGENCE = np.dtype([(field, np.float64) for field in Divergence._fields])

Flags = NDArray[np.bool_]


def compare_rows(
    pairs: Sequence[Pair], kind: KlInput, mask: Tensor | None, reader: Reader
) -> tuple[Divergences, list[Finding]]:
    for x, y in pairs:
        _check(x, y, mask)
    pairs = [(x, y) for x, y in pairs if x.count]
    capacity = sum(_rows(x).count for x, _ in pairs)
    if capacity > MAX_ROWS:
        raise TensorcheckError(f"there are {capacity:,} rows, and the limit is {MAX_ROWS:,}; choose some with --tensor")
    tally, named = Divergences(capacity), {x.name: (x, y) for x, y in pairs}
    findings: list[Finding] = []

    def work(device: Device, tile: Tile, *sides: Array) -> bytes:
        form: Comparison = "probs" if kind == "probs" else "logits"
        return compare(device, form, sides, tile.box.length, DIVERGENCE.itemsize, (0.0, 0.0))

    reader.counter.total = sum(x.size + y.size for x, y in pairs)
    widest = plan.TILE_BYTES * max((groups(pair[0].shape[-1], plan.room(pair)) for pair in pairs), default=1)
    tiles = (tile for pair in pairs for tile in _cut(reader.in_row_order(*pair)))
    for name, results in groupby(reader.map(work, tiles, widest), lambda result: result[0].name):
        rows = _RowSummariser(*named[name], kind, tally)
        for records in _chunks(record for _, record in results):
            kept = _values(mask, rows.done, len(records)) != 0 if mask else np.ones(len(records), bool)
            rows.add(records, kept)
        findings += rows.close()
    return tally, findings


def _rows(tensor: Tensor) -> Tensor:
    return replace(tensor, shape=tensor.shape[:-1])


def _check(x: Tensor, y: Tensor, mask: Tensor | None) -> None:
    name, shape = x.name, x.shape
    if shape != y.shape:
        here, there = x.path or "the reference", y.path or "the other"
        raise TensorcheckError(f"{name} has the shape {list(shape)} in {here}, but {list(y.shape)} in {there}")
    if odd := next((side.dtype for side in (x, y) if side.dtype.kind is not Kind.FLOAT), None):
        raise TensorcheckError(f"{name} is {odd.name}, and logits must be floats")
    if not shape or shape[-1] == 1 or shape[-1] > MAX_VOCABULARY:
        raise TensorcheckError(
            f"{name} has the shape {list(shape)}, whose last axis must be a vocabulary of 2 to {MAX_VOCABULARY:,}"
        )
    if mask and not _fits(mask.shape, shape[:-1]):
        raise TensorcheckError(
            f"--mask {mask.name} has the shape {list(mask.shape)}, but the rows of {name} have the "
            f"shape {list(shape[:-1])}"
        )


def _fits(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether a mask has a value for each row. Either shape may have been flattened."""
    x, y = ([length for length in shape if length != 1] for shape in (a, b))
    return x == y or (math.prod(x) == math.prod(y) and min(len(x), len(y)) == 1)


def _cut(sides: Sides) -> Iterator[Tile]:
    """Cuts a pair into tiles of whole rows."""
    frame = Box.along(sides[0].shape, len(sides[0].shape) - 1)
    return plan.cut(sides, frame, max(plan.room(sides), frame.length), TILE_ROWS)


def _chunks(records: Iterable[bytes]) -> Iterator[NDArray[Any]]:
    held = bytearray()
    for record in records:
        held += record
        if len(held) >= CHUNK_ROWS * DIVERGENCE.itemsize:
            yield np.frombuffer(held, DIVERGENCE)
            held = bytearray()
    if held:
        yield np.frombuffer(held, DIVERGENCE)


def _values(tensor: Tensor, first: int, count: int) -> NDArray[np.float64]:
    room, wide, box = np.empty(count), blank(F64, count), Box(1, count, 1)
    (tile,) = plan.cut((tensor,), box, count, start=first)
    with Values() as source:
        values = source.tile(tile, tensor, room.ctypes.data)
    CpuWorkspace(1).apply(COPY, [values], box, wide)
    return np.frombuffer(wide.owner)


def holds_probabilities(tensor: Tensor, row: int) -> bool:
    values = _values(tensor, row * tensor.shape[-1], tensor.shape[-1])
    return bool(0 <= values.min() < values.max() < 1 and abs(values.sum() - 1) <= _slack(tensor, "probs"))


def _slack(tensor: Tensor, kind: KlInput) -> float:
    """How far rounding can take a row's sum from 1. A log-probability may be as large as 16, and a probability tiny."""
    last_place = 2.0**-tensor.dtype.mantissa
    return max(1e-3, last_place + tensor.shape[-1] * tensor.dtype.smallest / 2 if kind == "probs" else 8 * last_place)


class _RowSummariser:
    """Sums up the KL of each row of one pair of tensors."""

    def __init__(self, x: Tensor, y: Tensor, kind: KlInput, tally: Divergences) -> None:
        self.sides, self.kind, self.tally, self.frame = {"x_total": x, "y_total": y}, kind, tally, _rows(x)
        self.done = self.skipped = 0
        self.agreeing = self.top_squares = 0.0
        self.worst: list[WorstRow] = []
        self.faults: dict[tuple[Rule, str], tuple[int, int, str]] = {}  # how many rows, the first, and what is wrong

    def add(self, records: NDArray[Any], kept: Flags) -> None:
        numbers, self.done = self.done + np.flatnonzero(kept), self.done + len(records)
        self.skipped += len(records) - len(numbers)
        records = records[kept]
        kl = records["kl"]
        self.tally.add(kl)
        self.agreeing += float(records["agrees"][~np.isnan(kl)].sum())
        self.top_squares += float(np.square(records["top_change"]).sum())
        highest = np.argsort(np.where(np.isnan(kl), -np.inf, -kl), kind="stable")[:WORST]
        rows = zip(numbers[highest].tolist(), kl[highest].tolist(), strict=True)
        fresh = (WorstRow(self.frame.name, row, self.frame.index(row), value) for row, value in rows)
        self.worst = worst_of([*self.worst, *fresh])
        self.note(INFINITE_KL, "y_total", numbers[np.isinf(kl)], "an infinite divergence")
        for field, side in self.sides.items():
            totals, odd = records[field], "a negative value" if self.kind == "probs" else "+Inf"
            self.note(NO_DISTRIBUTION, field, numbers[~np.isfinite(totals)], f"NaN, {odd} or no possible token")
            is_off = np.isfinite(totals) & (abs(totals) > _slack(side, self.kind)) & (self.kind != "logits")
            if is_off.any():
                total = number(math.exp(min(totals[is_off][0], 700)))
                self.note(NOT_NORMALISED, field, numbers[is_off], f"a sum that is not 1, such as {total}")

    def note(self, rule: Rule, field: str, rows: NDArray[Any], what: str) -> None:
        if len(rows):
            count, first, what = self.faults.get((rule, field), (0, int(rows[0]), what))
            self.faults[rule, field] = count + len(rows), first, what

    def close(self) -> Iterator[Finding]:
        self.tally.close(self.frame.name, self.skipped, self.worst, (self.agreeing, self.top_squares))
        for (rule, field), (count, first, what) in self.faults.items():
            tensor, index = self.sides[field], self.frame.index(first)
            where = f"{'row' if count == 1 else 'the first is row'} {first}"
            where += f", at {list(index)}" if len(index) > 1 else ""
            yield rule.finding(f"{counted(count, 'row')} with {what}: {where}", tensor.path, tensor.name, index)
