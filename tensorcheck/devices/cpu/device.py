"""Runs tasks on the CPU."""

import ctypes
import threading
from collections.abc import Iterable
from functools import cache
from typing import Any

from tensorcheck import system
from tensorcheck.devices.base import (
    MAX_ROW,
    READ_BYTES,
    SUMMARY_BYTES,
    Device,
    KernelSpec,
    OnRead,
    Origin,
    Partials,
    Task,
)
from tensorcheck.devices.cpu.loader import address_of_kernel, call, prepare
from tensorcheck.devices.cpu.steps import STEP_PARAMETERS, Steps, efforts, scan_kernel, step_kernels
from tensorcheck.devices.cpu.threads import SCRATCH_BYTES, scratch
from tensorcheck.devices.cpu.workspace import CpuWorkspace
from tensorcheck.devices.runtime.buffers import address_of, blank, table, view, zeros
from tensorcheck.devices.runtime.kernel import Kernel
from tensorcheck.devices.workspace import Coded
from tensorcheck.storage.arrays import Array, Memory
from tensorcheck.storage.files import LocalFile, read_error

TASK_BYTES = 16 << 20
READ_ROOM = max(2 * READ_BYTES, 8 * MAX_ROW)  # for a read and its unpacked values, or for the longest row
GATHER_BYTES = SCRATCH_BYTES - READ_ROOM
IN_MEMORY = -1  # in place of a file descriptor
SEE_READ = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)


class Cpu(Device):
    name, tasks_at_once = "cpu", 4

    def task_bytes(self, array: Array | None = None) -> int:
        return GATHER_BYTES if array and not array.is_dense else TASK_BYTES

    def prepare(self, needs: Iterable[KernelSpec], threads: int) -> None:
        prepare({key: effort for need in needs for key, effort in efforts(need).items()}, threads)

    def gives_crcs(self) -> bool:
        return bool(_crc_function())

    def shows_reads(self) -> bool:
        """The main thread would meet Ctrl-C in the call from the kernel, which no exception can leave."""
        return threading.current_thread() is not threading.main_thread()

    def adopt(self, array: Array) -> Array:
        return CpuWorkspace(1).bring(array)

    def workspace(self, threads: int) -> CpuWorkspace:
        return CpuWorkspace(threads)

    def summarise(self, task: Task) -> Partials:
        source, segments, buffer = task.source, task.segments, scratch()
        if isinstance(source, Array):
            (segment,) = segments
            fill(buffer + READ_ROOM, source, segment.offset, task.dtype.size(segment.length))
            segments = [segment._replace(offset=buffer + READ_ROOM)]
        rows, summaries = table(segments), zeros("B", len(segments) * SUMMARY_BYTES)
        row_norms = zeros("d", sum([segment.rows for segment in segments if segment.row]))
        descriptor = source.descriptor if isinstance(source, LocalFile) else IN_MEMORY
        crc_function, crcs = _crc_function() if task.wants_crcs else 0, zeros("q", len(segments))
        callback = _Callback(task.on_read, view(buffer, READ_ROOM)) if task.on_read else None
        see_function = SEE_READ(callback) if callback else None
        need = KernelSpec(task.dtype, source.decoder if isinstance(source, Coded) else None, bool(row_norms))
        addresses = {step: address_of_kernel(kernel, STEP_PARAMETERS) for step, kernel in step_kernels(need).items()}
        steps = table([Steps(system.read_at_address(), **addresses, crc=crc_function, see=_address(see_function))])
        inputs = descriptor, buffer, address_of(rows), len(segments), address_of(steps), task.dtype.bits
        outputs = address_of(summaries), address_of(row_norms), address_of(crcs)
        status = call(scan_kernel(task.dtype), *inputs, *outputs)
        if callback and callback.error:
            raise callback.error
        if status and isinstance(source, LocalFile):
            raise read_error(ctypes.get_errno() if status < 0 else None, source.path)
        return Partials(task, summaries, row_norms, crcs)


class _Callback:
    """What the kernel calls after each read into its buffer. An error stops the kernel, and is kept for its caller."""

    def __init__(self, on_read: OnRead, buffer: memoryview) -> None:
        self.on_read, self.buffer = on_read, buffer
        self.error: Exception | None = None

    def __call__(self, offset: int, size: int) -> int:
        try:
            self.on_read(offset, self.buffer[:size])
        except Exception as error:
            self.error = error
        return self.error is not None


def _address(function: Any) -> int:
    """`ctypes.cast` would make a cycle, which keeps a callback and all that it holds until the next collection."""
    return (ctypes.c_void_p.from_buffer(function).value or 0) if function else 0


@cache
def _crc_function() -> int:
    """Gives the address of zlib-ng's CRC-32 for a kernel to call, or 0 if this build of the library hides it."""
    from zlib_ng import zlib_ng

    return system.c_function_address("zng_crc32_z", zlib_ng.__file__)


def fill(address: int, source: Origin, offset: int, size: int) -> None:
    """Copies bytes of a file or of host memory to `address`."""
    match source:
        case LocalFile():
            source.fill(view(address, size), offset)
        case Memory():
            ctypes.memmove(address, offset, size)
        case Array():
            axes, width = table(source.axes), source.dtype.size(1)
            kernel = Kernel("cpu.kernels.gather:kernel", (width,))
            call(kernel, address, source.address, address_of(axes), len(source.axes), offset // width, size // width)


def densely(array: Array) -> Array:
    """A flat copy of a host array."""
    copy = blank(array.dtype, array.count)
    fill(copy.address, array, 0, array.dtype.size(array.count))
    return copy
