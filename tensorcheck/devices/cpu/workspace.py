"""Runs operators on the CPU."""

from array import array
from collections.abc import Callable, Sequence

from tensorcheck.devices.batch import Batch
from tensorcheck.devices.cpu.loader import call
from tensorcheck.devices.cpu.threads import scratch, share
from tensorcheck.devices.runtime.buffers import address_of, blank, view, zeros
from tensorcheck.devices.runtime.cache import Kernel
from tensorcheck.devices.workspace import (
    Box,
    Coded,
    Comparison,
    Pairing,
    Tolerance,
    Variant,
    Workspace,
    groups,
)
from tensorcheck.dtypes import F64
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
        result = blank(out.dtype, out.count)
        self._deliveries.append((result, out))
        return result.address

    def temporary(self, count: int) -> Array:
        return blank(F64, count)

    def pieces(self, variant: Variant, box: Box) -> int:
        return groups(box.length, ROW_PIECE if box.inner == 1 else COLUMN_PIECE)

    def sweep(
        self, variant: Variant, operands: Sequence[Array], box: Box, pieces: int, out: int, numbers: Sequence[float]
    ) -> None:
        kernel = Kernel(f"cpu.kernels.operators:{'rows' if box.inner == 1 else 'columns'}", (variant,))
        x, y = self.operand(operands[0]), self.operand(operands[-1])
        units, jobs = box.outer * pieces * groups(box.inner, RUN), groups(box.slots * box.length, JOB_VALUES)
        self._share(kernel, units, groups(units, jobs), *x, *y, out, box.length, box.inner, pieces, *numbers)

    def place(self, table: "array[int]") -> int:
        self._tables.append(table)
        return address_of(table)

    def read_back(self, address: int, count: int) -> "array[int]":
        return array("q", bytes(view(address, 8 * count)))

    def search(self, formula: Formula, x: Array) -> bool:
        x = self.bring(x)
        kernel = Kernel("cpu.kernels.operators:search", (Variant(formula, (x.dtype,), x.dtype),))
        return self._share(kernel, x.count, JOB_VALUES, *self.operand(x))

    def sweep_batch(self, variant: Variant, batch: Batch, in_vectors: bool, table: int, out: int, given: float) -> None:
        kernel, piece = Kernel("cpu.kernels.operators:pieces", (variant,)), variant.piece_values
        self._share(kernel, batch.pieces, JOB_VALUES // piece, table, batch.rows, out, given)

    def join_batch(self, variant: Variant, batch: Batch, table: int, totals: int, out: int, given: float) -> None:
        call(Kernel("cpu.kernels.operators:join", (variant,)), scratch(), table, batch.rows, totals, out, given)

    def deliver(self, temporary: Array) -> Callable[[], "array[float]"]:
        return lambda: array("d", bytes(temporary.owner))

    def compare(self, kind: Comparison, x: Array, y: Array, length: int, out: Array, tolerance: Tolerance) -> None:
        x, y, rows = self.bring(x), self.bring(y), x.count // length
        kernel = Kernel("cpu.kernels.pairs:compare", (Pairing(kind, x.dtype, y.dtype),))
        arguments = x.address, y.address, length, self.destination(out), *tolerance
        share(lambda first, stop: call(kernel, first, stop, *arguments), rows, groups(JOB_VALUES, length), self.threads)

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

    def _share(self, kernel: Kernel, units: int, per_job: int, *arguments: float) -> bool:
        """Has threads run a kernel over ranges of its units until it returns true, and says whether it did."""
        return share(lambda first, stop: call(kernel, first, stop, scratch(), *arguments), units, per_job, self.threads)


def decoding_kernel(decoder: Decoder) -> Kernel:
    return Kernel("cpu.kernels.blocks:decode", (decoder,))
