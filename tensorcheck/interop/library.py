"""What tensorcheck needs of an array library."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from tensorcheck.dtypes import DTYPES, DType
from tensorcheck.interop import driver
from tensorcheck.storage.arrays import Array

# ml_dtypes gives each F4 or F6 value a byte of its own.
BY_NUMPY_NAME = {row.numpy_name: row if row.bits >= 8 else replace(row, bits=8) for row in DTYPES.values()}


class FlatArrays(NamedTuple):
    """Arrays with a result for each: as the caller is to see it, and like the array as one axis."""

    arrays: list[Array]
    results: list[Any]
    outs: list[Array]


class Places(NamedTuple):
    """Where arrays now lie. If `layouts` equal those of an earlier time, nothing but the addresses has changed."""

    addresses: list[int]
    layouts: object


class Library(ABC):
    @abstractmethod
    def view(self, x: Any) -> Array:
        """Describes x's memory. Raises TypeError, with the reason, if x cannot be read."""

    @abstractmethod
    def new(self, like: Array, dtype: DType, shape: tuple[int, ...]) -> tuple[Any, int]:
        """A dense array that lies where one of `view`'s does, and its address."""

    def flat_arrays(self, xs: list[Any]) -> FlatArrays | None:
        """A quicker `view` and `new` for many dense floats in one place, or None if they are not all such."""
        return None

    def places(self, xs: Sequence[Any]) -> Places | None:
        """Says where many arrays now lie, far more quickly than `view` does, or gives None if it cannot."""
        return None

    def parts(self, x: Any) -> dict[str, Any]:
        """Gives the plain arrays of which x is made, by name. Its values are the part that has none."""
        return {"": x}

    def is_a_piece(self, x: Any) -> bool:
        return False

    def transposed(self, result: Any, axes: list[int]) -> Any:
        return result.transpose(axes)

    def finished(self, result: Any) -> Any:
        """What the caller gets, once the values are in place."""
        return result

    def stream(self, gpu: int) -> int:
        """On which the library now queues its work. With 0, that is the default stream, where tensorcheck's goes."""
        return 0

    def lend(self, gpu: int) -> None:
        """Makes tensorcheck's work wait for the library's."""
        if stream := self.stream(gpu):
            with driver.gpu(gpu):
                driver.order_streams(first=stream, then=driver.DEFAULT_STREAM)

    def take_back(self, gpu: int) -> None:
        """Makes the library's later work, and its reuse of memory, wait for tensorcheck's."""
        if stream := self.stream(gpu):
            with driver.gpu(gpu):
                driver.order_streams(first=driver.DEFAULT_STREAM, then=stream)


@cache
def from_numpy_dtype(dtype: Any) -> DType:
    if dtype.name not in BY_NUMPY_NAME or not dtype.isnative:
        raise TypeError(f"safetensors has no dtype like {dtype}")
    return BY_NUMPY_NAME[dtype.name]


def aligned(array: Array) -> Array:
    if array.gpu is not None and not array.is_aligned:
        raise TypeError("its values are not aligned, which a GPU requires")
    return array
