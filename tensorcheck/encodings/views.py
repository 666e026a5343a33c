"""A tensor whose values are another's, picked, reordered or rewritten. The host makes them as they are read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from tensorcheck.dtypes import F32, DType
from tensorcheck.records.tensors import Encoding, Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

Read = Callable[[int, "NDArray[Any]"], None]  # fills an array with the origin's values from a position on

MAX_GAP_BYTES = 64 << 10  # that are cheaper to read than to skip
EXP_ERROR = 2.0**-21  # by which two libraries' results may differ


@dataclass(frozen=True)
class Rewrite:
    """Gives `x * factor + addend`, or `-exp(x)`. There may be a factor for each row."""

    factor: float | Sequence[float] = 1.0
    addend: float = 0.0
    is_minus_exp: bool = False


@dataclass(eq=False, repr=False)
class Derived(Encoding):
    """Makes values from those of `origin`, by steps in the order of the fields. A line runs along its last axis."""

    origin: Tensor
    rewrites: tuple[Rewrite, ...] = ()
    axis: int = 0
    order: "NDArray[Any] | None" = None  # the indices that are taken along that axis
    turned: int = 0  # if so many lines are transposed together
    is_of_a_transpose: bool = False  # so that the origin's last two axes are not as they are stored

    block_values = 1

    def __post_init__(self) -> None:
        self.name = self.origin.encoding.name if self.origin.encoding else ""
        self.block_bytes = self.dtype.size(1)

    @property
    def dtype(self) -> DType:
        return F32 if self.rewrites else self.origin.dtype

    @property
    def siblings(self) -> tuple[Tensor, ...]:
        return self.origin, *(self.origin.encoding.siblings if self.origin.encoding else ())

    @property
    def error(self) -> float:
        """The relative error that is to be allowed in its values."""
        return EXP_ERROR * any(rewrite.is_minus_exp for rewrite in self.rewrites)

    @property
    def taken_shape(self) -> tuple[int, ...]:
        shape = self.origin.shape or (1,)
        return shape if self.order is None else (*shape[: self.axis], len(self.order), *shape[self.axis + 1 :])

    def view(self, name: str) -> "DerivedTensor":
        shape = self.taken_shape
        if self.turned:
            shape = math.prod(shape[:-1]) // self.turned, shape[-1], self.turned
        return DerivedTensor(
            name, self.dtype, shape, self.origin.extents, self, self.origin.is_readable, self.origin.purpose
        )

    def make(self, read: Read, first: int, out: memoryview) -> None:
        import numpy as np

        width, together = self.taken_shape[-1], self.turned or 1
        unit, result = width * together, np.frombuffer(out, np.float32 if self.rewrites else self._word)
        lines = self._source_lines(np.arange(first // unit * together, -(-(first + len(result)) // unit) * together))
        if len(lines) * width == len(result) and not (self.rewrites or self.turned or self._takes_columns):
            self._read_lines(read, lines, result.reshape(-1, width))
            return
        self._read_lines(read, lines, values := np.empty((len(lines), self._width), result.dtype))
        with np.errstate(all="ignore"):
            for rewrite in self.rewrites:
                factors = np.asarray(rewrite.factor, np.float32)
                values *= factors[lines, None] if factors.ndim else factors
                values = -np.exp(values) if rewrite.is_minus_exp else values + np.float32(rewrite.addend)
        if self._takes_columns:
            values = values.take(cast(Any, self.order), axis=1)
        if self.turned:
            values = values.reshape(-1, together, width).swapaxes(1, 2)
        result[:] = values.reshape(-1)[first % unit :][: len(result)]

    def source_position(self, position: int) -> int:
        width = self.taken_shape[-1]
        line, column = divmod(position, width)
        if self.turned:
            group, rest = divmod(position, width * self.turned)
            line, column = group * self.turned + rest % self.turned, rest // self.turned
        if self._takes_columns:
            column = cast(Any, self.order)[column]
        return int(self._source_lines(line) * self._width + column)

    @property
    def _width(self) -> int:
        return (self.origin.shape or (1,))[-1]

    @property
    def _word(self) -> str:
        """A type of NumPy's that is as wide as one value."""
        return "c16" if self.block_bytes == 16 else f"u{self.block_bytes}"

    @property
    def _takes_columns(self) -> bool:
        return self.order is not None and self.axis == len(self.origin.shape) - 1

    def _source_lines(self, lines: Any) -> Any:
        if self.order is None or self._takes_columns:
            return lines
        inner = math.prod(self.origin.shape[self.axis + 1 : -1])
        outer, index = divmod(lines // inner, len(self.order))
        return (outer * self.origin.shape[self.axis] + self.order[index]) * inner + lines % inner

    def _read_lines(self, read: Read, lines: "NDArray[Any]", out: "NDArray[Any]") -> None:
        """Reads those that lie near each other at once."""
        import numpy as np

        places = np.argsort(lines)
        gaps = (np.diff(lines[places]) - 1) * out[0].nbytes
        for near in np.split(places, np.flatnonzero(gaps > MAX_GAP_BYTES) + 1):
            top, bottom = int(lines[near[0]]), int(lines[near[-1]]) + 1
            read(top * self._width, span := np.empty((bottom - top, self._width), out.dtype))
            if len(near) == len(lines):
                span.take(lines - top, axis=0, out=out, mode="clip")  # in which mode NumPy makes no copy first
            else:
                out[near] = span[lines[near] - top]


@dataclass(slots=True, eq=False)
class DerivedTensor(Tensor):
    """A tensor whose encoding is `Derived`. It gives reports the places and the size of its origin."""

    @property
    def derived(self) -> Derived:
        return cast(Derived, self.encoding)

    @property
    def bits(self) -> float:
        return self.derived.origin.bits

    @property
    def type_name(self) -> str:
        return self.derived.origin.type_name

    def index(self, position: int) -> tuple[int, ...]:
        index = self.derived.origin.index(self.derived.source_position(position))
        return (*index[:-2], index[-1], index[-2]) if self.derived.is_of_a_transpose else index


def slab(tensor: Tensor, name: str, start: int, shape: tuple[int, ...]) -> Tensor:
    """Gives whole lines of a dense tensor, from a position on, as a tensor of this shape."""
    if tensor.encoding and tensor.encoding.siblings:
        import numpy as np

        width = tensor.shape[-1]
        lines = replace(tensor, shape=(tensor.count // width, width))
        order = np.arange(start // width, (start + math.prod(shape)) // width)
        return replace(Derived(lines, order=order).view(name), shape=shape)
    extent = tensor.extents[0]._replace(offset=tensor.extents[0].offset + tensor.bytes_for(start))
    return replace(tensor, name=name, shape=shape, extents=(extent,))
