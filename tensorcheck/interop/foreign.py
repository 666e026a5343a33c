"""Any other library, through DLPack or the CUDA array interface."""

import weakref
from dataclasses import replace
from typing import Any

import numpy as np

from tensorcheck.dtypes import DType
from tensorcheck.interop import dlpack, driver
from tensorcheck.interop.library import Library, aligned, from_numpy_dtype
from tensorcheck.storage.arrays import Array, dense_strides

ALIGNMENT = 256  # that DLPack asks for


class DLPackArray:
    """A result for a library that tensorcheck does not know. Pass it to that library's `from_dlpack`."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    def __repr__(self) -> str:
        place = "cpu" if self._array.gpu is None else f"cuda:{self._array.gpu}"
        return f"<DLPackArray {self._array.dtype.name} {list(self.shape)} on {place}>"

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.place_of(self._array)

    def __dlpack__(self, *, stream: object = None, dl_device: object = None, copy: object = None, **_: object) -> Any:
        """The values are in place, so no stream need wait."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a result is shared where it lies; copy it afterwards")
        return dlpack.lend(self._array)


class Foreign(Library):
    def view(self, x: Any) -> Array:
        if hasattr(x, "__dlpack__"):
            return aligned(dlpack.borrow(x))
        if interface := getattr(x, "__cuda_array_interface__", None):
            return aligned(_from_cuda_interface(interface, x))
        raise TypeError(f"expected an array (NumPy, DLPack or CUDA array interface), not {type(x).__name__}")

    def new(self, like: Array, dtype: DType, shape: tuple[int, ...]) -> tuple[Any, int]:
        array = Array(0, dtype, shape, dense_strides(shape, dtype), like.gpu, None)
        size = dtype.size(array.count) + ALIGNMENT
        memory: Any = np.empty(size, np.uint8) if like.gpu is None else _GpuMemory(driver.gpu(like.gpu), size)
        start = memory.ctypes.data if like.gpu is None else memory.address
        array = replace(array, address=start + -start % ALIGNMENT, owner=memory)
        return DLPackArray(array), array.address

    def transposed(self, result: Any, axes: list[int]) -> Any:
        return DLPackArray(result._array.permuted(axes))

    def take_back(self, gpu: int) -> None:
        """Its stream is unknown, so the host waits."""
        with driver.gpu(gpu):
            driver.call("cuStreamSynchronize", driver.DEFAULT_STREAM)


class _GpuMemory:
    def __init__(self, gpu: driver.Gpu, size: int) -> None:
        with gpu:
            self.address = driver.get("cuMemAlloc_v2", size)
        weakref.finalize(self, _free, gpu, self.address).atexit = False


def _free(gpu: driver.Gpu, address: int) -> None:
    with gpu:
        driver.call("cuMemFree_v2", address)


def _from_cuda_interface(interface: dict[str, Any], owner: object) -> Array:
    dtype, shape = from_numpy_dtype(np.dtype(interface["typestr"])), tuple(interface["shape"])
    address, strides = interface["data"][0], tuple(interface.get("strides") or dense_strides(shape, dtype))
    gpu = driver.gpu_holding(address)
    with gpu:
        driver.order_streams(first=interface.get("stream") or driver.DEFAULT_STREAM, then=driver.DEFAULT_STREAM)
    return Array(address, dtype, shape, strides, gpu.ordinal, owner)
