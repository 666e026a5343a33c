"""What a scheme is given, and the checks that all of them make."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tensorcheck import dtypes as d
from tensorcheck.dtypes import DType
from tensorcheck.encodings.matrix import ALL, Matrix, Part
from tensorcheck.encodings.schemes.declaration import Config
from tensorcheck.records.tensors import Tensor

SCALE_DTYPES = d.F32, d.F16, d.BF16, d.F8_E4M3, d.F8_E8M0
MAX_COLUMNS = 1 << 22  # of words that are packed down the rows, since 32 such rows are read at once
MAX_READ_BYTES = 16 << 20


class LacksError(Exception):
    """A sibling is missing. The message is its name."""


class MisfitError(Exception):
    """The siblings do not fit each other."""

    def __init__(self, tensor: Tensor, problem: str) -> None:
        super().__init__(problem)
        self.tensor = tensor


class UnknownError(Exception):
    """They are laid out in a way that may be sound, and that is not decoded. The message names it."""


@dataclass
class LayerTensors:
    """The tensors whose names are `stem` and an ending. It notes those that a scheme takes, by their roles."""

    stem: str
    tensors: Mapping[str, Tensor]
    config: Config
    read_bytes: Callable[[Tensor], bytes]
    widths: Callable[[], Container[int]]  # the lengths that the model's plain tensors and its outputs have
    taken: dict[str, Tensor] = field(default_factory=dict)

    def get(self, ending: str) -> Tensor | None:
        return self.tensors.get(self.stem + ending)

    def take(self, role: str, ending: str, *dtypes: DType) -> Tensor:
        tensor = self.get(ending)
        if not tensor:
            raise LacksError(self.stem + ending)
        self.taken[role] = tensor
        if role == "codes" and dtypes and tensor.dtype in d.ARITHMETIC and self.config.method:
            raise MisfitError(
                tensor, f"It has scales, yet it is {tensor.dtype.name}: its codes were cast, or its scales are stale"
            )
        if dtypes and tensor.dtype not in dtypes:
            raise UnknownError(f"{ending.lstrip('._')} in {tensor.dtype.name}")
        return tensor

    def read(self, tensor: Tensor) -> bytes:
        if not tensor.is_dense or tensor.encoding or not tensor.is_readable or tensor.size > MAX_READ_BYTES:
            raise UnknownError(f"a {tensor.name.removeprefix(self.stem)} that cannot be read")
        return self.read_bytes(tensor)

    def block(self, scales: Tensor, count: int, length: int) -> int:
        """Says how many of `length` rows or columns share each of `count` scales. The last block may be short."""
        stated = self.config.sizes
        fitting = [size for size in sorted(stated or (128,)) if size > 0 and -(-length // size) == count]
        if count == length or count == 1:
            return 1 if count > 1 else ALL
        if count and length % count == 0 and (not stated or length // count in fitting):
            return length // count
        if not fitting:
            raise MisfitError(scales, f"Its shape {list(scales.shape)} does not divide the weight into its blocks")
        return fitting[0]

    def grid(self, scales: Tensor, shape: tuple[int, ...]) -> Part:
        """Takes a tensor as one number for each block of a weight of this shape, or for each row or matrix."""
        *stack, rows, columns = shape
        own = scales.shape[::2] if len(scales.shape) == 4 == 2 + len(shape) else scales.shape  # as ModelOpt has it
        own = (1, 1) if scales.count == 1 else (*own, 1, 1)[: max(len(shape), len(own))]
        if scales.count != 1 and (list(own[:-2]) != stack or math.prod(own) != scales.count):
            raise MisfitError(scales, f"Its shape {list(scales.shape)} does not fit a weight of {list(shape)}")
        return Part(shaped(scales, own), self.block(scales, own[-2], rows), self.block(scales, own[-1], columns))

    def per_matrix(self, factor: Tensor, shape: tuple[int, ...]) -> Part:
        """Takes a tensor as one number for a whole weight of this shape, or one for each matrix of its stack."""
        return self.grid(factor if factor.count == 1 else expect(factor, shape[:-2]), shape)

    def groups(self, ending: str, length: int, count: int) -> "GroupIndex":
        """Reads the index of each input's group. Unless the inputs were reordered, the size of a group says it all."""
        index = self.take("groups", ending, d.I32)
        numbers = memoryview(self.read(expect(index, (length,)))).cast("i")
        size = next((i for i in range(1, length) if numbers[i] != numbers[0]), length)
        if numbers.obj == _in_turn(length, size) and -(-length // size) == count:
            return GroupIndex(None, size)
        if not 0 <= min(numbers) <= max(numbers) < count:
            problem = f"It names groups from {min(numbers):,} to {max(numbers):,}, and there are {count:,}"
            raise MisfitError(index, problem)
        return GroupIndex(index, 1)

    def weight(self, ending: str, shape: tuple[int, ...], matrix: Matrix) -> Tensor:
        codes = matrix.parts["codes"]
        if 0 in shape or (codes.is_down and matrix.columns > MAX_COLUMNS):
            raise UnknownError(f"a weight of the shape {list(shape)}")
        matrix.stored = {"codes": self.taken["codes"]} | self.taken
        is_readable = all(tensor.is_readable for tensor in self.taken.values())
        return Tensor(self.stem + ending, d.F32, shape, codes.tensor.extents, matrix, is_readable)


class GroupIndex(NamedTuple):
    """Which scale each input takes: the one that `indices` names, or else each `size` inputs take the next."""

    indices: Tensor | None
    size: int


class Scheme(NamedTuple):
    """`fold` is tried on the stem of each name that ends in one of `signs`. It gives None for a layer of another."""

    methods: tuple[str, ...]  # by which a config may declare it
    signs: tuple[str, ...]
    others: tuple[str, ...]  # the endings of the other tensors that it understands
    fold: Callable[[LayerTensors], Tensor | None]


def expect(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape != shape:
        raise MisfitError(tensor, f"Its shape is {list(tensor.shape)}, and its siblings call for {list(shape)}")
    return tensor


def rank_at_least_2(tensor: Tensor, is_stack_allowed: bool = True) -> tuple[int, ...]:
    if len(tensor.shape) < 2 or (len(tensor.shape) > 2 and not is_stack_allowed) or not tensor.count:
        raise UnknownError(f"codes or scales of the shape {list(tensor.shape)}")
    return tensor.shape


def shaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape != shape and not tensor.is_dense:
        raise UnknownError("siblings that are strided, or lie in several pieces")
    return replace(tensor, shape=shape)


def as_exponents(scales: Tensor) -> Tensor:
    """Retypes scales that are stored as bytes to E8M0, since they are powers of two."""
    return replace(scales, dtype=d.F8_E8M0) if scales.dtype is d.U8 else scales


def _in_turn(length: int, size: int) -> bytes:
    """The I32 index of groups that inputs have if they were not reordered."""
    return b"".join(group.to_bytes(4, "little") * size for group in range(-(-length // size)))[: 4 * length]
