"""Replaces the values that are not finite, with SOURCE's or with zeros."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tensorcheck.commands.repair.diagnosis import Fault
from tensorcheck.commands.repair.patches import PIECE, Numbers, Patch, Rows
from tensorcheck.commands.repair.repairer import ChangedValues, Repairer, lies_in_its_file
from tensorcheck.commands.repair.source import Unavailable
from tensorcheck.devices.base import Device
from tensorcheck.devices.runtime.buffers import blank
from tensorcheck.devices.workspace import Box
from tensorcheck.dtypes import ARITHMETIC, BOOL, F8_E8M0, MAX_VALUE_BYTES, DType
from tensorcheck.errors import TensorcheckError
from tensorcheck.execution import plan
from tensorcheck.execution.plan import Tile
from tensorcheck.execution.reread import statistics_of
from tensorcheck.formulas.bands import IN_BANDS
from tensorcheck.formulas.finiteness import IS_INF, IS_NAN
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import masks
from tensorcheck.rules.finiteness import INF, MAX_FILLED, NAN, are_few
from tensorcheck.storage.arrays import Array
from tensorcheck.words import percent


class NonFiniteValues:
    """The NaN and Inf of one tensor, of the kinds that a rule found fault with. A mask keeps its -Inf."""

    def __init__(self, repairer: Repairer, tensor: Tensor, rules: set[str]) -> None:
        self.repairer, self.patch, self.rules = repairer, Patch(repairer.copy, tensor), rules
        is_mask = INF.name in rules and masks.looks_like_a_mask(
            tensor, statistics_of(self.patch.tensor, repairer.reader)
        )
        infinite = (IN_BANDS, [math.inf] * 4) if is_mask else (IS_INF, [])
        self.tests = {NAN.name: (IS_NAN, []), INF.name: infinite}
        self.tiles = list(plan.cut((self.patch.tensor,), Box(1, tensor.count, 1), PIECE))
        self.reader = repairer.reader.aside(tensor)
        self.count = self._recount()
        self.odd_nans = 0  # among the values that were replaced

    def _replace(self, units: Numbers, rows: Rows) -> Rows:
        """Writes new values, gives the old ones, and notes whether those were stray bytes."""
        old = self.patch.swap(units, rows)
        if self.patch.tensor.dtype in ARITHMETIC and not self.patch.tensor.encoding:
            self.odd_nans += _count_odd_nans(old, self.patch.tensor.dtype)
        if self.odd_nans > 1:  # one flipped bit can make one
            self.repairer.garbled[self.patch.path].add(self.patch.original.name)
        return old

    def _recount(self) -> int:
        """Counts them, and keeps only the tiles that have any."""
        counts = [(tile, len(units)) for tile, units in self._units(self.tiles, self.rules)]
        self.tiles = [tile for tile, _ in counts]
        return sum(count for _, count in counts) * self.patch.unit_values

    def _units(self, tiles: list[Tile], rules: Collection[str]) -> Iterator[tuple[Tile, Numbers]]:
        reader = self.reader if len(tiles) > 1 else replace(self.reader, threads=0)
        for tile, marks in reader.map(partial(self._marks, rules), tiles, MAX_VALUE_BYTES * PIECE):
            if marks is not None:
                yield tile, np.flatnonzero(marks) + tile.first // self.patch.unit_values

    def _marks(self, rules: Collection[str], device: Device, tile: Tile, values: Array) -> NDArray[np.bool_] | None:
        marks, found = np.zeros(tile.length, bool), blank(BOOL, tile.length)
        for formula, given in (self.tests[rule] for rule in rules):
            device.workspace(1).apply(formula, [values], Box.whole(values), found, given)
            marks |= np.frombuffer(found.owner, bool)
        if self.patch.unit_values > 1:
            marks = np.logical_or.reduce(marks.reshape(-1, self.patch.unit_values), axis=1)
        return marks if marks.any() else None

    def take(self) -> str | None:
        """Takes them from SOURCE. If any are left, it says why."""
        try:
            replacement = self.repairer.replacement_for(self.patch.original)
        except Unavailable as reason:
            return str(reason)
        changed_values = ChangedValues(self.repairer, self.patch)
        for tile, units in self._units(self.tiles, self.rules):
            old = self._replace(units, replacement.rows(units))
            for _, bad in self._units([tile], self.tests):  # what is no better in SOURCE is put back
                is_still_bad = np.isin(units, bad)
                if is_still_bad.any():
                    self.patch.swap(units[is_still_bad], old[is_still_bad])
                    units = units[~is_still_bad]
            changed_values.add(units)
        changed_values.note("taken", "not finite", replacement.tensor.path)
        self.count = self._recount()
        return "SOURCE has no finite value there either" if self.count else None

    def refuse_if_diverged(self) -> None:
        tensor = self.patch.original
        if not are_few(self.count, tensor.count):
            raise TensorcheckError(
                f"{self.repairer.copy.original(self.patch.path)}: {self.count:,} of the {tensor.count:,} values of "
                f"{tensor.name} ({percent(self.count / tensor.count)}) are not finite. Over {percent(MAX_FILLED)} "
                "means that the model has diverged; go back to an earlier save, or give --force to fill them anyway"
            )

    def fill(self) -> None:
        """Writes bytes of 0, which are the number 0 in every dtype that has it, and a GGUF block of zeros."""
        if self.patch.tensor.dtype is F8_E8M0:
            self.repairer.copy.leave(self.patch.path, f"{F8_E8M0.name} has no zero", self.patch.original.name)
            return
        changed_values = ChangedValues(self.repairer, self.patch)
        for _, units in self._units(self.tiles, self.rules):
            self._replace(units, np.zeros((len(units), self.patch.unit_bytes), np.uint8))
            changed_values.add(units)
        changed_values.note("zeroed", "not finite")


def _count_odd_nans(values: Rows, dtype: DType) -> int:
    """Counts the NaN that only stray bytes make. Arithmetic and casts give a mantissa of ones and then zeros."""
    bits = values.view(f"<u{dtype.size(1)}").astype(np.uint64)
    inverted = ~bits & np.uint64((1 << dtype.mantissa) - 1)  # is then one less than a power of two
    return int(np.count_nonzero(inverted & (inverted + np.uint64(1))))


def mend(repairer: Repairer, faults: Iterable[Fault], exact: set[str], fills: bool, force: bool) -> None:
    """Takes values from SOURCE, unless the file is `exact`. Tensors may overlap, so it fills the rest last."""
    rules: defaultdict[Tensor, set[str]] = defaultdict(set)
    for finding, checkpoint, file, tensor in faults:
        if not fills and file.path in exact:
            continue
        repairer.require_mendable(file)
        assert tensor
        use = checkpoint.quantised.uses.get(tensor.name)
        if lies_in_its_file(tensor) and not tensor.dtype.is_integer and (not use or use.dtype is tensor.dtype):
            rules[tensor].add(finding.rule)
        else:
            repairer.copy.leave(file.path, "its values are not stored as plain numbers", finding.tensor)
    to_fill = []
    for tensor, its_rules in rules.items():
        bad = NonFiniteValues(repairer, tensor, its_rules)
        reason = bad.take() if bad.count and repairer.source and tensor.path not in exact else None
        if fills and bad.count:
            to_fill.append(bad)
            if not force:
                bad.refuse_if_diverged()
        elif reason:
            repairer.copy.leave(bad.patch.path, f"{bad.count:,} not finite: {reason}", tensor.name)
    for bad in to_fill:
        bad.fill()
