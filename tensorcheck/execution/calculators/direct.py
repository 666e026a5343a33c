"""Each operator as passes of formulas over arrays, on the CPU or a GPU."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Self

from tensorcheck.devices.cpu.workspace import CpuWorkspace
from tensorcheck.devices.runtime.buffers import as_array, blank
from tensorcheck.devices.workspace import Box, Given, Workspace, groups
from tensorcheck.dtypes import F64, U8, U16, DType, Kind, Specials
from tensorcheck.formulas import COPY, Formula, finiteness, kl, pnorm, softmax
from tensorcheck.storage.arrays import Array

MOST_TWOS = 900  # in the size of a power, which leaves float64 room for any sum of them


class DirectCalculator:
    """Results are in place, or queued on their GPU, when the `with` block ends."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.apply = workspace, workspace.apply
        self.compare, self.tally = workspace.compare, workspace.tally

    def __enter__(self) -> Self:
        self.workspace.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self.workspace.__exit__(*error)

    def classify(self, test: Formula, x: Array, out: Array) -> None:
        self.apply(test, [x], Box.whole(x), out)

    def any(self, test: Formula, x: Array) -> bool:
        can_hold_one = x.dtype.real.specials is not Specials.NONE
        return can_hold_one and x.count > 0 and self.workspace.search(test, x)

    def unscale(self, xs: Sequence[Array], outs: Sequence[Array], scale: float) -> list[bool]:
        """Whether each result holds a value that is not finite, as it does wherever its input did."""
        return self.workspace.watch(finiteness.SCALE, xs, outs, 1 / scale)

    def squares(self, x: Array, box: Box, out: Array) -> None:
        self.apply(pnorm.SQUARES, [x], box, out)

    def squares_gradient(self, x: Array, dout: float | Array, out: Array) -> None:
        self.apply(pnorm.SQUARES_GRADIENT, [x], Box.whole(x), out, [self._given(dout)])

    def norm(self, x: Array, box: Box, p: float, out: Array) -> None:
        if p == 0 or not box.length:
            self.apply(pnorm.NON_ZEROS, [x], box, out)
        elif math.isinf(p):
            self.apply(_peak(p), [x], box, out)
        elif p == 1 or _fits_float64(x, p):
            self.apply(pnorm.whole_norm(int(p)), [x], box, out)
        elif self.workspace.gpu is None and (table := _powers(x.dtype, p)):
            patterns = replace(self.workspace.bring(x), dtype=U8 if x.dtype.bits == 8 else U16)
            self.apply(pnorm.LISTED_NORM, [patterns], box, out, [float(table.address), p])
        else:
            relative = pnorm.relative_whole_norm(int(p)) if p in pnorm.WHOLE else pnorm.RELATIVE_NORM
            x = self.workspace.bring(x)
            self.apply(relative, [x], box, out, [self._reduced(_peak(p), x, box), p])

    def norm_gradient(self, x: Array, box: Box, p: float, dout: float | Array, out: Array) -> None:
        if not x.count:
            return
        x, given = self.workspace.bring(x), [self._given(dout)]
        if p in (0, 1):
            formula = pnorm.SIGN_GRADIENT if p else pnorm.FLAT_GRADIENT
        elif math.isinf(p):
            formula = pnorm.EXTREME_GRADIENT
            given += [self._reduced(_peak(p), x, box)]
        elif _fits_float64(x, p):
            formula = pnorm.whole_gradient(int(p))
            given += [self._reduced(pnorm.whole_norm(int(p)), x, box)]
        else:
            formula, peak = pnorm.RELATIVE_GRADIENT, self._reduced(_peak(p), x, box)
            given += [peak, p, self._reduced(pnorm.RELATIVE_POWERS, x, box, [peak, p])]
        self.apply(formula, [x], box, out, given)

    def kl(self, x: Array, target: Array, log_target: bool, divisor: int | None, out: Array) -> None:
        """Without a divisor, the terms are not added up."""
        formula = kl.loss(log_target, target.dtype is not F64, reduced=divisor is not None)
        self.apply(formula, [x, target], Box.whole(x), out, [divisor or 1])

    def kl_gradient(self, target: Array, log_target: bool, dout: float | Array, divisor: int, out: Array) -> None:
        formula, box = kl.gradient(log_target), Box.whole(target)
        if isinstance(dout, Array) and dout.count != 1:
            self.apply(formula, [target, dout], box, out, [1 / divisor])
        else:
            self.apply(formula, [target], box, out, [self._given(dout), 1 / divisor])

    def logits_kl(self, x: Array, y: Array, length: int, out: Array) -> None:
        width = len(softmax.Divergence._fields)
        records = self.workspace.temporary(out.count * width)
        self.compare("logits", self._dense(x), self._dense(y), length, records, (0.0, 0.0))
        self.apply(COPY, [replace(records, shape=(out.count,), strides=(F64.size(width),))], Box.whole(out), out)

    def _dense(self, x: Array) -> Array:
        if x.is_dense:
            return x
        room = self.workspace.temporary(groups(x.dtype.size(x.count), F64.size(1)))
        copy = replace(room, dtype=x.dtype, shape=(x.count,), strides=(x.dtype.size(1),))
        self.apply(COPY, [x], Box.whole(x), copy)
        return copy

    def _reduced(self, formula: Formula, x: Array, box: Box, given: Given = ()) -> Array:
        out = self.workspace.temporary(box.slots)
        self.apply(formula, [x], box, out, given)
        return out

    def _given(self, number: float | Array) -> float | Array:
        if not isinstance(number, Array) or (number.dtype is F64 and number.is_dense):
            return number
        dense = self.workspace.temporary(number.count)
        self.apply(COPY, [number], Box.whole(number), dense)
        return dense


def _peak(p: float) -> Formula:
    return pnorm.LARGEST if p > 0 else pnorm.SMALLEST


@lru_cache(8)
def _powers(dtype: DType, p: float) -> Array | None:
    """Gives |x|^p for each bit pattern of a narrow float, unless a sum of those could leave float64's range."""
    if dtype.kind is not Kind.FLOAT or dtype.bits not in (8, 16) or not 0.5 <= p <= _most_p(dtype):
        return None
    patterns = as_array(array("B" if dtype.bits == 8 else "H", range(1 << dtype.bits)), dtype)
    table = blank(F64, patterns.count)
    CpuWorkspace(1).apply(pnorm.POWER, [patterns], Box.whole(patterns), table, [p])
    return table


def _most_p(dtype: DType) -> float:
    return MOST_TWOS / math.log2(max(dtype.largest, 1 / dtype.smallest))


def _fits_float64(x: Array, p: float) -> bool:
    return p in pnorm.WHOLE and x.dtype.real is not F64
