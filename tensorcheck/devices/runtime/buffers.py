"""Host memory that kernels are given by address."""

import ctypes
import threading
from array import array
from collections.abc import Iterable
from itertools import chain
from typing import Any

from tensorcheck import system
from tensorcheck.dtypes import DType
from tensorcheck.storage.arrays import Array

_thread = threading.local()


def address_of(buffer: "array[Any]") -> int:
    return buffer.buffer_info()[0]


def zeros(typecode: str, count: int) -> "array[Any]":
    return array(typecode, [0]) * count


def blank(dtype: DType, count: int) -> Array:
    memory = zeros("B", dtype.size(count))
    return Array(address_of(memory), dtype, (count,), (dtype.size(1),), None, memory)


def as_array(values: "array[Any]", dtype: DType) -> Array:
    return Array(address_of(values), dtype, (len(values),), (values.itemsize,), None, values)


def thread_buffer(size: int, purpose: str = "values") -> int:
    """The address of memory that only this thread uses. Only the pages that are touched are ever allocated."""
    buffers, key = vars(_thread), f"{size} {purpose}"
    if key not in buffers:
        buffers[key] = ctypes.c_char.from_buffer(system.private_memory(size))
    return ctypes.addressof(buffers[key])


def table(rows: Iterable[Iterable[int]]) -> "array[int]":
    """Records of 64-bit integers, as kernels load them."""
    return array("q", chain.from_iterable(rows))


def view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")
