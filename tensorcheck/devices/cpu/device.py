"""Runs tasks on the CPU."""

import ctypes
import threading
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from tensorcheck import system
from tensorcheck.devices.base import MAX_ROW, READ_BYTES, Device, KernelSpec, OnRead, Origin, Partials, Task
from tensorcheck.devices.cpu.loader import address_of_kernel, call, prepare
from tensorcheck.devices.cpu.threads import SCRATCH_BYTES, scratch
from tensorcheck.devices.cpu.workspace import CpuWorkspace, decoding_kernel
from tensorcheck.devices.runtime.buffers import address_of, blank, table, view, zeros
from tensorcheck.devices.runtime.cache import Kernel, TypedKernel
from tensorcheck.devices.workspace import Coded
from tensorcheck.dtypes import MAX_VALUE_BYTES, DType
from tensorcheck.formulas.statistics import MAX_BLOCK_BYTES
from tensorcheck.statistics import SUMMARY_BYTES
from tensorcheck.storage.arrays import Array, Memory
from tensorcheck.storage.files import LocalFile, read_error

TASK_BYTES = 16 << 20
BLOCK_BYTES = MAX_BLOCK_BYTES // 2  # which stays in the L1 cache between its passes
READ_ROOM = max(2 * READ_BYTES, MAX_VALUE_BYTES * MAX_ROW)  # for a read and its unpacked values, or for the longest row
GATHER_BYTES = SCRATCH_BYTES - READ_ROOM
IN_MEMORY = -1  # in place of a file descriptor
ON_READ_TYPE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)
STEP_PARAMETERS: tuple[type, ...] = (int,) * 4
SCAN_EFFORT, SUMMARY_EFFORT, STEP_EFFORT = 1.0, 2.3, 0.3  # seconds; the last for any other step


class Steps(NamedTuple):
    """The addresses of the functions that the scan kernel calls, or 0 for those that it does without."""

    read: int
    summarise: int
    row_norms: int = 0
    unpack: int = 0
    decode: int = 0  # makes the values a block at a time, from the inputs at the segment's offset
    crc: int = 0  # each read passes through these two while it is still in the cache
    on_read: int = 0


class Scan(NamedTuple):
    """The record whose address the scan kernel takes. All but the descriptor, the count and the bits are addresses."""

    descriptor: int
    buffer: int
    segments: int
    segment_count: int
    steps: int
    bits: int
    summaries: int
    row_norms: int
    crcs: int


class Cpu(Device):
    name, tasks_at_once = "cpu", 4

    def task_bytes(self, array: Array | None = None) -> int:
        return GATHER_BYTES if array and not array.is_dense else TASK_BYTES

    def prepare(self, specs: Iterable[KernelSpec], threads: int) -> None:
        prepare({key: effort for spec in specs for key, effort in efforts(spec).items()}, threads)

    def gives_crcs(self) -> bool:
        return bool(_crc_function())

    def shows_reads(self) -> bool:
        """The kernel cannot pass on an exception from its callback. Ctrl-C raises one, but only on the main thread."""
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
        descriptor = system.handle_of(source.descriptor) if isinstance(source, LocalFile) else IN_MEMORY
        crc_function, crcs = _crc_function() if task.wants_crcs else 0, zeros("q", len(segments))
        callback = _ReadCallback(task.on_read, view(buffer, READ_ROOM)) if task.on_read else None
        on_read = ON_READ_TYPE(callback) if callback else None
        spec = KernelSpec(task.dtype, source.decoder if isinstance(source, Coded) else None, bool(row_norms))
        addresses = {step: address_of_kernel(kernel, STEP_PARAMETERS) for step, kernel in step_kernels(spec).items()}
        steps = table([Steps(_read_function(), **addresses, crc=crc_function, on_read=_address(on_read))])
        scan = Scan(
            descriptor=descriptor,
            buffer=buffer,
            segments=address_of(rows),
            segment_count=len(segments),
            steps=address_of(steps),
            bits=task.dtype.bits,
            summaries=address_of(summaries),
            row_norms=address_of(row_norms),
            crcs=address_of(crcs),
        )
        record = table([scan])
        status = call(scan_kernel(task.dtype), address_of(record))
        if callback and callback.error:
            raise callback.error
        if status and isinstance(source, LocalFile):
            raise read_error(system.last_read_error() if status < 0 else None, source.path)
        return Partials(task, summaries, row_norms, crcs)


class _ReadCallback:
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


@cache
def scan_kernel(dtype: DType) -> Kernel:
    """Names the kernel that calls the `Steps`. They compile apart, so a job builds only those that it needs."""
    return Kernel("cpu.kernels.scan:kernel", (dtype.widened,))


@cache
def step_kernels(spec: KernelSpec) -> dict[str, Kernel]:
    """Names the kernels that a scan calls, by their fields in `Steps`."""
    kernels = {"summarise": Kernel("cpu.kernels.blocks:summary", (spec.dtype,))}
    if spec.has_rows:
        kernels["row_norms"] = Kernel("cpu.kernels.blocks:row_norms", (spec.dtype,))
    if spec.dtype.is_sub_byte:
        kernels["unpack"] = Kernel("cpu.kernels.blocks:unpack", (spec.dtype,))
    if spec.decoder:
        kernels["decode"] = decoding_kernel(spec.decoder)
    return kernels


@cache
def efforts(spec: KernelSpec) -> dict[TypedKernel, float]:
    """Gives all of the kernels, with the rough time that each takes to compile."""
    kernels = step_kernels(spec)
    steps = {(kernel, STEP_PARAMETERS): STEP_EFFORT for kernel in kernels.values()}
    steps[kernels["summarise"], STEP_PARAMETERS] = SUMMARY_EFFORT
    return {(scan_kernel(spec.dtype), (int,)): SCAN_EFFORT, **steps}


def _address(function: Any) -> int:
    """The address of a callback, or 0. `ctypes.cast` would make a cycle, which keeps it until the next collection."""
    return (ctypes.c_void_p.from_buffer(function).value or 0) if function else 0


@cache
def _read_function() -> int:
    return system.c_function_address("ReadFile" if system.READS_ARE_OVERLAPPED else "pread")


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
            (_, last), *above = source.axes
            name = "gather_turned" if above and abs(above[0][1]) < abs(last) else "gather"
            kernel = Kernel(f"cpu.kernels.operators:{name}", (width,))
            call(kernel, address, source.address, address_of(axes), len(source.axes), offset // width, size // width)


def densely(array: Array) -> Array:
    """A flat copy of a host array."""
    copy = blank(array.dtype, array.count)
    fill(copy.address, array, 0, array.dtype.size(array.count))
    return copy
