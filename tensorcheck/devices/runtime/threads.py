"""Work on threads whose results keep their order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import SupportsIndex, TypeVar

from tensorcheck import system

Job = TypeVar("Job")
Result = TypeVar("Result")


def thread_count(threads: int | None) -> int:
    """What a caller's `threads=` comes to."""
    if threads is None:
        return system.usable_cores()
    if not isinstance(threads, SupportsIndex) or threads < 1:
        raise ValueError(f"threads must be a whole number from 1 up, not {threads!r}")
    return int(threads)


def in_order(
    work: Callable[[Job], Result],
    jobs: Iterable[Job],
    workers: int,
    is_light: Callable[[Job], bool] = lambda job: False,
    ahead: int = 0,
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
            while pending and (len(pending) > (ahead or 4 * workers) or pending[0].done()):
                yield _result_of(pending.popleft())
        while pending:
            yield _result_of(pending.popleft())
    except KeyboardInterrupt:
        waits = False  # for a compile or a slow disk
        raise
    finally:
        pool.shutdown(wait=waits, cancel_futures=True)


def _result_of(future: Future[Result]) -> Result:
    """Waits in short steps, since on Windows Ctrl-C does not end a wait."""
    while not future.done():
        with suppress(TimeoutError):
            future.exception(0.1)
    return future.result()
