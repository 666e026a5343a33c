"""Runs tasks on a GPU.

Each worker thread reads into a pinned buffer of its own, and copies and computes on a stream of its own. So while one
reads, another's bytes cross the bus and a third's kernel runs.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import accumulate, repeat
from typing import NamedTuple

from tensorcheck.devices.base import MAX_SEGMENTS, Device, Origin, Partials, Task
from tensorcheck.devices.cuda import loader
from tensorcheck.devices.cuda.geometry import MERGE_FAN_IN, RUN_BYTES, WARP, warp_values
from tensorcheck.devices.cuda.memory import Queue
from tensorcheck.devices.cuda.workspace import CudaWorkspace, decode
from tensorcheck.devices.runtime.buffers import table, thread_buffer, view
from tensorcheck.devices.runtime.cache import Kernel
from tensorcheck.devices.workspace import VECTOR_BYTES, Coded, groups
from tensorcheck.dtypes import DType
from tensorcheck.interop import driver
from tensorcheck.statistics import SUMMARY_BYTES
from tensorcheck.storage.arrays import Array, Memory
from tensorcheck.storage.files import LocalFile

STAGING_BYTES = 16 << 20
PINNED_BYTES = STAGING_BYTES + MAX_SEGMENTS * VECTOR_BYTES  # with room to align each segment
IN_PLACE_BYTES = 8 << 30  # whose summaries take 40 MB
MIN_WORKERS, MAX_WORKERS = 2, 8  # enough to overlap; more only slow each other down
NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING

_thread = threading.local()


class Stage(NamedTuple):
    pinned: int
    stream: int


class Cuda(Device):
    """One GPU. It is opened on first use, since the machine that plans a cluster's work may have none."""

    name, tiles_at_once = "cuda", 4

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._idle_stages: list[Stage] = []

    def __reduce__(self) -> tuple[object, ...]:
        return open_cuda, (self.ordinal,)

    @cached_property
    def gpu(self) -> driver.Gpu:
        return driver.gpu(self.ordinal)

    def task_bytes(self, array: Array | None = None) -> int:
        return IN_PLACE_BYTES if array and array.gpu is not None and array.is_dense else STAGING_BYTES

    @contextmanager
    def room_for_files(self, size: int) -> Iterator[int]:
        """Gives a pinned buffer if one is large enough. Meanwhile this thread's workspaces use their own stream."""
        with self._stage() as stage:
            _thread.stream = stage.stream
            try:
                yield stage.pinned if size <= STAGING_BYTES else thread_buffer(size)
            finally:
                del _thread.stream

    def workers(self, threads: int) -> int:
        return min(max(threads, MIN_WORKERS), MAX_WORKERS) if threads else 0

    def gives_crcs(self) -> bool:
        return True

    def shows_reads(self) -> bool:
        return True

    def adopt(self, array: Array) -> Array:
        return array

    def workspace(self, threads: int) -> CudaWorkspace:
        return CudaWorkspace(self.gpu, getattr(_thread, "stream", driver.DEFAULT_STREAM))

    def summarise(self, task: Task) -> Partials:
        with self._delivered(task) as (queue, addresses, crcs):
            lengths, firsts = [s.length for s in task.segments], [s.first for s in task.segments]
            summaries = summarise_runs(queue, task.dtype, addresses, lengths, firsts)
            row_count = sum(segment.rows for segment in task.segments)
            row_norms = _row_norms(queue, task, addresses, row_count) if row_count else 0
            return Partials(
                task,
                queue.download(summaries, "B", len(task.segments) * SUMMARY_BYTES),
                queue.download(row_norms, "d", row_count),
                crcs,
            )

    @contextmanager
    def _delivered(self, task: Task) -> Iterator[tuple[Queue, list[int], list[int]]]:
        """Gives a queue, the address on the GPU at which each segment lies for the work on that queue, and its CRC."""
        source, segments, crcs = task.source, task.segments, [0] * len(task.segments)
        if isinstance(source, Coded):
            with self._stage() as stage, Queue(self.gpu, stage.stream) as queue:
                yield queue, [decode(queue, source)], crcs
            return
        if _on_gpu(source):
            with Queue(self.gpu) as queue:
                addresses = [segment.offset for segment in segments]
                if isinstance(source, Array):
                    addresses = [_on_gpu_densely(queue, source, s.offset, task.dtype.size(s.length)) for s in segments]
                yield queue, addresses, crcs
            return
        from tensorcheck.devices.cpu.device import fill

        places = _places_on_stage(task)
        with self._stage() as stage, Queue(self.gpu, stage.stream) as queue:
            for segment, (start, size) in zip(segments, places, strict=True):
                fill(stage.pinned + start, source, segment.offset, size)
            last_start, last_size = places[-1]
            address = queue.upload(stage.pinned, last_start + last_size)
            if task.wants_crcs:  # while the bytes cross the bus
                from zlib_ng.zlib_ng import crc32

                crcs = [crc32(view(stage.pinned + start, size)) for start, size in places]
            if task.on_read:
                for segment, (start, size) in zip(segments, places, strict=True):
                    task.on_read(segment.offset, view(stage.pinned + start, size))
            yield queue, [address + start for start, _ in places], crcs

    @contextmanager
    def _stage(self) -> Iterator[Stage]:
        """Lends a pinned buffer and a stream. Pinning is slow, so they are kept for the life of the process."""
        try:
            stage = self._idle_stages.pop()
        except IndexError:
            with self.gpu:
                stage = Stage(driver.get("cuMemAllocHost_v2", PINNED_BYTES), driver.get("cuStreamCreate", NON_BLOCKING))
        try:
            yield stage
        finally:
            self._idle_stages.append(stage)


@cache
def open_cuda(ordinal: int) -> Cuda:
    driver.gpu(ordinal)  # raises if there is no such GPU
    loader.require_compiler()
    return Cuda(ordinal)


def fetch(address: int, source: Memory | Array, offset: int, size: int) -> None:
    """Copies bytes of a GPU's memory to `address` on the host."""
    with Queue(driver.gpu(source.gpu or 0)) as queue:
        queue.download_into(address, _on_gpu_densely(queue, source, offset, size), size)


def _places_on_stage(task: Task) -> list[tuple[int, int]]:
    """Gives each segment's start and size in bytes.

    A warp groups its sums by the alignment of their addresses. So each segment starts at a whole vector, or its last
    bits would depend on which tensors share its task.
    """
    sizes = [task.dtype.size(segment.length) for segment in task.segments]
    *starts, end = accumulate((groups(size, VECTOR_BYTES) * VECTOR_BYTES for size in sizes), initial=0)
    assert end <= PINNED_BYTES, "the task is larger than `task_bytes` and `MAX_SEGMENTS` allow"
    return list(zip(starts, sizes, strict=True))


def _on_gpu(source: Origin) -> bool:
    return not isinstance(source, LocalFile) and source.gpu is not None


def _on_gpu_densely(queue: Queue, source: Origin, offset: int, size: int) -> int:
    if not isinstance(source, Array):
        return offset
    buffer, width, axes = queue.allocate(size), source.dtype.size(1), source.axes
    arguments = buffer, source.address, queue.upload_table(table(axes)), len(axes), offset // width, size // width
    queue.launch(Kernel("cuda.kernels.copies:gather", (width,)), size // width, *arguments)
    return buffer


def summarise_runs(
    queue: Queue, dtype: DType, addresses: list[int], lengths: list[int], firsts: list[int] | None = None
) -> int:
    """Gives the address of a summary for each run: of values that begin at `firsts`, or else of summaries.

    Warps summarise the values, and then merge the summaries level by level until each run has one.
    """
    levels = [list(map(groups, lengths, repeat(warp_values(dtype) if firsts else MERGE_FAN_IN)))]  # each run's warps
    while max(levels[-1]) > 1:
        levels.append([groups(warps, MERGE_FAN_IN) for warps in levels[-1]])
    # One allocation and one upload serve all levels: each costs as much time as the GPU needs for 30 MB.
    free = queue.allocate(sum(map(sum, levels)) * SUMMARY_BYTES)
    runs: list[tuple[int, ...]] = []  # with the fields of a `Run`
    outputs = []
    for warps in levels:
        *first_warps, total = accumulate(warps, initial=0)
        runs += zip(addresses, firsts or repeat(0), lengths, first_warps, strict=False)
        outputs.append((total, free))
        addresses, lengths = [free + warp * SUMMARY_BYTES for warp in first_warps], warps
        free += total * SUMMARY_BYTES
    rows, level_bytes = queue.upload_table(table(runs)), RUN_BYTES * len(addresses)
    for level, (total, summaries) in enumerate(outputs):
        name = "summarise_values" if firsts and not level else "merge_summaries"
        arguments = rows + level * level_bytes, len(addresses), total, summaries
        queue.launch(Kernel(f"cuda.kernels.scan:{name}", (dtype,)), total * WARP, *arguments)
    return summaries


def _row_norms(queue: Queue, task: Task, addresses: list[int], row_count: int) -> int:
    kernel = Kernel("cuda.kernels.scan:row_norms", (task.dtype,))
    norms = free = queue.allocate(8 * row_count)
    for segment, address in zip(task.segments, addresses, strict=True):
        if segment.rows:
            queue.launch(kernel, segment.rows * WARP, address, segment.rows, segment.row, free)
            free += 8 * segment.rows
    return norms
