"""Each thread's scratch memory, and the threads that share out an operator's work."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from tensorcheck import system
from tensorcheck.devices.runtime.buffers import thread_buffer

SCRATCH_BYTES = 2 << 20
MAX_THREADS = 1024

Job = TypeVar("Job")
Result = TypeVar("Result")


def scratch() -> int:
    return thread_buffer(SCRATCH_BYTES, "scratch")


def share(work: Callable[[int, int], object], edges: Sequence[int], threads: int) -> bool:
    """Calls `work(first, stop)` on each range between two edges until one returns true, and says whether one did."""
    pending, hit, stopped = iter(range(len(edges) - 1)), False, False

    def drain() -> None:
        nonlocal hit, stopped
        try:
            while not stopped and (i := next(pending, None)) is not None:
                if work(edges[i], edges[i + 1]):
                    hit = True
                    break
        finally:
            stopped = True  # there was a hit, an error or Ctrl-C, or else every range has been taken

    helpers = [_pool().submit(drain) for _ in range(min(threads, len(edges) - 1) - 1)]
    try:
        drain()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return hit


@contextmanager
def in_background(work: Callable[[Job], Result], job: Job) -> Iterator[Future[Result]]:
    """The work is finished when the `with` block ends, so it may use what the caller then releases."""
    future = _pool().submit(work, job)
    try:
        yield future
    finally:
        wait([future])


@cache
def _pool() -> ThreadPoolExecutor:
    """Threads start when they are first needed, and stay: starting one takes as long as a megabyte of work."""
    return ThreadPoolExecutor(MAX_THREADS, "tensorcheck")


system.after_fork(_pool.cache_clear)
