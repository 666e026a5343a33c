"""Cuts tensors into tasks, feeds them to a device, and merges the partial results in order.

Where a tensor is cut depends on its shape and dtype alone, so results do not depend on the number of threads.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import chain, groupby
from typing import TypeVar

from tensorcheck.devices.base import MAX_ROW, Device, Partial, Segment, Task
from tensorcheck.formulas import statistics
from tensorcheck.formulas.statistics import MAX_BLOCK_BYTES, Summary
from tensorcheck.records import Measurement, Tensor, TensorReport
from tensorcheck.storage import Array, Source

MAX_SEGMENTS = 1024  # in a task
MAX_ROWS = 1 << 21  # in a tensor whose row norms are kept

Job = TypeVar("Job")
Result = TypeVar("Result")


def measure(
    source: Source,
    tensors: Iterable[Tensor],
    device: Device,
    threads: int,
    want_rows: Callable[[Tensor], bool] = lambda tensor: False,
    advance: Callable[[int], None] = lambda size: None,
) -> Iterator[Measurement]:
    """Reads each value once. Measurements come in the order of reading, and `advance` is told of the bytes read."""
    in_turn = ordered(tensors)
    tasks = plan(source, in_turn, device.task_bytes(source), want_rows)
    with closing(in_order(device.summarise, tasks, device.workers(source, threads))) as results:
        yield from merge(in_turn, chain.from_iterable(results), advance)


def ordered(tensors: Iterable[Tensor]) -> list[Tensor]:
    """As they are best read, since a task holds one dtype."""
    return sorted(tensors, key=lambda tensor: (tensor.dtype.name, tensor.offset))


def merge(
    tensors: Iterable[Tensor], partials: Iterator[Partial], advance: Callable[[int], None] = lambda size: None
) -> Iterator[Measurement]:
    """`partials` are the results of the tensors' `plan`."""
    for tensor in tensors:
        summary, row_norms = next(partials)
        advance(tensor.dtype.size(summary.runs.length))
        while summary.runs.length < tensor.count:
            more = next(partials)
            summary = statistics.merge(summary, more.summary)
            row_norms += more.row_norms
            advance(tensor.dtype.size(more.summary.runs.length))
        yield _measurement(tensor, summary, row_norms)


def in_order(
    work: Callable[[Job], Result],
    jobs: Iterable[Job],
    workers: int,
    is_light: Callable[[Job], bool] = lambda job: False,
) -> Generator[Result, None, None]:
    """Like `map`, on threads that stay a bounded number of jobs ahead. The caller does the light jobs itself."""
    if not workers:
        yield from map(work, jobs)
        return
    pool, waits = ThreadPoolExecutor(workers, "tensorcheck"), True
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            if is_light(job):
                pending.append(Future())
                pending[-1].set_result(work(job))
            else:
                pending.append(pool.submit(work, job))
            while pending and (len(pending) > 4 * workers or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except KeyboardInterrupt:
        waits = False  # for a compile or a slow disk
        raise
    finally:
        pool.shutdown(wait=waits, cancel_futures=True)


def plan(
    source: Source, tensors: Sequence[Tensor], task_bytes: int, want_rows: Callable[[Tensor], bool]
) -> Iterator[Task]:
    most = 1 if isinstance(source, Array) else MAX_SEGMENTS  # a strided array is gathered into one buffer
    for dtype, group in groupby(tensors, lambda tensor: tensor.dtype):
        capacity = task_bytes * 8 // dtype.bits // 4 * 4  # any 4 values fill whole bytes
        segments: list[Segment] = []
        names: list[str] = []
        room = capacity
        for tensor in group:
            count, row = tensor.count, _row_length(tensor) if want_rows(tensor) else 0
            step = capacity - capacity % row if row else capacity
            for first in range(0, count or 1, step):
                length = min(step, count - first)
                if length > room or len(segments) == most:
                    yield Task(source, dtype, segments, names)
                    segments, names, room = [], [], capacity
                segments.append(Segment(tensor.offset + dtype.size(first), first, length, row))
                names.append(tensor.name)
                room -= length
        yield Task(source, dtype, segments, names)


def _row_length(tensor: Tensor) -> int:
    """The values in a slice of the first axis, or 0 if the tensor is past the limits on row norms."""
    rows = tensor.shape[0] if tensor.shape else 0
    row = tensor.count // rows if 0 < rows <= MAX_ROWS else 0
    return row if row <= MAX_ROW and row * tensor.dtype.bits % 8 == 0 else 0


def _measurement(tensor: Tensor, summary: Summary, row_norms: Sequence[float]) -> Measurement:
    census, moments, runs = summary
    low = high = mean = std = None
    l1 = l2 = 0.0
    if moments.finite:
        low, high = census.low + 0, census.high + 0  # -0.0 becomes 0.0: which zero a device meets first is chance
        mean, std, l1, l2 = statistics.finish_moments(moments)
    report = TensorReport(
        name=tensor.name,
        dtype=tensor.dtype.name,
        shape=tensor.shape,
        count=runs.length,
        nan=census.nan,
        posinf=census.posinf,
        neginf=census.neginf,
        zeros=census.zeros,
        min=low,
        max=high,
        mean=mean,
        std=std,
        l1=l1,
        l2=l2,
    )
    is_exact = tensor.dtype.size(runs.longest) >= MAX_BLOCK_BYTES
    return Measurement(
        tensor,
        report,
        census.first_nan if census.nan else None,
        census.first_posinf if census.posinf else None,
        census.first_neginf if census.neginf else None,
        runs.leading,
        runs.trailing,
        range(runs.start, runs.start + runs.longest) if is_exact else range(0),
        row_norms,
    )
