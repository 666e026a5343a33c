"""Each operator as a sequence of the NPU's primitives.

Loaded values pass through arithmetic, so the register sees them all. No sequence sets it on finite values, unless a
result overflows. Norms are taken relative to a peak, and the host scales them in float64, which has the range.
"""

import ctypes
import math
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from tensorcheck.devices.npu.device import Npu
from tensorcheck.devices.npu.machine import NPUTensor, constant, converted, copy_in, load, wait_for
from tensorcheck.devices.npu.primitives import FLOATS, Shape
from tensorcheck.devices.runtime.buffers import blank
from tensorcheck.devices.workspace import Box, Comparison, Tolerance
from tensorcheck.dtypes import F32, DType
from tensorcheck.formulas import COPY, Formula, finiteness, pnorm
from tensorcheck.formulas.histogram import Bins
from tensorcheck.storage.arrays import Array

SEARCH_VALUES = 1 << 18  # at a time
ALONG = {"axes": 1, "keep_dims": True}  # of a box
TESTS = {
    finiteness.IS_NAN: "IsNan",
    finiteness.IS_INF: "IsInf",
    finiteness.IS_FINITE: "IsFinite",
    finiteness.ANY_NAN: "IsNan",
    finiteness.ANY_INF: "IsInf",
}


def require(dtype: DType, name: str = "an array") -> None:
    """Raises TypeError unless F32 holds every value of the dtype."""
    if dtype.bits > 16 and dtype is not F32:
        raise TypeError(f"the NPU cannot take {name}: it has no {dtype.name}, and F32 would not hold the values")


class NpuCalculator:
    def __init__(self, npu: Npu, threads: int) -> None:
        self.npu, self.run, self.host = npu, npu.machine.run, npu.workspace(threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.host.__exit__(*error)

    def classify(self, test: Formula, x: Array, out: Array) -> None:
        values = self._constant(0) if x.dtype.is_integer else self._upload(x)  # any integer is as finite as 0 is
        self._deliver(self._spread(self.run(TESTS[test], values), x.shape), out)

    def any(self, test: Formula, x: Array) -> bool:
        """The register says whether a value is not finite, and only then is the kind looked for."""
        if x.dtype.is_integer:
            return False
        x = self._native(x)
        for first in range(0, x.count, SEARCH_VALUES):
            with self.npu.watching(x.name) as status:
                shape = (min(SEARCH_VALUES, x.count - first),)
                part = load(self.npu.machine, x, x.dtype.size(first), x.dtype, shape)
                touched = self.run("Muls", part, value=1)
            if self.npu.was_set(x.name, status, touched):
                if test is finiteness.ANY_NOT_FINITE:
                    return True
                hits = self.run("ReduceMax", converted(self.run(TESTS[test], part), "F32"))
                if any(wait_for(hits).owner):
                    return True
        return False

    def unscale(self, xs: Sequence[Array], outs: Sequence[Array], scale: float) -> list[bool]:
        queued = []
        for x in xs:
            with self.npu.watching(x.name) as status:
                queued.append((x.name, status, self.run("Muls", self._upload(x), value=1 / scale)))
        for (_, _, result), out in zip(queued, outs, strict=True):
            self._deliver(result, out)
        return [self.npu.was_set(*entry) for entry in queued]

    def squares(self, x: Array, box: Box, out: Array) -> None:
        self._norm(x, box, 2, pnorm.SCALED_SQUARES, out)

    def norm(self, x: Array, box: Box, p: float, out: Array) -> None:
        self._norm(x, box, p, pnorm.SCALED_ROOT, out)

    def _norm(self, x: Array, box: Box, p: float, finish: Formula, out: Array) -> None:
        with self._watched(x.name, out):
            size = self.run("Abs", self._load(x, box))
            if p == 0 or not box.length:
                self._deliver(self.run("ReduceSumD", self._where_zero(size, 0, self._constant(1)), **ALONG), out)
            elif math.isinf(p):
                self._deliver(self._peak(size, p), out)
            else:
                peak = self._peak(size, p)
                parts = [wait_for(self._powers(size, peak, p)), wait_for(peak)]
                self.host.apply(finish, parts, Box.whole(out), out, [p])

    def squares_gradient(self, x: Array, dout: float | Array, out: Array) -> None:
        product = self.run("Mul", self._load(x), self._spread(self._given(dout), x.shape))
        self._deliver(self.run("Mul", product, self._constant(2)), out)

    def norm_gradient(self, x: Array, box: Box, p: float, dout: float | Array, out: Array) -> None:
        values = self._load(x, box)
        if not x.count:
            return
        slope = self.run(
            "Mul", self.run("Sign", values), self._spread(self._given(dout, (box.outer, 1, box.inner)), box)
        )
        if p == 0:
            slope = self._spread(self._constant(0), box)
        elif p != 1:
            size = self.run("Abs", values)
            peak = self._peak(size, p)
            weight = self._ties(size, peak) if math.isinf(p) else self._weights(size, peak, p)
            slope = self._where_zero(self._spread(peak, box), 0, self.run("Mul", slope, weight))
        self._deliver(self._where_zero(values, 0, slope), out)

    def kl(self, x: Array, target: Array, log_target: bool, divisor: int | None, out: Array) -> None:
        logs, t = self._load(x), self._load(target)
        if divisor is not None:
            total = wait_for(self.run("KLDiv", logs, t, reduction="sum", log_target=log_target))
            self.host.apply(finiteness.SCALE, [total], Box.whole(out), out, [1 / divisor])
        elif log_target:
            gap = self.run("Sub", t, logs)
            loss = self.run("Select", self.run("IsInf", gap), gap, self.run("Mul", self.run("Exp", t), gap))
            self._deliver(self._where_absent(t, loss), out)
        else:
            t = self.run("ClipByValue", t, min=0)
            gap = self.run("Sub", self.run("Log", self._where_zero(t, 1, t)), logs)
            self._deliver(self._where_zero(t, 0, self.run("Mul", t, gap)), out)

    def kl_gradient(self, target: Array, log_target: bool, dout: float | Array, divisor: int, out: Array) -> None:
        t, factor = self._load(target), self.run("Muls", self._given(dout, target.shape), value=-1 / divisor)
        mass = self.run("Exp", t) if log_target else self.run("ClipByValue", t, min=0)
        slope = self.run("Mul", mass, factor)
        self._deliver(self._where_absent(t, slope) if log_target else self._where_zero(mass, 0, slope), out)

    def logits_kl(self, x: Array, y: Array, length: int, out: Array) -> None:
        raise TypeError("the NPU cannot run logits_kl, which needs float64")

    def compare(self, kind: Comparison, x: Array, y: Array, length: int, out: Array, tolerance: Tolerance) -> None:
        """As in a scan, the register sees the values, and the CPU does the arithmetic."""
        for side in (x, y):
            self.npu.touch(side)
        self.host.compare(kind, x, y, length, out, tolerance)

    def tally(self, x: Array, bins: Bins) -> "array[int]":
        """Its range came from a scan, in which the register saw the values."""
        return self.host.tally(x, bins)

    def _peak(self, size: NPUTensor, p: float) -> NPUTensor:
        return self.run("ReduceMax" if p > 0 else "ReduceMin", size, **ALONG)

    def _powers(self, size: NPUTensor, peak: NPUTensor, p: float) -> NPUTensor:
        """The sums of (size / peak)^p."""
        if p == 2:
            ratio = self.run("Div", size, self._spread(self._where_zero(peak, 1, peak), size.shape))
            return self.run("SquareSumV1", ratio, **ALONG)
        return self.run(
            "ReduceSumD", self.run("RelativePow", size, self._spread(peak, size.shape), exponent=p), **ALONG
        )

    def _weights(self, size: NPUTensor, peak: NPUTensor, p: float) -> NPUTensor:
        """(size / norm)^(p - 1), which is left finite where the size is 0."""
        peaks, powers = self._spread(peak, size.shape), self._powers(size, peak, p)
        relative = self.run("RelativePow", self._where_zero(size, peaks, size), peaks, exponent=p - 1)
        share = self.run("RelativePow", self._where_zero(powers, 1, powers), self._constant(1), exponent=(1 - p) / p)
        return self.run("Mul", relative, self._spread(share, size.shape))

    def _ties(self, size: NPUTensor, peak: NPUTensor) -> NPUTensor:
        """1 at each extreme and 0 elsewhere, or NaN if the peak is."""
        peaks = self._spread(peak, size.shape)
        return self.run("Select", self.run("IsNan", peaks), peaks, converted(self.run("Equal", size, peaks), "F32"))

    def _where_zero(self, x: NPUTensor, then: NPUTensor | float, otherwise: NPUTensor) -> NPUTensor:
        chosen = then if isinstance(then, NPUTensor) else self._constant(then)
        return self.run("Select", self.run("Equal", x, self._constant(0)), chosen, otherwise)

    def _where_absent(self, log_target: NPUTensor, otherwise: NPUTensor) -> NPUTensor:
        is_absent = self.run("Equal", log_target, self._constant(-math.inf))
        return self.run("Select", is_absent, self._constant(0), otherwise)

    def _spread(self, x: NPUTensor, shape: Shape) -> NPUTensor:
        return x if x.shape == shape else self.run("BroadcastTo", x, shape=shape)

    def _constant(self, value: float) -> NPUTensor:
        return constant(self.npu.machine, value)

    def _given(self, dout: float | Array, shape: Shape = ()) -> NPUTensor:
        """It is rounded to F32 even from F64, which is the dtype of the results whose gradient it is."""
        if not isinstance(dout, Array):
            return self._constant(dout)
        return self._load(self._on_host_as_f32(dout), shape if dout.count != 1 else ())

    def _load(self, x: Array, shape: Shape | None = None) -> NPUTensor:
        return self.run("Cast", self._upload(x, shape), dtype="F32")

    def _upload(self, x: Array, shape: Shape | None = None) -> NPUTensor:
        return copy_in(self.npu.machine, self._native(x), tuple(x.shape if shape is None else shape))

    def _native(self, x: Array) -> Array:
        require(x.dtype)
        return self.host.bring(x) if x.dtype in FLOATS else self._on_host_as_f32(x)

    def _on_host_as_f32(self, x: Array) -> Array:
        wide = blank(F32, x.count)
        self.host.apply(COPY, [x], Box.whole(x), wide)
        return wide

    def _deliver(self, result: NPUTensor, out: Array) -> None:
        if out.dtype in FLOATS:
            result = converted(result, out.dtype.name)
        values = wait_for(result)
        if values.dtype is out.dtype:
            ctypes.memmove(self.host.destination(out), values.address, out.dtype.size(out.count))
        else:
            self.host.apply(COPY, [values], Box.whole(out), out)

    @contextmanager
    def _watched(self, name: str | None, out: Array) -> Iterator[None]:
        """A command asks the register about each tensor. A caller of an operator may be keeping its own watch."""
        if name is None:
            yield
            return
        with self.npu.watching(name) as status:
            yield
        self.npu.was_set(name, status, out)
