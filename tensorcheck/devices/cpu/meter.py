"""Summarises a running model's arrays on the threads that made them."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

from tensorcheck.devices.base import KernelSpec
from tensorcheck.devices.cpu.device import BLOCK_BYTES, STEP_PARAMETERS, TASK_BYTES, step_kernels
from tensorcheck.devices.cpu.loader import address_of_kernel, call
from tensorcheck.devices.cpu.threads import share
from tensorcheck.devices.meters import Floats, Meter, Summaries
from tensorcheck.devices.runtime.buffers import address_of, table, zeros
from tensorcheck.devices.runtime.cache import Kernel
from tensorcheck.devices.workspace import groups
from tensorcheck.errors import DeviceError
from tensorcheck.statistics import SUMMARY_BYTES

EACH_BLOCK, MERGE = Kernel("cpu.kernels.scan:summarise_blocks", ()), Kernel("cpu.kernels.scan:merge_summaries", ())
PARALLEL_FOR = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 5)
LEAST_BLOCKS = 4  # that are worth a thread which is awake already


class Blocks(NamedTuple):
    """The record from which a kernel summarises an array's blocks, each by itself."""

    summarise: int  # the address of the function for one block
    address: int
    length: int
    width: int
    summaries: int


class CpuMeter(Meter):
    """Borrows a library's threads. They spin between its operations, so threads of our own would find no free core.

    `parallel_for` is the address of its `(first, stop, grain, work, context)`, which calls `work(first, stop, context)`
    on parts of a range. It is 0 if there is none.
    """

    def __init__(self, parallel_for: int, threads: int) -> None:
        self.parallel_for, self.threads = PARALLEL_FOR(parallel_for), threads
        self.each_block = address_of_kernel(EACH_BLOCK, (int, int, int))
        self.arrays: list[Floats] = []
        self.data = bytearray()

    def read(self, array: Floats, address: int) -> None:
        dtype, width = array.dtype, array.dtype.size(1)
        blocks = groups(array.count * width, BLOCK_BYTES)
        summaries = zeros("B", blocks * SUMMARY_BYTES)
        summarise = address_of_kernel(step_kernels(KernelSpec(dtype))["summarise"], STEP_PARAMETERS)
        record = table([Blocks(summarise, address, array.count, width, address_of(summaries))])
        if self.parallel_for:
            grain = max(groups(blocks, self.threads), LEAST_BLOCKS)
            if self.parallel_for(0, blocks, grain, self.each_block, address_of(record)):
                raise DeviceError(f"torch's threads failed to read a tensor of {array.name or 'the model'}")
        else:
            step = TASK_BYTES // BLOCK_BYTES
            share(lambda first, stop: call(EACH_BLOCK, first, stop, address_of(record)), blocks, step, self.threads)
        call(MERGE, address_of(summaries), blocks)
        self.arrays.append(array)
        self.data += summaries[:SUMMARY_BYTES]

    def finish(self) -> Callable[[], list[Summaries]]:
        return lambda: [Summaries(self.arrays, bytes(self.data))]
