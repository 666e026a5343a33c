"""What an operator hands to a device."""

import math
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Literal, NamedTuple

from tensorcheck.devices.batch import MAP_PIECE, PIECE, Batch
from tensorcheck.devices.runtime import buffers
from tensorcheck.dtypes import F64, DType
from tensorcheck.encodings.quantised import Decoder
from tensorcheck.formulas import Formula
from tensorcheck.formulas.histogram import Bins
from tensorcheck.storage.arrays import Array

MAX_GIVEN = 4
VECTOR_BYTES = 16  # in a GPU's widest load, which must be aligned
Tolerance = tuple[float, float]  # absolute and relative
Given = Sequence[float | Array]  # an array is dense F64, with one number for each slot


class Box(NamedTuple):
    """An array as three axes. A reduction runs along the middle one, and has a slot for each place in the other two."""

    outer: int
    length: int
    inner: int

    @staticmethod
    def whole(array: Array) -> "Box":
        return Box(1, array.count, 1)

    @staticmethod
    def along(shape: tuple[int, ...], axis: int) -> "Box":
        return Box(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))

    @staticmethod
    def reduced_shape(shape: tuple[int, ...], axis: int | None, keepdim: bool) -> tuple[int, ...]:
        kept = (1,) if keepdim else ()
        return kept * len(shape) if axis is None else shape[:axis] + kept + shape[axis + 1 :]

    @property
    def slots(self) -> int:
        return self.outer * self.inner


class Variant(NamedTuple):
    """What an operator kernel is compiled for."""

    formula: Formula
    operands: tuple[DType, ...]  # one or two
    result: DType

    @property
    def reduces(self) -> bool:
        return self.formula.merge is not None

    @property
    def piece_values(self) -> int:
        """How many values one piece of a batch holds."""
        return PIECE if self.reduces else MAP_PIECE


Comparison = Literal["logits", "probs", "drift"]


class Pairing(NamedTuple):
    """What a comparing kernel is compiled for."""

    kind: Comparison
    x: DType
    y: DType


class Coded(NamedTuple):
    """Host memory with all that a kernel needs to decode some of a tensor's values. It may be moved as a whole."""

    decoder: Decoder
    address: int
    size: int
    positions: range


class Operand(NamedTuple):
    """An array as kernels take it. `axes` is the address of a table of `rank` axes, and a dense array has none."""

    address: int
    axes: int
    rank: int


class Workspace(ABC):
    """One call's work on a device. Results are in place, or queued on the GPU, when the `with` block ends.

    Operands may have any strides, and results are dense. Either may lie anywhere, and is copied if need be. How work is
    cut into pieces does not depend on the number of threads, so neither do the results.
    """

    gpu: int | None = None  # whose memory its kernels read, or None for the host's

    def __enter__(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def __exit__(self, error: object = None, *_: object) -> None: ...

    def apply(self, formula: Formula, operands: Sequence[Array], box: Box, out: Array, given: Given = ()) -> None:
        """A map writes one result for each value, and a reduction writes one float64 for each slot."""
        if not out.count:
            return
        operands = [self.bring(operand) for operand in operands]
        given = [self.bring(number) if isinstance(number, Array) else number for number in given]
        numbers = [number.address if isinstance(number, Array) else float(number) for number in given]
        assert len(numbers) >= formula.given(len(operands)), formula
        numbers += [0.0] * (MAX_GIVEN - len(numbers))
        while True:
            variant = Variant(formula, tuple(operand.dtype for operand in operands), out.dtype)
            pieces = self.pieces(variant, box)
            if pieces == 1 or not formula.merge:
                self.sweep(variant, operands, box, pieces, self.destination(out), numbers)
                return
            totals = self.temporary(box.slots * pieces)
            self.sweep(variant, operands, box, pieces, totals.address, numbers)
            formula, operands, box = formula.joining, [totals], Box(box.outer, pieces, box.inner)

    def watch(self, formula: Formula, xs: Sequence[Array], outs: Sequence[Array], number: float) -> list[bool]:
        """Maps many arrays, and says for each whether it gave a result that is not finite. It waits only once."""
        xs, addresses = list(map(self.bring, xs)), list(map(self.destination, outs))
        kinds = defaultdict[tuple[DType, bool, bool], list[int]](list)
        for i, (x, out, address) in enumerate(zip(xs, outs, addresses, strict=True)):
            is_dense = x.strides == out.strides or x.is_dense  # the first test is the quicker
            kinds[x.dtype, is_dense, (x.address | address) % VECTOR_BYTES == 0].append(i)
        launched = []
        for (dtype, is_dense, is_aligned), members in kinds.items():
            batch = Batch([xs[i] for i in members], [addresses[i] for i in members])
            rows = batch.table(self.place)
            table = self.place(rows + buffers.zeros("q", batch.rows))  # with the flags, which spares a copy
            flags = table + rows.itemsize * len(rows)
            self.sweep_batch(Variant(formula, (dtype,), dtype), batch, is_dense and is_aligned, table, flags, number)
            launched.append((members, flags))
        hits = [False] * len(xs)
        for members, flags in launched:
            for i in compress(members, self.read_back(flags, len(members))):
                hits[i] = True
        return hits

    def reduce_each(self, formula: Formula, batch: Batch, out: int, given: float = 0.0) -> None:
        """Writes a float64 for each array to its own memory. `given` is a number, or the address of one for each."""
        table, totals = self.place(batch.table(self.place)), self.temporary(batch.pieces)
        self.sweep_batch(Variant(formula, (batch.dtype,), F64), batch, not batch.axes, table, totals.address, given)
        self.join_batch(Variant(formula.joining, (F64,), F64), batch, table, totals.address, out, given)

    def operand(self, array: Array) -> Operand:
        if array.is_dense:
            return Operand(array.address, 0, 0)
        axes = array.axes
        return Operand(array.address, self.place(buffers.table(axes)), len(axes))

    @abstractmethod
    def search(self, formula: Formula, x: Array) -> bool:
        """Whether a test holds for any value. It stops early, and waits for the device."""

    @abstractmethod
    def deliver(self, temporary: Array) -> Callable[[], "array[float]"]:
        """Sends results to the host without waiting. The function that it returns waits for them, and for no more."""

    @abstractmethod
    def compare(self, kind: Comparison, x: Array, y: Array, length: int, out: Array, tolerance: Tolerance) -> None:
        """Writes a `Divergence` or a `Drift` for each `length` values of two dense arrays."""

    @abstractmethod
    def tally(self, x: Array, bins: Bins) -> "array[int]":
        """The counts of a dense array's values. It waits for the device."""

    @abstractmethod
    def decode(self, coded: Coded, out: Array) -> Array:
        """Gives the values as F32: in `out`, which is on the host, or in its own memory until the end of the call."""

    @abstractmethod
    def bring(self, array: Array) -> Array:
        """The array itself if kernels can read it, or else a copy."""

    @abstractmethod
    def destination(self, out: Array) -> int:
        """The address to which kernels write what is to end up in `out`."""

    @abstractmethod
    def temporary(self, count: int) -> Array:
        """Room for float64 values, until the end of the call."""

    @abstractmethod
    def place(self, table: "array[int]") -> int:
        """The address at which kernels find a table until the end of the call. It does not wait for the device."""

    @abstractmethod
    def read_back(self, address: int, count: int) -> "array[int]":
        """Integers that kernels wrote into a table. It waits for the device."""

    @abstractmethod
    def pieces(self, variant: Variant, box: Box) -> int:
        """Into how many pieces the middle axis is cut. With more than one, a sweep leaves unfinished totals."""

    @abstractmethod
    def sweep(
        self, variant: Variant, operands: Sequence[Array], box: Box, pieces: int, out: int, numbers: Sequence[float]
    ) -> None:
        """Runs a formula over each piece."""

    @abstractmethod
    def sweep_batch(self, variant: Variant, batch: Batch, in_vectors: bool, table: int, out: int, given: float) -> None:
        """A reduction leaves a total for each piece. A map flags each array that gave a result that is not finite."""

    @abstractmethod
    def join_batch(self, variant: Variant, batch: Batch, table: int, totals: int, out: int, given: float) -> None:
        """Reduces the totals of each array's pieces to its result."""


def groups(length: int, size: int) -> int:
    """How many groups of `size` it takes to hold `length` things. Even none take one."""
    return -(-length // size) or 1
