"""Runs operators on the CPU."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence

from tensorcheck.devices.batch import PIECE, Batch
from tensorcheck.devices.cpu.loader import call
from tensorcheck.devices.cpu.threads import scratch, share
from tensorcheck.devices.runtime.buffers import address_of, blank, table, zeros
from tensorcheck.devices.runtime.kernel import Kernel
from tensorcheck.devices.workspace import (
    Box,
    Coded,
    Comparison,
    Operand,
    Pairing,
    Tolerance,
    Variant,
    Watch,
    Workspace,
    groups,
)
from tensorcheck.dtypes import F64, DType
from tensorcheck.encodings.quantised import Decoder
from tensorcheck.formulas import Formula
from tensorcheck.formulas.histogram import Bins
from tensorcheck.storage.arrays import Array

RUN = 4096  # values that are gathered at once, and columns whose totals stay in the cache
ROW_PIECE, COLUMN_PIECE = 1 << 16, 512  # longer sums could miss F64's accuracy, and would leave threads idle
JOB_VALUES = 1 << 20  # enough to outweigh the call from Python
WORDS = 1 << 16  # patterns of 16 bits


class CpuWorkspace(Workspace):
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._tables: list[object] = []
        self._deliveries: list[tuple[Array, Array]] = []

    def __exit__(self, error: object = None, *_: object) -> None:
        if self._deliveries and not error:
            from tensorcheck.devices.cuda.memory import upload_into

            for result, out in self._deliveries:
                upload_into(out, result)

    def bring(self, array: Array) -> Array:
        if array.gpu is None:
            return array
        from tensorcheck.devices.cuda.memory import download

        return download(array)

    def destination(self, out: Array) -> int:
        if out.gpu is None:
            return out.address
        self._deliveries.append((result := blank(out.dtype, out.count), out))
        return result.address

    def temporary(self, count: int) -> Array:
        return blank(F64, count)

    def pieces(self, variant: Variant, box: Box) -> int:
        return groups(box.length, ROW_PIECE if box.inner == 1 else COLUMN_PIECE)

    def sweep(
        self, variant: Variant, operands: Sequence[Array], box: Box, pieces: int, out: int, numbers: Sequence[float]
    ) -> None:
        kernel = Kernel(f"cpu.kernels.operators:{'rows' if box.inner == 1 else 'columns'}", (variant,))
        x, y = self._operand(operands[0]), self._operand(operands[-1])
        arguments = *x, *y, out, box.length, box.inner, pieces, *numbers
        units = box.outer * pieces * groups(box.inner, RUN)
        edges = [*range(0, units, groups(units, groups(box.slots * box.length, JOB_VALUES))), units]
        share(lambda first, stop: call(kernel, first, stop, scratch(), *arguments), edges, self.threads)

    def search(self, formula: Formula, x: Array) -> bool:
        x = self.bring(x)
        kernel, operand = (
            Kernel("cpu.kernels.operators:search", (Variant(formula, (x.dtype,), x.dtype),)),
            self._operand(x),
        )
        count = x.count
        edges = range(0, count + JOB_VALUES, JOB_VALUES)
        return share(
            lambda first, stop: call(kernel, first, min(stop, count), scratch(), *operand), edges, self.threads
        )

    def watch(self, formula: Formula, xs: Sequence[Array], outs: Sequence[Array], number: float) -> list[bool]:
        xs, hits = [self.bring(x) for x in xs], [False] * len(xs)
        rows: dict[DType, list[tuple[int, Watch]]] = defaultdict(list)
        for i, x in enumerate(xs):
            operand, count, out = self._operand(x), x.count, self.destination(outs[i])
            for first in range(0, count, JOB_VALUES):
                rows[x.dtype].append((i, Watch(0, *operand, out, first, min(first + JOB_VALUES, count), 0)))
        for dtype, group in rows.items():
            owners, watches = zip(*group, strict=True)
            for i, hit in zip(owners, self._watch(Variant(formula, (dtype,), dtype), watches, number), strict=True):
                hits[i] |= bool(hit)
        return hits

    def reduce_each(self, formula: Formula, batch: Batch, out: int, given: float = 0.0) -> None:
        if batch.axes:
            batch.point_at_axes(address_of(axes := batch.axes_table()))
            self._tables.append(axes)
        kernel = Kernel("cpu.kernels.batch:pieces", (Variant(formula, (batch.dtype,), F64),))
        totals = self.temporary(batch.pieces)
        arguments = address_of(batch.table), batch.rows, totals.address
        edges = [*range(0, batch.pieces, JOB_VALUES // PIECE), batch.pieces]
        share(lambda first, stop: call(kernel, first, stop, scratch(), *arguments, given), edges, self.threads)
        join = Kernel("cpu.kernels.batch:join", (Variant(formula.joining, (F64,), F64),))
        call(join, scratch(), *arguments, out, given)

    def deliver(self, temporary: Array) -> Callable[[], "array[float]"]:
        return lambda: array("d", bytes(temporary.owner))

    def compare(self, kind: Comparison, x: Array, y: Array, length: int, out: Array, tolerance: Tolerance) -> None:
        x, y, rows = self.bring(x), self.bring(y), x.count // length
        kernel = Kernel("cpu.kernels.pairs:compare", (Pairing(kind, x.dtype, y.dtype),))
        arguments = x.address, y.address, length, self.destination(out), *tolerance
        edges = [*range(0, rows, groups(JOB_VALUES, length)), rows]
        share(lambda first, stop: call(kernel, first, stop, *arguments), edges, self.threads)

    def tally(self, x: Array, bins: Bins) -> "array[int]":
        x, counts = self.bring(x), zeros("q", bins.number + 1)
        size = x.dtype.size(x.count)
        if x.dtype.bits in (8, 16) and size % 2 == 0 and size >= 2 * WORDS:
            words = self.count_words(x)
            call(Kernel("cpu.kernels.pairs:tally_words", (x.dtype,)), address_of(words), address_of(counts), *bins)
        else:
            kernel = Kernel("cpu.kernels.pairs:tally", (x.dtype,))
            call(kernel, x.address, x.count, address_of(counts), scratch(), *bins)
        return counts

    def count_words(self, x: Array) -> "array[int]":
        """Says how often each pattern of 16 bits occurs in a dense array of less than 8 GiB."""
        counts = zeros("I", WORDS)
        call(Kernel("cpu.kernels.pairs:count_words", ()), x.address, x.dtype.size(x.count) // 2, address_of(counts))
        return counts

    def decode(self, coded: Coded, out: Array) -> Array:
        call(decoding_kernel(coded.decoder), coded.address, coded.positions.start, len(coded.positions), out.address)
        return out

    def _watch(self, variant: Variant, watches: Sequence[Watch], number: float) -> Sequence[int]:
        kernel, rows = Kernel("cpu.kernels.operators:watch", (variant,)), table(watches)
        edges, held = [0], 0
        for done, watch in enumerate(watches, 1):
            held += watch.stop - watch.first
            if held >= JOB_VALUES or done == len(watches):
                edges.append(done)
                held = 0

        share(lambda first, stop: call(kernel, first, stop, scratch(), address_of(rows), number), edges, self.threads)
        return rows[:: len(Watch._fields)]

    def _operand(self, array: Array) -> Operand:
        if array.is_dense:
            return Operand(array.address, 0, 0)
        self._tables.append(axes := table(array.axes))
        return Operand(array.address, address_of(axes), len(axes) // 2)


def decoding_kernel(decoder: Decoder) -> Kernel:
    return Kernel("cpu.kernels.decode:kernel", (decoder,))
