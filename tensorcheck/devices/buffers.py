"""Host memory that kernels are given by address."""

import ctypes
from array import array
from collections.abc import Iterable
from itertools import chain
from typing import Any


def address_of(buffer: "array[Any]") -> int:
    return buffer.buffer_info()[0]


def zeros(typecode: str, count: int) -> "array[Any]":
    return array(typecode, [0]) * count


def table(rows: Iterable[Iterable[int]]) -> "array[int]":
    """Records of 64-bit integers, as kernels load them."""
    return array("q", chain.from_iterable(rows))


def view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")
