"""The divergence of each row of logits or probabilities."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorcheck import tiles
from tensorcheck.devices.cpu.workspace import CpuWorkspace
from tensorcheck.devices.runtime.buffers import blank
from tensorcheck.devices.workspace import Box, groups
from tensorcheck.dtypes import F64, Kind
from tensorcheck.errors import TensorcheckError
from tensorcheck.formulas import COPY
from tensorcheck.formulas.softmax import Divergence
from tensorcheck.records import Finding, Rule, Tensor
from tensorcheck.records.comparisons import KlInput, WorstRow
from tensorcheck.rules.comparisons import INFINITE_KL, NO_DISTRIBUTION, NOT_NORMALISED
from tensorcheck.tiles import Tile
from tensorcheck.words import counted, number
from tensorcheck.workflows.kl.tally import WORST, Tally, worst_of
from tensorcheck.workflows.reading import SIDE_BYTES, Group, Reader, room_for, size_of
from tensorcheck.workflows.weights import Entry

MAX_ROWS, MAX_VOCABULARY = 5_000_000, 2_000_000
TILE_ROWS, CHUNK_ROWS = 1 << 12, 1 << 15
DIVERGENCE = np.dtype([(field, np.float64) for field in Divergence._fields])

Flags = NDArray[np.bool_]


def compare_rows(
    pairs: Sequence[tuple[Entry, Entry]], kind: KlInput, mask: Entry | None, reader: Reader
) -> tuple[Tally, list[Finding]]:
    for x, y in pairs:
        _check(x, y, mask)
    if (capacity := sum(_rows(x.tensor).count for x, _ in pairs if x.tensor.count)) > MAX_ROWS:
        raise TensorcheckError(f"there are {capacity:,} rows, and the limit is {MAX_ROWS:,}; choose some with --tensor")
    tally, named = Tally(capacity), {x.tensor.name: (x, y) for x, y in pairs}
    findings: list[Finding] = []
    reader.total = size_of(pairs)
    widest = SIDE_BYTES * max((groups(pair[0].tensor.shape[-1], room_for(pair)) for pair in pairs), default=1)
    compare = reader.comparer("probs" if kind == "probs" else "logits", DIVERGENCE.itemsize)
    for name, results in groupby(reader.tiles(pairs, _cut, compare, widest), lambda result: result[0].tensor.name):
        rows = _Rows(*named[name], kind, tally)
        for records in _chunks(record for _, record in results):
            rows.add(records, _kept(mask, rows.done, len(records)))
        findings += rows.close()
    return tally, findings


def _rows(tensor: Tensor) -> Tensor:
    return replace(tensor, shape=tensor.shape[:-1])


def _check(x: Entry, y: Entry, mask: Entry | None) -> None:
    name, shape = x.tensor.name, x.tensor.shape
    if shape != y.tensor.shape:
        other = list(y.tensor.shape)
        raise TensorcheckError(f"{name} has the shape {list(shape)} in {x.member.path}, but {other} in {y.member.path}")
    if odd := next((side.tensor.dtype for side in (x, y) if side.tensor.dtype.kind is not Kind.FLOAT), None):
        raise TensorcheckError(f"{name} is {odd.name}, and logits must be floats")
    if not shape or shape[-1] == 1 or shape[-1] > MAX_VOCABULARY:
        raise TensorcheckError(
            f"{name} has the shape {list(shape)}, whose last axis must be a vocabulary of 2 to {MAX_VOCABULARY:,}"
        )
    if mask and not _fits(mask.tensor.shape, shape[:-1]):
        raise TensorcheckError(
            f"--mask {mask.tensor.name} has the shape {list(mask.tensor.shape)}, but the rows of {name} have the "
            f"shape {list(shape[:-1])}"
        )


def _fits(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Either may have been flattened."""
    x, y = ([length for length in shape if length != 1] for shape in (a, b))
    return x == y or (math.prod(x) == math.prod(y) and min(len(x), len(y)) == 1)


def _cut(group: Group) -> Iterator[Tile]:
    """Into whole rows."""
    tensor = group[0].tensor
    frame = Box(_rows(tensor).count, tensor.shape[-1], 1)
    step = min(max(room_for(group) // frame.length, 1), TILE_ROWS)
    for row in range(0, frame.outer, step):
        yield Tile(tensor, frame, frame._replace(outer=min(step, frame.outer - row)), row * frame.length, True)


def _chunks(records: Iterable[bytes]) -> Iterator[NDArray[Any]]:
    held = bytearray()
    for record in records:
        held += record
        if len(held) >= CHUNK_ROWS * DIVERGENCE.itemsize:
            yield np.frombuffer(held, DIVERGENCE)
            held = bytearray()
    if held:
        yield np.frombuffer(held, DIVERGENCE)


def _kept(mask: Entry | None, first: int, count: int) -> Flags:
    return _values(mask, first, count) != 0 if mask else np.ones(count, bool)


def _values(entry: Entry, first: int, count: int) -> NDArray[np.float64]:
    room, wide, box = np.empty(count), blank(F64, count), Box(1, count, 1)
    with entry.member.reopened() as file:
        values = tiles.read(file, Tile(entry.tensor, box, box, first, True), room.ctypes.data)
    CpuWorkspace(1).apply(COPY, [values], box, wide)
    return np.frombuffer(wide.owner)


def holds_probabilities(entry: Entry, row: int) -> bool:
    values = _values(entry, row * (length := entry.tensor.shape[-1]), length)
    return bool(0 <= values.min() < values.max() < 1 and abs(values.sum() - 1) <= _slack(entry.tensor, "probs"))


def _slack(tensor: Tensor, kind: KlInput) -> float:
    """How far rounding can take a row's sum from 1. A log-probability may be as large as 16, and a probability tiny."""
    last_place = 2.0**-tensor.dtype.mantissa
    return max(1e-3, last_place + tensor.shape[-1] * tensor.dtype.smallest / 2 if kind == "probs" else 8 * last_place)


class _Rows:
    """One tensor's."""

    def __init__(self, x: Entry, y: Entry, kind: KlInput, tally: Tally) -> None:
        self.sides, self.kind, self.tally, self.frame = {"x_total": x, "y_total": y}, kind, tally, _rows(x.tensor)
        self.done = self.skipped = 0
        self.agreeing = self.top_squares = 0.0
        self.worst: list[WorstRow] = []
        self.faults: dict[tuple[Rule, str], tuple[int, int, str]] = {}  # how many rows, the first, and what is wrong

    def add(self, records: NDArray[Any], kept: Flags) -> None:
        numbers, self.done = self.done + np.flatnonzero(kept), self.done + len(records)
        self.skipped += len(records) - len(numbers)
        kl = (records := records[kept])["kl"]
        self.tally.add(kl)
        self.agreeing += float(records["agrees"][~np.isnan(kl)].sum())
        self.top_squares += float(np.square(records["top_change"]).sum())
        highest = np.argsort(np.where(np.isnan(kl), -np.inf, -kl), kind="stable")[:WORST]
        fresh = (
            WorstRow(self.frame.name, row := int(numbers[i]), self.frame.index(row), float(kl[i])) for i in highest
        )
        self.worst = worst_of([*self.worst, *fresh])
        self.note(INFINITE_KL, "y_total", numbers[np.isinf(kl)], "an infinite divergence")
        for field, side in self.sides.items():
            totals, odd = records[field], "a negative value" if self.kind == "probs" else "+Inf"
            self.note(NO_DISTRIBUTION, field, numbers[~np.isfinite(totals)], f"NaN, {odd} or no possible token")
            is_off = np.isfinite(totals) & (abs(totals) > _slack(side.tensor, self.kind)) & (self.kind != "logits")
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
            (member, tensor), index = self.sides[field], self.frame.index(first)
            where = f"{'row' if count == 1 else 'the first is row'} {first}" + f", at {list(index)}" * (len(index) > 1)
            yield rule.finding(f"{counted(count, 'row')} with {what}: {where}", member.path, tensor.name, index)
