"""Host memory that kernels are given by address."""

import ctypes
from array import array
from collections.abc import Iterable
from itertools import chain
from typing import Any

from tensorcheck.dtypes import DType
from tensorcheck.sources import Array


def address_of(buffer: "array[Any]") -> int:
    return buffer.buffer_info()[0]


def zeros(typecode: str, count: int) -> "array[Any]":
    return array(typecode, [0]) * count


def blank(dtype: DType, count: int) -> Array:
    memory = zeros("B", dtype.size(count))
    return Array(address_of(memory), dtype, (count,), (dtype.size(1),), None, memory)


def table(rows: Iterable[Iterable[int]]) -> "array[int]":
    """Records of 64-bit integers, as kernels load them."""
    return array("q", chain.from_iterable(rows))


def view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")
