"""From a caller's arrays to a calculator's, and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorcheck import devices
from tensorcheck.devices import Choice
from tensorcheck.devices.runtime.threads import thread_count
from tensorcheck.dtypes import ARITHMETIC, DType
from tensorcheck.execution.calculators import Calculator, calculator_for
from tensorcheck.interop.arrays import library_of
from tensorcheck.interop.library import Library
from tensorcheck.storage.arrays import Array, dense_strides


@dataclass(frozen=True, eq=False)
class SelectedRows:
    """A sparse gradient: `value` holds the rows numbered `rows` of a tensor that has `height` rows."""

    rows: Sequence[int]
    height: int
    value: Any


class Argument:
    """An array with its axes in `order`, which by default is that of its memory, so that a transposed one is dense."""

    __slots__ = "array", "library", "order", "shape"

    def __init__(self, name: str, x: Any, floats_only: bool = False) -> None:
        self.library = library_of(type(x))  # type: ignore[arg-type]
        try:
            array = self.library.view(x)
        except TypeError as error:
            raise TypeError(f"cannot read {name}: {error}") from error
        if floats_only and array.dtype not in ARITHMETIC:
            raise TypeError(f"{name} must be F16, BF16, F32 or F64, not {array.dtype.name}")
        self.shape, self.order = array.shape, array.memory_order
        self.array = array.permuted(self.order) if self.order else array

    def arranged(self, order: list[int] | None) -> Array:
        """With its axes in another argument's order."""
        array = self.array.permuted(_inverse(self.order)) if self.order else self.array
        return array.permuted(order) if order else array

    def result(self, dtype: DType, shape: tuple[int, ...], order: list[int] | None = None) -> tuple[Any, Array]:
        """A new array of this one's kind and place: as the caller is to see it, and with its axes in `order`."""
        if order:
            shape = tuple(shape[axis] for axis in order)
        result, address = self.library.new(self.array, dtype, shape)
        out = Array(address, dtype, shape, dense_strides(shape, dtype), self.array.gpu, result)
        return self.library.transposed(result, _inverse(order)) if order else result, out

    def elementwise_result(self, dtype: DType | None = None) -> tuple[Any, Array]:
        """A result for each value."""
        return self.result(dtype or self.array.dtype, self.shape, self.order)


class OperatorCall:
    """A calculator whose work on a GPU follows that of the arguments' libraries, and comes before their later work."""

    def __init__(self, device: Choice | None, threads: int | None, *arguments: Argument | float) -> None:
        self.loans: set[tuple[Library, int]] = {
            (x.library, x.array.gpu) for x in arguments if isinstance(x, Argument) and x.array.gpu is not None
        }
        gpu, *others = {gpu for _, gpu in self.loans} or [None]
        if others:
            raise ValueError("the arguments lie on different GPUs")
        self.calculator = calculator_for(devices.select(device or "auto", gpu, threads), thread_count(threads))

    def __enter__(self) -> Calculator:
        for library, gpu in self.loans:
            library.lend(gpu)
        return self.calculator.__enter__()

    def __exit__(self, *error: object) -> None:
        try:
            self.calculator.__exit__(*error)
        finally:
            for library, gpu in self.loans:
                library.take_back(gpu)


def real(name: str, value: Any) -> float:
    """A number, which may be held in an array of one value."""
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        return float(value.item() if hasattr(value, "item") else value)
    except OverflowError:
        raise ValueError(f"{name} is too large") from None
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be one real number, not {type(value).__name__}") from None


def upstream(dout: Any, *shapes: tuple[int, ...]) -> Argument | float:
    """The gradient of a result that has one of the shapes. A single number stands for all of its values."""
    if isinstance(dout, int | float):
        return real("dout", dout)
    argument = Argument("dout", dout)
    if argument.array.dtype.is_complex:
        raise TypeError(f"dout must be real, not {argument.array.dtype.name}")
    if argument.shape not in shapes and argument.array.count != 1:
        wanted = f" or have the shape {shapes[0]}" if shapes and shapes[0] else ""
        raise ValueError(f"dout must be one number{wanted}, but has the shape {argument.shape}")
    return argument


def values_of(dout: Argument | float) -> Array | float:
    return dout.array if isinstance(dout, Argument) else dout


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
