"""Each thread's scratch memory, and the threads that share out an operator's work."""

from collections.abc import Callable, Iterator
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


def share(work: Callable[[int, int], object], count: int, step: int, threads: int) -> bool:
    """Calls `work(first, stop)` on each `step` of `count` units until a call returns true. Says whether one did."""
    firsts = range(0, count, step)
    pending, hit, stopped = iter(firsts), False, False

    def drain() -> None:
        nonlocal hit, stopped
        try:
            while not stopped and (first := next(pending, None)) is not None:
                if work(first, min(first + step, count)):
                    hit = True
                    break
        finally:
            stopped = True  # there was a hit, an error or Ctrl-C, or else every range has been taken

    helpers = [_pool().submit(drain) for _ in range(min(threads, len(firsts)) - 1)]
    try:
        drain()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)  # for all, before an error lets the caller free their memory
    for helper in started:
        helper.result()
    return hit


@contextmanager
def in_background(work: Callable[[Job], Result], job: Job) -> Iterator[Future[Result]]:
    """Runs a job on another thread. The `with` block waits for it, so it may use what the caller then releases."""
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
