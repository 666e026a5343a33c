"""Runs operators on a GPU, as a rule on the default stream. Only a result for the host makes the host wait."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from tensorcheck.devices.batch import Batch
from tensorcheck.devices.cuda.geometry import DECODED_VALUES, PAIR_PIECE, SEARCH_VALUES, WARP
from tensorcheck.devices.cuda.memory import Delivery, Flag, Queue
from tensorcheck.devices.runtime.buffers import zeros
from tensorcheck.devices.runtime.cache import Kernel
from tensorcheck.devices.workspace import (
    VECTOR_BYTES,
    Box,
    Coded,
    Comparison,
    Pairing,
    Tolerance,
    Variant,
    Workspace,
    groups,
)
from tensorcheck.dtypes import F64, DType
from tensorcheck.formulas import Formula
from tensorcheck.formulas.drift import NO_DRIFT
from tensorcheck.formulas.histogram import Bins
from tensorcheck.formulas.layout import Layout
from tensorcheck.formulas.softmax import NO_SOFTMAXES
from tensorcheck.interop import driver
from tensorcheck.storage.arrays import Array

# Work is cut until it fills a large GPU, but within bounds. Longer sums could miss F64's accuracy, and shorter
# ones would take a third launch, which costs the host more than it saves the GPU.
BUSY_WARPS, BUSY_THREADS = 1 << 15, 1 << 17
ROW_PIECE, COLUMN_PIECE = (2048, 1 << 14), (64, 1024)
STATE_BYTES = max(Layout(NO_DRIFT).size, Layout(NO_SOFTMAXES).size)  # of a comparison


class CudaWorkspace(Workspace):
    def __init__(self, gpu: driver.Gpu, stream: int = driver.DEFAULT_STREAM) -> None:
        self.queue, self.gpu = Queue(gpu, stream), gpu.ordinal
        self._deliveries: list[tuple[int, Array]] = []

    def __enter__(self) -> None:
        self.queue.__enter__()

    def __exit__(self, error: object = None, *_: object) -> None:
        try:
            if not error:
                for address, out in self._deliveries:
                    self.queue.download_into(out.address, address, out.dtype.size(out.count))
        finally:
            self.queue.__exit__()

    def bring(self, array: Array) -> Array:
        if array.gpu is not None:
            return array
        if not array.is_aligned and not array.is_dense:  # as in a field of NumPy's packed records
            from tensorcheck.devices.cpu.device import densely

            array = densely(array)
        before, size = array.span
        address = self.queue.upload(array.address - before, size)
        self.queue.wait()  # pinned memory is read only when the stream gets there
        return replace(array, address=address + before, gpu=self.gpu)

    def destination(self, out: Array) -> int:
        if out.gpu is not None:
            return out.address
        address = self.queue.allocate(out.dtype.size(out.count))
        self._deliveries.append((address, out))
        return address

    def temporary(self, count: int) -> Array:
        return Array(self.queue.allocate(8 * count), F64, (count,), (8,), self.gpu, None)

    def place(self, table: "array[int]") -> int:
        return self.queue.upload_table(table)

    def read_back(self, address: int, count: int) -> "array[int]":
        return self.queue.download(address, "q", count)

    def pieces(self, variant: Variant, box: Box) -> int:
        if _is_rows(box):
            (shortest, longest), wanted = ROW_PIECE, groups(BUSY_WARPS, box.outer)
        else:
            (shortest, longest), wanted = COLUMN_PIECE, groups(BUSY_THREADS * _pack_size(variant), box.slots)
        return max(min(wanted, groups(box.length, shortest)), groups(box.length, longest))

    def sweep(
        self, variant: Variant, operands: Sequence[Array], box: Box, pieces: int, out: int, numbers: Sequence[float]
    ) -> None:
        x, size = self.operand(operands[0]), _pack_size(variant)
        y = self.operand(operands[1]) if len(operands) > 1 else x
        if x.rank or y.rank or (x.address | y.address | out) % VECTOR_BYTES:
            size = 1
        if _is_rows(box):
            name, units, unit_threads = "cuda.kernels.operators:rows", box.outer * pieces, WARP
        else:
            size = 1 if box.inner % size else size
            name, units, unit_threads = "cuda.kernels.operators:columns", box.slots * pieces // size, 1
        arguments = units, *x, *y, out, box.length, box.inner, pieces, *numbers
        self.queue.launch(Kernel(name, (variant, size)), units * unit_threads, *arguments)

    def search(self, formula: Formula, x: Array) -> bool:
        operand, variant = self.operand(self.bring(x)), Variant(formula, (x.dtype,), x.dtype)
        size = 1 if operand.rank or operand.address % VECTOR_BYTES else _pack_size(variant)
        kernel, count = Kernel("cuda.kernels.operators:search", (variant, size)), x.count
        flag = Flag.take(self.queue.gpu)
        self.queue.launch(kernel, groups(count, SEARCH_VALUES) * WARP, *operand, count, *flag.arguments())
        self.queue.wait()
        return flag.release()

    def sweep_batch(self, variant: Variant, batch: Batch, in_vectors: bool, table: int, out: int, given: float) -> None:
        kernel = Kernel("cuda.kernels.operators:pieces", (variant, _pack_size(variant) if in_vectors else 1))
        self.queue.launch(kernel, batch.pieces * WARP, batch.pieces, table, batch.rows, out, given)

    def join_batch(self, variant: Variant, batch: Batch, table: int, totals: int, out: int, given: float) -> None:
        kernel = Kernel("cuda.kernels.operators:join", (variant,))
        self.queue.launch(kernel, batch.rows * WARP, table, batch.rows, totals, out, given)

    def deliver(self, temporary: Array) -> Callable[[], "array[float]"]:
        delivery = Delivery(self.queue, temporary.address, 8 * temporary.count)
        return lambda: array("d", delivery.data())

    def compare(self, kind: Comparison, x: Array, y: Array, length: int, out: Array, tolerance: Tolerance) -> None:
        x, y, pairing = self.bring(x), self.bring(y), Pairing(kind, x.dtype, y.dtype)
        rows, pieces = x.count // length, groups(length, PAIR_PIECE)
        size = 1 if (x.address | y.address) % VECTOR_BYTES else _values_in_a_pack(x.dtype, y.dtype)
        states = self.queue.allocate(rows * pieces * STATE_BYTES)
        arguments = rows * pieces, x.address, y.address, length, pieces, states, *tolerance
        self.queue.launch(Kernel("cuda.kernels.pairs:compare", (pairing, size)), rows * pieces * WARP, *arguments)
        join = Kernel("cuda.kernels.pairs:join", (pairing,))
        self.queue.launch(join, rows, rows, pieces, states, self.destination(out))

    def tally(self, x: Array, bins: Bins) -> "array[int]":
        x, counts = self.bring(x), self.place(zeros("q", bins.number + 1))
        self.queue.launch(Kernel("cuda.kernels.pairs:tally", (x.dtype,)), x.count, x.address, x.count, counts, *bins)
        return self.read_back(counts, bins.number + 1)

    def decode(self, coded: Coded, out: Array) -> Array:
        return replace(out, address=decode(self.queue, coded), gpu=self.gpu)


def decode(queue: Queue, coded: Coded) -> int:
    """Gives the address of the values on the GPU."""
    count, kernel = len(coded.positions), Kernel("cuda.kernels.copies:decode", (coded.decoder,))
    inputs, out = queue.upload(coded.address, coded.size), queue.allocate(4 * count)
    queue.launch(kernel, groups(count, DECODED_VALUES), inputs, coded.positions.start, count, out)
    return out


def _is_rows(box: Box) -> bool:
    """Whether warps take its rows. Those that are shorter than a warp go to one thread each."""
    return box.inner == 1 and (box.length >= WARP or box.outer == 1)


def _pack_size(variant: Variant) -> int:
    return _values_in_a_pack(*variant.operands, *([] if variant.reduces else [variant.result]))


@cache
def _values_in_a_pack(*moved: DType) -> int:
    """As many as fill the widest load or store. Eight-byte values are wide enough, and packed ones are rare."""
    in_words = all(dtype.bits <= 32 and not dtype.is_sub_byte for dtype in moved)
    return VECTOR_BYTES // max(dtype.size(1) for dtype in moved) if in_words else 1
