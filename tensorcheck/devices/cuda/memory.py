"""Queuing work on a stream, with the GPU memory that it needs."""

import ctypes
import struct
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, Self

from tensorcheck.devices.cuda import loader
from tensorcheck.devices.cuda.geometry import BLOCK_THREADS
from tensorcheck.devices.runtime.buffers import address_of, view, zeros
from tensorcheck.devices.runtime.cache import Kernel
from tensorcheck.interop import driver
from tensorcheck.storage.arrays import Array

END, BUFFER_POINTER, BUFFER_SIZE = 0, 1, 2  # CU_LAUNCH_PARAM_*
SMALL_COPY_BYTES = 64 << 10  # CUDA promises that a copy of so little to a GPU does not make the host wait


class Queue:
    """Work on one stream. What it allocated is freed, in stream order, at the end of the `with` block."""

    def __init__(self, gpu: driver.Gpu, stream: int = driver.DEFAULT_STREAM) -> None:
        self.gpu, self.stream = gpu, stream
        self._allocations: list[int] = []

    def __enter__(self) -> Self:
        self.gpu.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            while self._allocations:
                driver.call("cuMemFreeAsync", self._allocations.pop(), self.stream)
        finally:
            self.gpu.__exit__()

    def allocate(self, size: int) -> int:
        self._allocations.append(driver.get("cuMemAllocFromPoolAsync", max(size, 1), self.gpu.pool, self.stream))
        return self._allocations[-1]

    def upload(self, host: int, size: int) -> int:
        """Copies to the GPU. Pinned memory must not change until the stream gets there; other memory may at once."""
        address = self.allocate(size)
        driver.call("cuMemcpyHtoDAsync_v2", address, host, size, self.stream)
        return address

    def upload_table(self, table: "array[Any]") -> int:
        """Copies a table to the GPU, in parts so small that the host does not wait for the stream."""
        host, size = address_of(table), len(table) * table.itemsize
        address = self.allocate(size)
        for at in range(0, size, SMALL_COPY_BYTES):
            driver.call("cuMemcpyHtoDAsync_v2", address + at, host + at, min(size - at, SMALL_COPY_BYTES), self.stream)
        return address

    def download(self, address: int, typecode: str, count: int) -> "array[Any]":
        values = zeros(typecode, count)
        self.download_into(address_of(values), address, count * values.itemsize)
        return values

    def download_into(self, host: int, address: int, size: int) -> None:
        """Copies to the host, and waits for the stream."""
        if size:
            if self.stream != driver.DEFAULT_STREAM:
                self.wait()  # a copy to memory that is not pinned would hold up the other streams while it waits
            driver.call("cuMemcpyDtoHAsync_v2", host, address, size, self.stream)
            self.wait()

    def wait(self) -> None:
        driver.call("cuStreamSynchronize", self.stream)

    def launch(self, kernel: Kernel, threads: int, *arguments: float) -> None:
        """Runs at least `threads` threads. The types of the arguments, int or float, are part of its identity."""
        self.launcher(kernel, tuple(map(type, arguments)))(threads, *arguments)

    def launcher(self, kernel: Kernel, parameters: tuple[type, ...]) -> Callable[..., None]:
        """Gives `launch` for one kernel, which takes half the time if it is used again."""
        (function, packer, size), stream = _prepared(self.gpu, kernel, parameters), self.stream
        packed = zeros("q", len(parameters))
        extra = array("Q", (BUFFER_POINTER, address_of(packed), BUFFER_SIZE, address_of(size), END))

        def launch(threads: int, *arguments: float) -> None:
            packer.pack_into(packed, 0, *arguments)
            blocks = -(-threads // BLOCK_THREADS) or 1
            driver.call("cuLaunchKernel", function, blocks, 1, 1, BLOCK_THREADS, 1, 1, 0, stream, 0, address_of(extra))

        return launch


@cache
def _prepared(gpu: driver.Gpu, kernel: Kernel, parameters: tuple[type, ...]) -> tuple[int, struct.Struct, "array[int]"]:
    """Gives a kernel's handle, the packer of its arguments, and their size."""
    packer = struct.Struct("".join("d" if kind is float else "q" for kind in parameters))
    return loader.function(gpu, kernel, parameters), packer, array("Q", [packer.size])


class Flag:
    """A word on the GPU, by which warps tell each other to stop, and one on the host, which is read without a copy.

    Setting a flag writes the number of its present use, so it never needs to be cleared.
    """

    _idle: ClassVar[dict[driver.Gpu, list["Flag"]]] = defaultdict(list)

    def __init__(self, gpu: driver.Gpu) -> None:
        self.gpu, self.use = gpu, 0
        self.on_gpu, self.on_host = driver.get("cuMemAlloc_v2", 8), driver.get("cuMemAllocHost_v2", 8)
        self.word = ctypes.c_int64.from_address(self.on_host)
        self.word.value = 0
        driver.call("cuMemsetD8_v2", self.on_gpu, 0, 8)

    @classmethod
    def take(cls, gpu: driver.Gpu) -> "Flag":
        try:
            flag = cls._idle[gpu].pop()
        except IndexError:
            flag = cls(gpu)
        flag.use += 1
        return flag

    def arguments(self) -> tuple[int, int, int]:
        return self.on_gpu, self.on_host, self.use

    def release(self) -> bool:
        """Gives it back for another use, and says whether it was set."""
        was_set = self.word.value == self.use
        self._idle[self.gpu].append(self)
        return was_set


class Delivery:
    """Bytes on their way to pinned memory, and the event that marks their arrival.

    Pinning is slow, so both are used again once it is dropped, on the same stream, so that the later copy wins.
    """

    _idle: ClassVar[dict[tuple[driver.Gpu, int, int], list[tuple[int, int]]]] = defaultdict(list)

    def __init__(self, queue: Queue, address: int, size: int) -> None:
        self.gpu, self.size = queue.gpu, size
        room = 1 << size.bit_length()
        idle = self._idle[queue.gpu, queue.stream, room]
        try:
            self.pinned, self.event = idle.pop()
        except IndexError:
            self.pinned = driver.get("cuMemAllocHost_v2", room)
            self.event = driver.get("cuEventCreate", driver.EVENT_DISABLE_TIMING)
        weakref.finalize(self, idle.append, (self.pinned, self.event))
        driver.call("cuMemcpyDtoHAsync_v2", self.pinned, address, size, queue.stream)
        driver.call("cuEventRecord", self.event, queue.stream)

    def data(self) -> bytes:
        with self.gpu:
            driver.call("cuEventSynchronize", self.event)
        return bytes(view(self.pinned, self.size))


def download(source: Array) -> Array:
    """A copy on the host, with the same strides."""
    assert source.gpu is not None
    before, size = source.span
    with Queue(driver.gpu(source.gpu)) as queue:
        copy = queue.download(source.address - before, "B", size)
    return Array(address_of(copy) + before, source.dtype, source.shape, source.strides, None, copy)


def upload_into(target: Array, source: Array) -> None:
    """Copies a dense array on the host into one on a GPU."""
    assert target.gpu is not None
    with Queue(driver.gpu(target.gpu)) as queue:
        size = source.dtype.size(source.count)
        driver.call("cuMemcpyHtoDAsync_v2", target.address, source.address, size, queue.stream)
