"""A weight whose codes and scales lie in sibling tensors. Every scheme is a case of

    value = (level of the code - zero) * scale + bias

where a block of the matrix shares a zero, a scale and a bias. Schemes differ in how they lay those out.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from tensorcheck.dtypes import DType
from tensorcheck.encodings.ggml import Blocks
from tensorcheck.encodings.quantised import UNIT, Decoder, Quantised, Span
from tensorcheck.records.tensors import Tensor

ALL = 0  # as a part's height or width: all rows or columns share one number
ALIGNED = 32  # so many fields of any width fill whole words
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class PartLayout(NamedTuple):
    """How a kernel finds a part's numbers in its words."""

    dtype: DType
    bits: int  # of each field that is packed in the words, from the lowest bits up, or 0 if each word is a number
    is_down: bool  # whether a word's fields are of neighbouring rows, and not columns
    order: tuple[int, ...]  # the place of each field in its word, unless they come in turn
    width: int
    addend: int  # to each word, before it is unpacked
    blocks: Blocks | None  # if its words are the bytes of a block type of GGUF


class MatrixOptions(NamedTuple):
    """What a kernel that decodes a matrix is compiled for."""

    layouts: tuple[tuple[str, PartLayout], ...]  # by the parts' roles
    levels: tuple[float, ...] | DType
    offset: int
    gain: float
    divides: bool
    group_axis: int | None  # along which `groups` runs


@dataclass(frozen=True)
class Part:
    """A stored matrix of words, or a stack of them. Each of its numbers serves `height` rows of `width` columns."""

    tensor: Tensor
    height: int = 1
    width: int = 1
    bits: int = 0
    is_down: bool = False
    order: tuple[int, ...] = ()
    addend: int = 0
    blocks: Blocks | None = None

    @property
    def layout(self) -> PartLayout:
        return PartLayout(self.tensor.dtype, self.bits, self.is_down, self.order, self.width, self.addend, self.blocks)

    @property
    def pitch(self) -> int:
        return self.tensor.shape[-1]

    @property
    def stack_rows(self) -> int:
        """The rows of words from one matrix of a stack to the next, or 0 if they all share this one."""
        return self.tensor.shape[-2] if self.tensor.count > self.tensor.shape[-2] * self.pitch else 0

    def words(self, start: int, stop: int, is_down: bool) -> range:
        """Gives the rows or the columns of the words that hold those of its numbers."""
        if self.blocks and not is_down:
            values, size = self.blocks.block_values, self.blocks.block_bytes
            return range(start // values * size, -(-stop // values) * size)
        if not self.bits or is_down != self.is_down:
            return range(start, stop)
        word = self.tensor.dtype.bits
        return range(start * self.bits // word, -(-stop * self.bits // word))

    def transposed(self) -> "Part":
        is_down = bool(self.bits) and not self.is_down
        return replace(self, tensor=self.tensor.transposed(), height=self.width, width=self.height, is_down=is_down)


@dataclass(eq=False, repr=False)
class Matrix(Quantised):
    """`parts` has the `codes` first, then the `scales`, and any of these:

    `zeros` and `biases`; a `factor` for all scales; 16 or 256 `levels`; `groups`, which says for each row or column
    which of the scales and zeros it takes.
    """

    name: str
    rows: int  # of each matrix in a stack
    columns: int
    parts: dict[str, Part]
    levels: tuple[float, ...] | DType = ()  # 16 of them, or the dtype whose bit patterns the codes are
    offset: int = 0  # is added to the zero
    gain: float = 1.0  # multiplies all scales
    divides: bool = False  # by the factor, or by the scales if there is none
    is_transposed: bool = False  # so that its parts are views, which are slower to read
    stored: dict[str, Tensor] = field(default_factory=dict)  # the tensors that it is made of, by their roles

    block_values = ALIGNED

    def __post_init__(self) -> None:
        codes = self.parts["codes"]
        self.block_bytes = ALIGNED * (codes.bits or codes.tensor.dtype.bits) // 8
        if codes.blocks:
            self.block_values, self.block_bytes = codes.blocks.block_values, codes.blocks.block_bytes

    @property
    def siblings(self) -> tuple[Tensor, ...]:
        return tuple(self.stored.values())[1:]

    @property
    def storage(self) -> Hashable:
        """Is the same for two weights if equal stored tensors would give them equal values."""
        shapes = tuple((role, tensor.shape) for role, tensor in self.stored.items())
        addends = sum(part.addend for part in self.parts.values())
        return self.name, shapes, self.offset, addends, self.gain, self.divides

    @cached_property
    def decoder(self) -> Decoder:
        layouts, groups = tuple((role, part.layout) for role, part in self.parts.items()), self.parts.get("groups")
        axis = None if groups is None else int(groups.height == ALL)
        return Decoder("matrix", MatrixOptions(layouts, self.levels, self.offset, self.gain, self.divides, axis))

    def transposed(self) -> "Matrix":
        parts = {role: part.transposed() for role, part in self.parts.items()}
        return replace(self, rows=self.columns, columns=self.rows, parts=parts, is_transposed=not self.is_transposed)

    def tile_values(self, most_bytes: int) -> int:
        values = super().tile_values(most_bytes)
        step = self.block_values * (self.columns if self.parts["codes"].is_down else 1)
        return max(values // step, 1) * step

    def numbers(self, tensor: Tensor) -> list[int]:
        """Gives the columns, the rows and the number of groups, and then each part's pitch, height and `stack_rows`."""
        scales, groups = self.parts["scales"], self.parts.get("groups")
        numbers = [self.columns, self.rows, scales.tensor.shape[-1 if groups and groups.height == ALL else -2]]
        for part in self.parts.values():
            numbers += part.tensor.dtype.size(part.pitch), part.height or self.rows, part.stack_rows
        return numbers

    def spans(self, tensor: Tensor, positions: range) -> list[Span]:
        (top, left), (bottom, right) = divmod(positions[0], self.columns), divmod(positions[-1], self.columns)
        return [
            Span(part.tensor, self._span(role, part, top, left - left % UNIT, bottom, right))
            for role, part in self.parts.items()
        ]

    def code_at(self, position: int) -> int:
        """Gives the position of the word that holds a value's code, or begins the words of its row."""
        (row, column), codes = divmod(position, self.columns), self.parts["codes"]
        return self._word_rows(codes, row).start * codes.pitch + codes.words(column, column, False).start

    def _span(self, role: str, part: Part, top: int, left: int, bottom: int, right: int) -> range:
        """Covers the values from one place to another, both included."""
        groups = self.parts.get("groups") if role in ("scales", "zeros") else None
        if role == "levels" or (groups and groups.width == ALL):
            return range(part.tensor.count)
        first, last = self._word_rows(part, top)[0], self._word_rows(part, bottom)[-1]
        if groups or part.width == ALL or (top < bottom and (part.height != 1 or part.is_down)):
            return range(first * part.pitch, (last + 1) * part.pitch)
        columns = part.words(left // part.width, right // part.width + 1, False)
        stop = part.pitch if right + 1 == self.columns else columns.stop  # with any padding
        return range(first * part.pitch + columns.start, last * part.pitch + stop)

    def _word_rows(self, part: Part, row: int) -> range:
        matrix, row = divmod(row, self.rows)
        number = row // (part.height or self.rows)
        words, before = part.words(number, number + 1, True), matrix * part.stack_rows
        return range(before + words.start, before + words.stop)
